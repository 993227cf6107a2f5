"""Packed legs on a real worker, under orders that the test gives."""

import os
import secrets
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

import fake_gpu
import fake_nvml
from support import eventually
from tacl.core.events import EpochDone, LegEnded, WorkerLeft
from tacl.errors import TaclError
from tacl_workers import agent
from tacl_workers.devices import nvml
from worker_rig import is_dead, python

# It holds what its parameters say, and works until it finds "stop-NAME". A hooked one ends an epoch with each step.
TRAINER = f"""
import json, os, sys, time, tacl
sys.path.append({str(Path(fake_gpu.__file__).parent)!r})
own = json.load(open(os.environ["TACL_PARAMS"]))
time.sleep(own.get("startup_s", 0))
ballast = b"x" * own.get("bytes", 0)
if "kind" in own:
    import fake_gpu
    gpu = fake_gpu.Context(own["kind"], own["mib"])
def step():
    if "kind" in own:
        gpu.launch(0.05 / fake_gpu.KINDS[own["kind"]].step_s); gpu.finish()
    else:
        time.sleep(0.02)
open("pid-" + own["name"], "w").write(str(os.getpid()) + " " + os.environ.get("CUDA_MPS_PIPE_DIRECTORY", ""))
steps = 0
for epoch in tacl.epochs(10**6, save=lambda folder: (folder / "state").touch(), load=print):
    if os.path.exists("stop-" + own["name"]) or steps == own.get("steps"):
        break
    step(); steps += 1
open(os.environ["TACL_OUT"] + "/model", "w").write("weights")
"""
# Stands in for nvidia-cuda-mps-control. As the daemon it serves until it is told to quit.
MPS = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY"
if [ "$1" != -f ]; then read word; echo "$word" >> {notes}; rm control; exit; fi
echo "$$ $CUDA_VISIBLE_DEVICES" >> {notes}; touch control
while [ -e control ]; do sleep 0.05; done
"""


class Trainer:
    def __init__(self, rig, name, params=None, **more):
        self.rig, self.name = rig, name
        self.leg = rig.leg(update=name, params={"name": name} | (params or {}), **{"packed": True} | more)

    @property
    def said(self):
        return eventually(self.rig.written(f"pid-{self.name}").read_text).split()

    def started(self):
        return self.said and self

    def end(self):
        (self.rig.folder / f"stop-{self.name}").touch()
        return self.rig.end(self.leg)


@pytest.fixture
def gpu(rig, monkeypatch):
    """Start a worker on a simulated H100."""
    monkeypatch.setenv("FAKE_NVML", str(rig.folder / "nvml.json"))
    monkeypatch.setattr(nvml, "pynvml", fake_nvml)

    def start(worker=None, **facts):
        fake_nvml.plug(fake_nvml.board("h100", secrets.token_hex(8), simulated=True, **facts))
        rig.start(worker={"gpus": [0], "cpu_workers": 0} | (worker or {}), command=python(TRAINER))

    return start


def test_packed_legs_run_side_by_side_and_an_unpacked_one_takes_the_place_of_all(rig):
    rig.start(command=python(TRAINER))
    info = rig.workers[0]
    assert (info.most_legs, info.awake_watts, info.hardware.sliced) == (32, 0, False)
    trainers = [Trainer(rig, f"p{n}", guaranteed=bool(n % 2), load=0.1) for n in range(5)]
    pids = [int(each.said[0]) for each in trainers]
    eventually(lambda: set(rig.heartbeat().workers[0].attempts) == {each.leg.attempt for each in trainers})
    assert all(psutil.Process(pid).status() != psutil.STATUS_STOPPED for pid in pids)
    assert not rig.heartbeat().workers[0].reading.shares
    assert [each.end().result for each in trainers[:2]] == ["finished"] * 2
    alone = Trainer(rig, "alone", packed=False).started()
    assert all(map(is_dead, pids))
    assert [rig.end(each.leg).result for each in trainers[2:]] == ["interrupted"] * 3
    assert alone.end().result == "finished"


@pytest.mark.parametrize(
    ("packed", "own", "policy"), [(True, "", "PASSIVE"), (True, "ACTIVE", "ACTIVE"), (False, "", "")]
)
def test_packed_legs_threads_do_not_spin_unless_the_model_says_so(rig, monkeypatch, packed, own, policy):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    rig.start(command='echo "policy $OMP_WAIT_POLICY" > "$TACL_OUT/model"', env={"OMP_WAIT_POLICY": own} if own else {})
    assert (rig.train(packed=packed)[1] / "model").read_text() == f"policy {policy}\n"


def test_with_packing_off_a_new_leg_replaces_the_old_one(rig):
    rig.start(worker={"most_legs": 1}, command=python(TRAINER))
    first, second = Trainer(rig, "a").started(), Trainer(rig, "b")
    assert (rig.end(first.leg).result, second.end().result) == ("interrupted", "finished")


@pytest.mark.parametrize("how", ["stop", "drain"])
def test_a_worker_with_many_legs_says_goodbye_after_the_last(rig, how):
    rig.start(command=python(TRAINER))
    trainers = [Trainer(rig, f"p{n}", epochs=10**6) for n in range(4)]
    for each in trainers:
        eventually(lambda each=each: rig.events(leg=each.leg))
    getattr(rig, how).set()
    ends = [rig.end(each.leg) if how == "stop" else each.end() for each in trainers]
    assert {ended.result for ended in ends} == {"paused" if how == "stop" else "finished"}
    eventually(lambda: rig.events(WorkerLeft))
    assert isinstance(rig.events()[-1], WorkerLeft) and len(rig.events(LegEnded)) == 4


def test_even_a_very_short_unhooked_leg_reports_its_cores_load_and_memory(rig):
    script = "import os, time; ballast = b'x' * 10**8; open(os.environ['TACL_OUT'] + '/cpu_s', 'w').write"
    rig.start(worker={"cores": [min(os.sched_getaffinity(0))]}, command=python(f"{script}(str(time.process_time()))"))
    ended, output = rig.train()
    assert ended.cores * ended.busy_s >= float((output / "cpu_s").read_text())
    assert ended.load == min(1.0, ended.cores)
    assert 0.1 < ended.peak_memory_gb == ended.host_memory_gb < 0.15


def test_a_command_that_has_docker_do_its_work_has_no_known_load(rig):
    (docker := rig.folder / "docker").write_text('#!/bin/sh\nsleep 1.5; echo weights > "$TACL_OUT/model"; true')
    docker.chmod(0o755)
    rig.start(command=[str(docker)])
    ended, _ = rig.train()
    assert (ended.load, ended.cores, ended.peak_memory_gb) == (None, None, None)


def test_legs_that_outgrow_the_workers_memory_together_lose_the_largest_which_then_runs_alone(rig):
    rig.start(worker={"memory": "100MB"}, command=python(TRAINER))
    small, large = Trainer(rig, "small").started(), Trainer(rig, "large", {"bytes": 12 * 10**7})
    ended = rig.end(large.leg)
    assert ended.result == "out_of_memory" and "0.1 GB together" in ended.error and ended.peak_memory_gb > 0.08
    assert small.end().peak_memory_gb < 0.05
    rig.train(params={"name": "again", "bytes": 12 * 10**7, "steps": 15})


def test_a_gpu_legs_load_leaves_out_its_start_up_and_the_leg_before_it(rig, gpu):
    gpu()
    info = rig.workers[0]
    assert info.awake_watts == pytest.approx(fake_gpu.AWAKE_W - fake_gpu.IDLE_W, abs=1)
    assert 0 < info.cores <= os.cpu_count() and info.host_memory_gb > 0
    full, _ = rig.train(params={"name": "full", "kind": "resnet50", "mib": 9000, "steps": 15})
    light, _ = rig.train(params={"name": "light", "kind": "distilbert", "mib": 2000, "steps": 20, "startup_s": 1.5})
    assert 0.5 < full.load <= 1 and 0.16 < light.load <= 0.32
    assert [ended.peak_memory_gb for ended in (full, light)] == pytest.approx([9.437, 2.097], abs=0.001)
    assert light.cores < 0.5 and 0 < light.host_memory_gb < 0.1


@pytest.mark.parametrize("told_apart", [True, False])
def test_packed_legs_joules_add_up_to_the_meter_by_load_and_their_memory_is_their_own(rig, gpu, told_apart):
    gpu(hides_processes=not told_apart)
    board = fake_nvml.simulated_log()
    before = board.ask(lambda board: board.joules - fake_gpu.IDLE_W * board.now_s)
    light = Trainer(rig, "light", {"kind": "mlp", "mib": 1000, "startup_s": 0.3}, load=0.1)
    heavy = Trainer(rig, "heavy", {"kind": "distilbert", "mib": 3000, "startup_s": 0.3, "steps": 30}, load=0.3)
    ends = [rig.end(heavy.leg), light.end()]
    above_j = board.ask(lambda board: board.joules - fake_gpu.IDLE_W * board.now_s) - before
    assert sum(ended.energy.measured_j for ended in ends) == pytest.approx(above_j, rel=0.03)
    assert ends[0].energy.measured_j > 1.5 * ends[1].energy.measured_j > 0
    expected_gb = pytest.approx([3.146, 1.049], abs=0.001) if told_apart else [None, None]
    assert [ended.peak_memory_gb for ended in ends] == expected_gb
    assert [ended.load for ended in ends] == [None, None]


def test_a_cuda_library_that_fails_in_company_has_run_out_of_memory(rig, gpu):
    gpu()
    first = Trainer(rig, "first", {"kind": "mlp", "mib": 60_000}).started()
    second = Trainer(rig, "second", {"kind": "mlp", "mib": 60_000, "startup_s": 0.3})
    assert (rig.end(second.leg).result, first.end().result) == ("out_of_memory", "finished")


def test_the_power_limit_comes_back_only_when_the_last_packed_leg_ends(rig, gpu):
    gpu({"power_limits": [300, 400]})
    trainers = [Trainer(rig, name, epochs=10**6, power_limit_w=300.0).started() for name in "abc"]
    trainers.pop(0).end()
    assert fake_nvml.boards()[0]["limit_w"] == 300
    for each in trainers:
        rig.send(replace(each.leg, power_limit_w=400.0))
        eventually(lambda leg=each.leg: 400 in [epoch.power_limit_w for epoch in rig.events(EpochDone, leg)])
    trainers[1].end()
    assert fake_nvml.boards()[0]["limit_w"] == 400
    trainers[0].end()
    assert fake_nvml.boards()[0]["limit_w"] == 700


@pytest.fixture
def mps(rig, monkeypatch):
    """The file in which the stand-in for MPS notes each start and each command."""
    (folder := rig.folder / "bin").mkdir()
    (folder / "nvidia-cuda-mps-control").write_text(MPS.format(notes=rig.folder / "mps"))
    (folder / "nvidia-cuda-mps-control").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return rig.folder / "mps"


def test_mps_runs_from_the_first_legs_start_to_the_last_legs_end(rig, gpu, mps):
    gpu({"mps": True})
    assert not mps.exists()
    first, second = Trainer(rig, "a"), Trainer(rig, "b")
    (pipes,) = {each.said[1] for each in (first, second)}
    first.end()
    pid, device = mps.read_text().split()
    assert device == fake_nvml.boards()[0]["uuid"] and not is_dead(int(pid))
    second.end()
    assert mps.read_text().endswith("quit\n") and is_dead(int(pid)) and not os.path.exists(pipes)


def test_mps_is_off_by_default_and_ends_with_a_killed_agent(rig, gpu, mps):
    gpu()
    assert rig.train(params={"name": "plain", "steps": 1}) and not mps.exists()
    rig.close()
    (mps.parent / "bin" / "pynvml.py").symlink_to(fake_nvml.__file__)
    rig.configure({"gpus": [0], "cpu_workers": 0, "mps": True}, command=python(TRAINER))
    process = rig.spawn(
        {"PYTHONPATH": os.pathsep.join([str(mps.parent / "bin"), *sys.path]), "TMPDIR": str(rig.folder)}
    )
    Trainer(rig, "a").started()
    process.kill()
    eventually(lambda: is_dead(int(mps.read_text().split()[0])))


def test_mps_that_is_not_installed_is_named(rig, gpu, monkeypatch):
    fake_nvml.plug(fake_nvml.board("h100", secrets.token_hex(8)))
    monkeypatch.setenv("PATH", str(rig.folder))
    with pytest.raises(TaclError, match="nvidia-cuda-mps-control is not on the PATH"):
        agent.run(rig.configure({"gpus": [0], "cpu_workers": 0, "mps": True}, command="true"), rig.stop)


# Steps a second of each trainer over its speed alone, and the board's watts, as measured on an H100.
MEASURED = [
    ("mlp mlp mlp mlp", 3.64, 211),
    ("resnet18 resnet18 resnet18 resnet18", 3.94, 203),
    ("distilbert distilbert", 2.1, 308),
    ("distilbert distilbert distilbert distilbert", 3.32, 426),
    ("resnet50 resnet50 resnet50 resnet50", 1.0, 406),
    ("mlp resnet50", 1.54, 366),
    ("distilbert resnet50", 1.63, 421),
    ("mlp lstm resnet18 distilbert", 3.77, 282),
]


@pytest.mark.parametrize(("mix", "speed", "watts"), MEASURED)
def test_the_simulated_gpu_follows_the_measured_one(mix, speed, watts):
    board = fake_gpu.Board()
    board.advance(0.0)
    for pid, kind in enumerate(mix.split()):
        board.mib[pid] = 1000
        board.launch(pid, fake_gpu.KINDS[kind], 10.0)
    board.advance(1.0)
    assert sum(10.0 - left_s for _, left_s in board.work.values()) == pytest.approx(speed, rel=0.07)
    assert board.joules == pytest.approx(watts, rel=0.08)
