"""Checks on the first GPU, which must be idle. They change none of its settings. With -s they print figures."""

import json
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from support import eventually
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
json.dump(seen, open(os.environ["TACL_OUT"] + "/metrics.json", "w"))
"""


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
    rig.start(worker=WORKER, command='sleep 5; touch "$TACL_OUT/model"')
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
