"""The hook on a shared worker: its idling on a fake clock, and its spilling and caps on real PyTorch."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

import tacl
from tacl.errors import TaclError
from tacl.hook import pacing


class Bench:
    def __init__(self, folder, monkeypatch):
        self.folder, self.now_s, self.sleeps, self.on_sleep = folder, 0.0, [], lambda: None
        monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: self.now_s, sleep=self.sleep))
        self.pacer = pacing.Pacer(folder)

    def sleep(self, seconds):
        self.now_s += seconds
        self.sleeps.append(seconds)
        self.on_sleep()

    def grant(self, share, cap_gb=None, serial=0):
        grant = {"share": share, "cap_gb": cap_gb, "serial": serial, "guaranteed": False}
        pacing.post(self.folder / pacing.GRANT, json.dumps(grant).encode())

    def work(self, seconds, ends_batch=True):
        self.now_s += seconds
        self.pacer.step(ends_batch=ends_batch)

    @property
    def report(self):
        return json.loads((self.folder / pacing.REPORT).read_text())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


@pytest.mark.parametrize("share", [1, 0.9, 0.5, 0.05])
@pytest.mark.parametrize("batch_s", [0.0002, 0.03, 0.7])
def test_it_works_for_its_share_of_the_time_and_reports_the_batch_time_without_the_idling(bench, share, batch_s):
    bench.grant(share)
    batches = max(3, round(0.6 / batch_s))
    for _ in range(batches):
        bench.work(batch_s)
    assert batches * batch_s / bench.now_s == pytest.approx(share, rel=0.01)
    assert bench.report["busy_s"] / bench.report["batches"] == pytest.approx(batch_s)


def test_the_idle_time_of_a_long_batch_is_spread_over_it(bench):
    bench.grant(0.5)
    for layer in range(60):
        bench.sleeps.clear()
        bench.work(0.02, ends_batch=layer % 20 == 19)
        assert layer < 20 or sum(bench.sleeps) == pytest.approx(0.02)


def test_a_pause_comes_within_a_batch_but_a_lower_cap_waits_for_its_end(bench):
    seen = []
    bench.on_sleep = lambda: (seen.append((bench.report["paused"], bench.report["serial"])), bench.grant(1, 8, 1))
    bench.grant(0)
    bench.work(0.06, ends_batch=False)
    assert seen == [(True, 0)]
    bench.on_sleep = lambda: (seen.append((bench.report["paused"], bench.report["serial"])), bench.grant(1, 4, 2))
    bench.grant(0, 4, 2)
    bench.work(0.06, ends_batch=False)
    assert seen == [(True, 0)] and not bench.report["paused"]
    bench.work(0.06)
    assert seen[1] == (True, 2)


def test_validation_and_saving_are_kept_out_of_the_training_batch_time(bench):
    for _ in range(3):
        bench.pacer.enter("validation")
        bench.work(5)
        bench.pacer.enter("training")
        bench.now_s += 60
        bench.pacer.skip()
        bench.work(1)
    assert (bench.report["batches"], bench.report["busy_s"]) == (3, 3)


def test_outside_tacl_the_calls_do_nothing_but_check_their_argument():
    tacl.pace()
    tacl.share(SimpleNamespace(named_modules=None))
    assert pacing.current() is None
    with pytest.raises(TaclError, match=r"not a list; without PyTorch, call tacl\.pace"):
        tacl.share([])


# The processor plays a GPU, with an allocator that holds what the spiller keeps.
TORCH = """
import copy, json, os, pathlib, pickle, types, torch, tacl
from torch import nn
from tacl.hook import pacing, pytorch, spill
torch.set_num_threads(1)
folder = pathlib.Path(os.environ["TACL_SHARE"])
pacing.READ_EVERY_S = pacing.REPORT_EVERY_S = spill.SMALLEST_BYTES = pytorch.CONTEXT_BYTES = 0
pytorch.Spiller = lambda model, _: spill.Spiller(model, "cpu")
cuda, fractions = types.SimpleNamespace(reserved=4e6), []
vars(cuda).update(
    is_initialized=lambda: True, synchronize=lambda: None, current_device=lambda: 0, memory_allocated=lambda: 1e5,
    memory_reserved=lambda: cuda.reserved, max_memory_reserved=lambda: 4e6,
    empty_cache=lambda: setattr(cuda, "reserved", 1e5), set_per_process_memory_fraction=fractions.append,
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=1e7),
)
pytorch.torch = types.SimpleNamespace(**vars(torch) | {"cuda": cuda})

def train(caps_gb, shared):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv1d(4, 16, 3), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.MaxPool1d(2),
        nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Flatten(), nn.Linear(256, 3),
    )
    optimizer, x, y = torch.optim.Adam(model.parameters()), torch.randn(64, 4, 34), torch.randint(3, (64,))
    if shared:
        tacl.share(model, optimizer)
    losses, spilled = [], []
    for serial, cap_gb in enumerate(caps_gb):
        grant = {"share": 0.99, "cap_gb": cap_gb, "serial": serial, "guaranteed": False}
        (folder / pacing.GRANT).write_text(json.dumps(grant))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        if shared:
            spiller = pytorch._hooks.gpu.spiller
            spilled.append((spiller.kept_bytes, spiller.parked_bytes))
        loss.backward(); optimizer.step(); losses.append(loss.item())
    return model, x, losses, spilled

caps_gb = [None, None, 0.0006, 0.0006, 0.0015, 0.005, None, None]
plain, _, expected, _ = train(caps_gb, shared=False)
model, x, losses, spilled = train(caps_gb, shared=True)
trained = json.loads((folder / pacing.REPORT).read_text())
with torch.no_grad():
    model.eval()(x)
found = {"losses": [losses, expected], "spilled": spilled, "fractions": fractions, "trained": trained}
found["same"] = all(map(torch.equal, model.parameters(), plain.parameters()))
found["pickled"] = b"tacl" in pickle.dumps(copy.deepcopy(model))
print(json.dumps(found | {"validated": json.loads((folder / pacing.REPORT).read_text())}))
"""


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_pytorch_spills_under_a_cap_and_returns_with_unchanged_losses(tmp_path):
    env = os.environ | {"TACL_SHARE": str(tmp_path), "PYTHONPATH": str(Path(tacl.__file__).parents[1])}
    found = json.loads(subprocess.check_output([sys.executable, "-c", TORCH], env=env))
    assert found["losses"][0] == found["losses"][1] and found["same"] and not found["pickled"]
    kept, parked = zip(*found["spilled"], strict=True)
    assert [bool(each) for each in parked] == [False] * 3 + [True] * 3 + [False] * 2
    assert kept[4] < kept[5] < 1.5e6 - found["trained"]["floor_gb"] * 1e9 and parked[5] < parked[4]
    assert found["fractions"] == pytest.approx([0.06, 0.15, 0.5, 1.0])
    assert (found["trained"]["batches"], found["trained"]["serial"], found["trained"]["peak_gb"]) == (8, 7, 0.004)
    assert (found["validated"]["phase"], found["validated"]["batches"]) == ("validation", 1)
