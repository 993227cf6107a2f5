"""Checks on the first GPU, which must be idle. They change none of its settings. With -s they print figures.

`-k sharing` picks those of a shared GPU.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from support import eventually
from tacl.core.domain import TOLERANCE
from tacl.core.events import Loaded
from tacl.hook import pacing
from tacl_workers.devices.nvml import find_gpus

pytestmark = [
    pytest.mark.skipif(not (shutil.which("nvidia-smi") and find_spec("torch")), reason="needs a GPU and torch"),
    pytest.mark.xdist_group("gpu"),
]
EXAMPLES = Path(__file__).parents[2] / "examples"
WORKER = {"gpus": [0], "cpu_workers": 0}

BURN = """
import json, os, time, torch
ballast, x = torch.empty(2 * 10**9, dtype=torch.uint8, device="cuda"), torch.randn(8192, 8192, device="cuda").bfloat16()
open("burning", "w")
until_s = time.monotonic() + json.load(open(os.environ["TACL_PARAMS"]))["seconds"]
while time.monotonic() < until_s:
    x @ x; torch.cuda.synchronize()
seen = {"gpus": torch.cuda.device_count(), "gb": torch.cuda.max_memory_reserved() / 1e9}
for name in ("model", "metrics.json"):
    json.dump(seen, open(os.environ["TACL_OUT"] + "/" + name, "w"))
"""


# It notes the time and the loss of each step, until it has done its `steps` or finds a file "stop-NAME".
SHARING = """
import json, os, time, torch, tacl
from torch import nn
own = json.loads(os.environ.get("OWN") or open(os.environ["TACL_PARAMS"]).read())
name, steps = own["name"], 0
torch.manual_seed(0); torch.set_float32_matmul_precision("high")
model = nn.Sequential(*(part for _ in range(24) for part in (nn.Linear(2048, 2048), nn.Tanh()))).cuda()
optimizer, x = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.randn(16384, 2048, device="cuda")
tacl.share(model, optimizer)
open(f"folder-{name}", "w").write(os.environ.get("TACL_SHARE", ""))
with open(name, "w", buffering=1) as notes:
    while steps != own.get("steps") and not os.path.exists(f"stop-{name}"):
        optimizer.zero_grad(); loss = (model(x) - x).square().mean(); loss.backward(); optimizer.step()
        print(time.monotonic(), loss.item(), torch.cuda.memory_reserved() / 1e9, file=notes)
        time.sleep(own.get("idle_s", 0)); steps += 1
        if os.path.exists(f"jump-{name}"):
            torch.empty(8 * 10**9, dtype=torch.uint8, device="cuda")
open(os.environ.get("TACL_OUT", ".") + "/model", "w").write("weights")
"""


def notes(folder, name, at_least=0):
    """A row for each step: its time, its loss, and the GB that PyTorch held."""

    def whole():
        lines = (folder / name).read_text().split("\n")[:-1] if (folder / name).exists() else []
        return len(lines) >= max(1, at_least) and lines

    return np.loadtxt(eventually(whole, 40), ndmin=2)


def sized(folder):
    """The hook's report, once it has a floor."""
    file = Path(folder, pacing.REPORT)
    return eventually(lambda: file.exists() and "floor_gb" in (pace := json.loads(file.read_text())) and pace, 40)


def test_energy_and_memory_agree_with_other_readings(rig):
    query = ["nvidia-smi", "-i", "0", "--query-gpu=power.draw", "--format=csv,noheader,nounits"]
    idle_w = float(subprocess.check_output(query))
    rig.start(worker=WORKER, command=[sys.executable, "-c", BURN])
    with subprocess.Popen([*query, "-lms", "100"], stdout=subprocess.PIPE) as sampler:
        started_s = time.monotonic()
        ended, _ = rig.train(params={"seconds": 15})
        time.sleep(1)  # Its readings are means over the last second.
        sampler.terminate()
        took_s, watts = time.monotonic() - started_s, np.loadtxt(sampler.stdout)
    sampled_j = (watts.mean() - idle_w) * took_s
    print(rig.workers[0], ended, f"nvidia-smi: {sampled_j:.0f} J above {idle_w} W", sep="\n")
    assert ended.energy.measured_j == pytest.approx(sampled_j, rel=0.1)
    assert ended.metrics["gpus"] == 1
    assert ended.metrics["gb"] < ended.peak_memory_gb < ended.metrics["gb"] + 2


def test_a_leg_that_leaves_the_gpu_alone_is_charged_next_to_nothing_for_it(rig):
    time.sleep(5)  # It cools down from the last test.
    rig.start(worker=WORKER, command='sleep 5; echo > "$TACL_OUT/model"')
    ended, _ = rig.train()
    print(ended)
    assert ended.energy.total_j < 10 * ended.busy_s


def test_a_cpu_workers_trainer_sees_no_gpu(rig):
    script = "import os, torch; open(os.environ['TACL_OUT'] + '/gpus', 'w').write(str(torch.cuda.device_count()))"
    rig.start(command=[sys.executable, "-c", script])
    assert (rig.train()[1] / "gpus").read_text() == "0"


def test_running_out_of_gpu_memory_is_told_apart(rig):
    rig.start(worker=WORKER, command=[sys.executable, "-c", "import torch; torch.empty(10**12, device='cuda')"])
    assert rig.end(rig.leg()).result == "out_of_memory"


def test_no_process_keeps_the_gpu_after_kill_9(rig):
    gpu = find_gpus()[0][0]
    rig.configure(WORKER, command=["sh", "-c", 'setsid "$0" -c "$1" & wait', sys.executable, BURN])
    process = rig.spawn()
    rig.leg(params={"seconds": 60})
    rig.written("burning")
    assert gpu.used_bytes() > 2e9
    process.kill()
    eventually(lambda: gpu.used_bytes() < 1e9 and not gpu.has_processes(), 30)


def test_an_update_resumes_exactly_on_the_gpu_and_moves_to_the_cpu_and_back(rig):
    subprocess.run([sys.executable, EXAMPLES / "digits.py", rig.folder, "0"], check=True)
    rig.give([rig.folder / "batch-0.csv"])
    model = {"command": [sys.executable, str(EXAMPLES / "pytorch/train.py")], "params": {"rate": 0.05, "patience": 9}}
    rig.start(workers=2, worker={"gpus": [0], "cpu_workers": 1}, **model)
    cpu, gpu = rig.workers
    outputs = []
    for rig.workers, pauses in [([gpu], []), ([gpu], [4]), ([gpu, cpu], [4, 8])]:
        outputs.append(rig.train(12, pauses)[1])
    assert (outputs[0] / "model.pt").read_bytes() == (outputs[1] / "model.pt").read_bytes()
    assert json.loads((outputs[2] / "metrics.json").read_text())["accuracy"] > 0.8


def test_sharing_a_lowered_cap_frees_memory_and_spilling_leaves_losses_unchanged(tmp_path):
    gpu = find_gpus()[0][0]
    idle_gb, env = gpu.used_bytes() / 1e9, os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
    command, env["PYTHONPATH"] = [sys.executable, "-c", SHARING], os.pathsep.join([str(EXAMPLES.parent), *sys.path])

    def under(serial, cap_gb):
        grant = {"share": 1.0, "cap_gb": cap_gb, "serial": serial, "guaranteed": False}
        pacing.post(tmp_path / pacing.GRANT, json.dumps(grant).encode())
        asked_s = time.monotonic()
        eventually(lambda: sized(tmp_path)["serial"] == serial, 20)
        took_s, rows = time.monotonic() - asked_s, notes(tmp_path, "capped", len(notes(tmp_path, "capped")) + 3)
        used_gb, (batch_s, _, _) = gpu.used_bytes() / 1e9 - idle_gb, rows[-1] - rows[-2]
        print(f"cap {cap_gb} GB: acknowledged in {took_s:.2f} s, holds {used_gb:.2f} GB, batch {batch_s:.3f} s")
        return used_gb, rows[-1, 2]

    sharing = {"OWN": '{"name": "capped"}', "TACL_SHARE": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=env | sharing) as trainer:
        try:
            print(pace := sized(tmp_path))
            full_gb, reserved_gb = under(1, None)
            halved_gb, _ = under(2, half_gb := (pace["floor_gb"] + pace["peak_gb"]) / 2)
            least_gb, _ = under(3, floor_gb := sized(tmp_path)["floor_gb"])
            again_gb, _ = under(4, None)
        finally:
            trainer.kill()
    capped = notes(tmp_path, "capped")[:, 1]
    own = json.dumps({"name": "plain", "steps": len(capped)})
    subprocess.run(command, cwd=tmp_path, env=env | {"OWN": own}, check=True)
    print(f"CUDA context: {full_gb - reserved_gb:.2f} GB; {len(capped)} losses from {capped[0]} to {capped[-1]}")
    assert capped.tolist() == notes(tmp_path, "plain")[:, 1].tolist()
    assert halved_gb <= half_gb < full_gb and least_gb <= floor_gb < again_gb
    assert 0 < full_gb - reserved_gb < 1.0


def test_sharing_a_neighbour_shrinks_and_its_running_out_of_memory_harms_nobody(rig):
    rig.start(worker=WORKER | {"neighbours": 1}, command=[sys.executable, "-c", SHARING])
    neighbour = rig.leg(update="n", params={"name": "neighbour"}, guaranteed=False)
    notes(rig.folder, "neighbour")
    pace = sized((rig.folder / "folder-neighbour").read_text())
    left_gb = (pace["floor_gb"] + pace["peak_gb"]) / 2
    memory_gb = (rig.workers[0].hardware.memory_gb - 0.6 - left_gb) / 1.1
    guaranteed = rig.leg(params={"name": "guaranteed", "idle_s": 0.03}, memory_gb=memory_gb)
    notes(rig.folder, "guaranteed")
    held_gb = notes(rig.folder, "neighbour", len(notes(rig.folder, "neighbour")) + 2)[-1, 2]
    (rig.folder / "jump-neighbour").touch()
    failed = rig.end(neighbour)
    (rig.folder / "stop-guaranteed").touch()
    ended = rig.end(guaranteed)
    print(pace, f"left {left_gb:.2f} GB, the neighbour held {held_gb:.2f}", failed, ended, sep="\n")
    assert held_gb < left_gb and (failed.result, ended.result) == ("out_of_memory", "finished")
    assert ended.energy.measured_j > 500
    assert ended.peak_memory_gb == pytest.approx(pace["peak_gb"], abs=0.7)
    rig.train(update="n", params={"name": "neighbour", "steps": 3}, hurried=True)


def test_sharing_holds_the_tolerance_and_reads_utilisation_and_energy(rig):
    rig.start(worker=WORKER | {"neighbours": 2}, command=[sys.executable, "-c", SHARING])
    gpu = find_gpus()[0][0]
    first_j, first_s = gpu.energy_j(), time.monotonic()

    def watch(seconds, *names):
        """The board's watts above idle, and each trainer's batch time."""
        began_s, began_j = time.monotonic(), gpu.energy_j()
        for _ in range(seconds):
            time.sleep(1)
            print(rig.heartbeat().workers[0].reading)
        watts = (gpu.energy_j() - began_j) / (time.monotonic() - began_s) - idle_w
        ends_s = [notes(rig.folder, name)[:, 0] for name in names]
        return watts, *((time.monotonic() - began_s) / max(1, (each > began_s).sum()) for each in ends_s)

    neighbour = rig.leg(update="n", params={"name": "neighbour"}, guaranteed=False, memory_gb=8)
    idle_w = min(time.sleep(0.2) or gpu.power_w() for _ in range(15))
    notes(rig.folder, "neighbour", 10)
    neighbour_w, neighbour_s = watch(3, "neighbour")
    guaranteed = rig.leg(params={"name": "guaranteed", "idle_s": 0.04}, memory_gb=8)
    loaded = eventually(lambda: [e for e in rig.events(Loaded) if e.paced and guaranteed.attempt in e.attempts], 40)[0]
    shared_from = len(notes(rig.folder, "guaranteed"))
    both_w, guaranteed_beside_s, neighbour_beside_s = watch(25, "guaranteed", "neighbour")
    shared_to = len(notes(rig.folder, "guaranteed"))
    (rig.folder / "stop-neighbour").touch()
    ends = [rig.end(neighbour)]
    alone_from = len(notes(rig.folder, "guaranteed"))
    guaranteed_w, guaranteed_s = watch(4, "guaranteed")
    (rig.folder / "stop-guaranteed").touch()
    ends.append(rig.end(guaranteed))
    board_j = gpu.energy_j() - first_j - idle_w * (time.monotonic() - first_s)
    batches_s = np.diff(notes(rig.folder, "guaranteed")[:, 0])
    slowdown = batches_s[shared_from:shared_to].mean() / batches_s[alone_from:].mean() - 1
    apart_w = guaranteed_w * guaranteed_s / guaranteed_beside_s + neighbour_w * neighbour_s / neighbour_beside_s
    legs_j = [ended.energy.measured_j for ended in ends]
    print(
        f"alone: {guaranteed_s:.4f} s at {guaranteed_w:.0f} W, and {neighbour_s:.4f} s at {neighbour_w:.0f} W; {loaded}"
    )
    print(f"guaranteed: {slowdown:+.1%}; neighbour: {neighbour_s / neighbour_beside_s:.1%} of its solo speed")
    print(f"shared: {both_w:.0f} W above {idle_w:.0f}; the same batches apart: {apart_w:.0f} W")
    print(f"the legs: {legs_j} J; the board: {board_j:.0f} J", *ends, sep="\n")
    assert [ended.result for ended in ends] == ["finished"] * 2
    assert 0.2 < loaded.utilisation < 0.8 and min(legs_j) > 0 and sum(legs_j) == pytest.approx(board_j, rel=0.1)
    assert slowdown <= TOLERANCE
