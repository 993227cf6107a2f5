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
from tacl.hook import gaps, pacing


class Bench:
    def __init__(self, folder, monkeypatch):
        self.folder, self.now_s, self.on_sleep = folder / "leg", 1.0, lambda: None
        self.folder.mkdir()
        (folder / gaps.FILE).write_bytes(bytes(gaps.BYTES))
        self.gaps = gaps.GapFile(folder / gaps.FILE)
        monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: self.now_s, sleep=self.sleep))
        self.pacer = pacing.Pacer(self.folder)

    def sleep(self, seconds):
        self.now_s += seconds
        self.on_sleep()

    def grant(self, share, cap_gb=None, serial=0, **more):
        grant = {"share": share, "cap_gb": cap_gb, "serial": serial, "guaranteed": False} | more
        pacing.post(self.folder / pacing.GRANT, json.dumps(grant).encode())

    def work(self, seconds, ends_batch=True, then_idle=False):
        self.now_s += seconds
        self.pacer.step(ends_batch=ends_batch, then_idle=then_idle)

    @property
    def report(self):
        return json.loads((self.folder / pacing.REPORT).read_text())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


# The guaranteed leg's batch, and the gap at its start.
CYCLE_S, GAP_S = 0.092, 0.04


def beside_a_guaranteed_leg(bench, pieces_s, share):
    """Run a neighbour for ten seconds. Return its speed over that alone, and its part of the time outside gaps."""
    timer, cycles = gaps.GapTimer(bench.gaps), iter(range(10**6))
    events_s = (1 + cycle * CYCLE_S + offset_s for cycle in cycles for offset_s in (0, GAP_S))
    due = SimpleNamespace(at_s=next(events_s), begins=True)

    def catch_up():
        while due.at_s <= bench.now_s:
            timer.begin_gap(due.at_s, share) if due.begins else timer.end_gap(due.at_s)
            due.at_s, due.begins = next(events_s), not due.begins

    def busy_before(at_s):
        whole, into_s = divmod(at_s - 1, CYCLE_S)
        return whole * (CYCLE_S - GAP_S) + max(0.0, into_s - GAP_S)

    bench.on_sleep, worked_s, overlap_s = catch_up, 0.0, 0.0
    bench.grant(share, neighbours_share=share)
    while bench.now_s < 13:
        for piece_s in pieces_s:
            bench.pacer.step(ends_batch=False)
            if bench.now_s > 3:
                worked_s += piece_s
                overlap_s += busy_before(bench.now_s + piece_s) - busy_before(bench.now_s)
            bench.now_s += piece_s
            catch_up()
        bench.pacer.step(ends_batch=True, then_idle=True)
    return worked_s / (bench.now_s - 3), overlap_s / (bench.now_s - 3)


@pytest.mark.parametrize(
    "pieces_s",
    [[0.0039], [0.0166], [0.0317], [0.0355], [0.001] * 17 + [0.0345], [0.004] * 80],
    ids=["mlp", "resnet18", "distilbert", "nearly a window", "resnet50, by module", "many windows, by module"],
)
def test_a_neighbour_on_a_gpu_fills_the_gaps_and_keeps_out_of_the_guaranteed_legs_work(bench, pieces_s):
    speed, overlap = beside_a_guaranteed_leg(bench, pieces_s, gaps.USABLE * GAP_S / CYCLE_S)
    assert speed > 0.27 and overlap < 0.002
    assert bench.report["busy_s"] / bench.report["batches"] == pytest.approx(sum(pieces_s), rel=0.1)


@pytest.mark.parametrize("share", [0.05, 0.2, 0.39])
def test_a_step_that_no_window_holds_starts_with_one_and_keeps_to_its_share(bench, share):
    speed, overlap = beside_a_guaranteed_leg(bench, [0.06], share)
    assert 0.75 * share < speed < 1.1 * share and overlap < 0.4 * speed


def test_a_gap_runs_from_when_the_device_is_done_to_the_next_call_and_closes_early(bench):
    awaited = []
    bench.pacer.device.when_finished = awaited.append
    bench.grant(1, guaranteed=True, neighbours_share=0.3)
    for load_s in [*[0.04] * 7, 30.0, 0.04, 0.01]:
        bench.work(0.01, then_idle=True)
        bench.now_s += 0.05
        awaited.pop()()
        window = bench.gaps.read()
        bench.work(load_s, ends_batch=False)
    assert (window.length_s, window.gap_share) == pytest.approx((0.03, gaps.USABLE * 0.4))
    assert (window.opened_s, bench.gaps.read().closes_s) == pytest.approx((bench.now_s - 0.01, bench.now_s))


def test_a_trainer_that_loads_its_next_batch_while_the_device_works_has_no_gaps(bench):
    awaited = []
    bench.pacer.device.when_finished = awaited.append
    bench.grant(1, guaranteed=True, neighbours_share=0.1)
    for _ in range(9):
        bench.work(0.06, then_idle=True)
        bench.work(0.04, ends_batch=False)
        awaited.pop()()
    assert bench.gaps.read()[2:] == pytest.approx((0.01, 0))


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
import copy, json, os, pathlib, pickle, threading, time, types, torch, tacl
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
        grant = {"share": 1, "cap_gb": cap_gb, "serial": serial, "guaranteed": False}
        (folder / pacing.GRANT).write_text(json.dumps(grant))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        if shared:
            spiller = pytorch._hooks.gpu.spiller
            spilled.append((spiller.kept_bytes, spiller.spilled_bytes))
        loss.backward(); optimizer.step(); losses.append(loss.item())
    return model, x, losses, spilled

caps_gb = [None, None, 0.0006, 0.0006, 0.0015, 0.005, None, None]
plain, _, expected, _ = train(caps_gb, shared=False)
model, x, losses, spilled = train(caps_gb, shared=True)
trained = json.loads((folder / pacing.REPORT).read_text())
with torch.no_grad():
    model.eval()(x)
validated = json.loads((folder / pacing.REPORT).read_text())

# As the guaranteed leg, on a device that works on for a while after each step has been launched.
launched = threading.Semaphore(0)
cuda.is_current_stream_capturing = lambda: False
cuda.Event = lambda blocking: types.SimpleNamespace(record=lambda: None, synchronize=launched.acquire)
grant = {"share": 1, "cap_gb": None, "serial": 9, "guaranteed": True, "neighbours_share": 0.3}
(folder / pacing.GRANT).write_text(json.dumps(grant))
same = all(map(torch.equal, model.parameters(), plain.parameters()))
small = nn.Linear(2, 2)
optimizer = torch.optim.SGD(small.parameters())
tacl.share(small, optimizer)
for _ in range(6):
    small(torch.ones(2)).sum().backward(); optimizer.step()
    done_s = time.monotonic(); launched.release()
    while pacing.current()._gaps.read().opened_s < done_s:
        time.sleep(0.001)
    time.sleep(0.01)
found = {"gap_share": pacing.current()._gaps.read().gap_share, "same": same, "validated": validated}
found |= {"losses": [losses, expected], "spilled": spilled, "fractions": fractions, "trained": trained}
found["pickled"] = b"tacl" in pickle.dumps(copy.deepcopy(model))
print(json.dumps(found))
"""


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_pytorch_spills_under_a_cap_and_returns_with_unchanged_losses_and_tells_its_gaps(tmp_path):
    env = os.environ | {"TACL_SHARE": str(tmp_path), "PYTHONPATH": str(Path(tacl.__file__).parents[1])}
    found = json.loads(subprocess.check_output([sys.executable, "-c", TORCH], env=env, timeout=200))
    assert found["losses"][0] == found["losses"][1] and found["same"] and not found["pickled"]
    kept, parked = zip(*found["spilled"], strict=True)
    assert [bool(each) for each in parked] == [False] * 3 + [True] * 3 + [False] * 2
    assert kept[4] < kept[5] < 1.5e6 - found["trained"]["floor_gb"] * 1e9 and parked[5] < parked[4]
    assert found["fractions"] == pytest.approx([0.06, 0.15, 0.5, 1.0])
    assert (found["trained"]["batches"], found["trained"]["serial"], found["trained"]["peak_gb"]) == (8, 7, 0.004)
    assert found["gap_share"] > 0
    assert (found["validated"]["phase"], found["validated"]["batches"]) == ("validation", 1)
