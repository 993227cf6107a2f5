"""Real trainers side by side on one worker."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

import fake_nvml
from support import eventually
from tacl.core.events import Loaded, WorkerLeft
from tacl.core.instructions import StopLeg
from tacl_workers.devices import cgroup, cpu, nvml, priority
from tacl_workers.sharing import load, probe
from worker_rig import is_dead, python

# It adds a byte to the file NAME for each batch, until it finds "stop-NAME" or "crash-NAME".
BATCHES = """
import json, os, time, tacl
own = json.load(open(os.environ["TACL_PARAMS"]))
name = own["name"]
with open(name, "ab", buffering=0) as batches:
    open(f"pid-{name}", "w").write(str(os.getpid()))
    for epoch in tacl.epochs(1, save=lambda folder: (folder / "state").touch(), load=print):
        while not os.path.exists(f"stop-{name}"):
            assert not os.path.exists(f"crash-{name}")
            time.sleep(0.004)
            batches.write(b".")
            if own["paced"]:
                tacl.pace()
            if own["brief"]:
                break
open(os.environ["TACL_OUT"] + "/pid", "w").write(str(os.getpid()))
"""


class Trainer:
    def __init__(self, rig, name, *, guaranteed=False, paced=True, epochs=None, memory_gb=0.1, **more):
        self.rig, self.name, params = rig, name, {"name": name, "paced": paced, "brief": bool(epochs)}
        self.leg = rig.leg(epochs, update=name, params=params, guaranteed=guaranteed, memory_gb=memory_gb, **more)

    @property
    def batches(self):
        return self.rig.written(self.name).stat().st_size

    @property
    def process(self):
        return psutil.Process(int(eventually(self.rig.written(f"pid-{self.name}").read_text)))

    def goes_on(self, batches=3):
        until = self.batches + batches
        return eventually(lambda: self.batches >= until) and self

    def stops(self):
        """A shell that is stopped while it starts a program waits for that child, which alone shows as stopped."""

        def is_stopped():
            with suppress(psutil.NoSuchProcess):
                return any(each.status() == psutil.STATUS_STOPPED for each in (self.process, *self.process.children()))

        return eventually(lambda: self.share == 0 and is_stopped())

    @property
    def share(self):
        return self.rig.heartbeat().workers[0].reading.shares.get(self.leg.attempt)

    def resend(self, **changes):
        self.rig.send(replace(self.leg, **changes))

    def end(self, how="stop"):
        (self.rig.folder / f"{how}-{self.name}").touch()
        return self.rig.end(self.leg)


@pytest.fixture
def start(rig, monkeypatch):
    """Samples are short, and no batch time counts as bad: those rules are tested on a fake clock."""
    for name, value in {"SAMPLE_S": 0.01, "SAMPLE_BATCHES": 1, "WARM_UP_BATCHES": 0, "TOLERANCE": 1e6}.items():
        monkeypatch.setattr(probe, name, value)
    monkeypatch.setattr(probe, "MEAN_TOLERANCE", 1e6)
    monkeypatch.setattr(probe, "BASELINE_SAMPLES", 1)
    monkeypatch.setattr(probe, "BEYOND_GAPS_TOLERANCE", 1e6)
    monkeypatch.setattr(probe, "STEP", 0.5)
    monkeypatch.setattr(load, "FIRST_S", 0.1)
    monkeypatch.setattr("tacl_workers.devices.meter.WATTS_WINDOW_S", 0.1)

    def start(worker=None, **model):
        rig.start(worker={"neighbours": 1} | (worker or {}), **{"command": python(BATCHES)} | model)

    return start


def has_low_priority(process):
    if priority.method() == "session":
        return Path(f"/proc/{process.pid}/autogroup").read_text().endswith("nice 19\n")
    return os.sched_getscheduler(process.pid) == os.SCHED_IDLE


@pytest.mark.parametrize("paced", [True, False])
def test_a_neighbour_pauses_for_a_hurried_leg_and_resumes_beside_it(rig, start, paced):
    start()
    assert rig.workers[0].neighbours == 1
    neighbour = Trainer(rig, "n", paced=paced).goes_on()
    guaranteed = Trainer(rig, "g", guaranteed=True, hurried=True).goes_on()
    before = neighbour.stops() and neighbour.batches
    assert guaranteed.goes_on(60) and neighbour.batches == before
    guaranteed.resend(hurried=False)
    assert neighbour.goes_on() and eventually(lambda: neighbour.share)
    assert set(rig.heartbeat().workers[0].attempts) == {guaranteed.leg.attempt, neighbour.leg.attempt}
    assert [guaranteed.end().result, neighbour.end().result] == ["finished"] * 2


def test_the_load_is_told_and_a_neighbours_crash_leaves_the_guaranteed_leg_alone(rig, start):
    start()
    guaranteed = Trainer(rig, "g", guaranteed=True)
    loaded = eventually(lambda: [each for each in rig.events(Loaded) if each.paced])[0]
    assert loaded.attempts == (guaranteed.leg.attempt,) and loaded.utilisation < 0.8
    assert 0 < loaded.free_gb < rig.workers[0].hardware.memory_gb - 0.1
    assert Trainer(rig, "n").goes_on().end("crash").result == "failed"
    assert guaranteed.goes_on().end().result == "finished"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("grouped", [False, True])
def test_an_upgraded_leg_keeps_its_process_and_gets_its_priority_back(rig, start, monkeypatch, grouped):
    if grouped:
        monkeypatch.setattr(cgroup, "is_grouped", lambda: True)
    monkeypatch.setattr(priority, "method", priority.method.__wrapped__)
    start()
    neighbour, guaranteed = Trainer(rig, "n").goes_on(), Trainer(rig, "g", guaranteed=True, hurried=True).goes_on()
    process = neighbour.stops() and neighbour.process
    eventually(lambda: has_low_priority(process) == bool(priority.method()))
    assert not has_low_priority(guaranteed.process)
    neighbour.resend(guaranteed=True)
    assert rig.end(guaranteed.leg).result == "interrupted"
    assert neighbour.goes_on() and eventually(lambda: not has_low_priority(process))
    assert neighbour.end().result == "finished"
    assert (rig.output(neighbour.leg) / "pid").read_text() == str(process.pid)


@pytest.mark.parametrize("options", [{"memory_gb": 0.0}, {"memory_gb": 1e6}, {"paced": False, "epochs": 10**6}])
def test_a_neighbour_is_ended_for_a_leg_of_unknown_or_great_need_or_no_batch_times(rig, start, options):
    start()
    neighbour = Trainer(rig, "n").goes_on()
    process = neighbour.process
    Trainer(rig, "g", guaranteed=True, **options).goes_on(1)
    assert "epochs" in options or is_dead(process.pid)
    ended = rig.end(neighbour.leg)
    assert (ended.result, ended.error) == ("interrupted", "")


def test_a_stopped_neighbour_hears_that_it_must_end(rig, start):
    command = 'trap "touch told; exit" TERM; echo $$ > pid-n; touch n; while :; do sleep 0.05; echo; done'
    script = f"if grep -q '\"g\"' $TACL_PARAMS; then exec {sys.executable} -S train.py; fi; {command}"
    (rig.folder / "train.py").write_text(BATCHES)
    start(command=script)
    guaranteed = Trainer(rig, "g", guaranteed=True).goes_on()
    neighbour = Trainer(rig, "n")
    assert neighbour.process
    guaranteed.resend(hurried=True)
    neighbour.stops()
    rig.send(StopLeg(neighbour.leg.attempt))
    assert rig.end(neighbour.leg).result == "interrupted" and (rig.folder / "told").exists()


def test_a_leaving_worker_lets_a_paused_neighbour_save_and_then_says_goodbye(rig, start):
    start()
    neighbour = Trainer(rig, "n", epochs=10**6).goes_on()
    guaranteed = Trainer(rig, "g", guaranteed=True, hurried=True, epochs=10**6).goes_on()
    neighbour.stops()
    rig.stop.set()
    eventually(lambda: rig.events(WorkerLeft))
    assert [rig.end(each.leg).result for each in (guaranteed, neighbour)] == ["paused"] * 2
    assert isinstance(rig.events()[-1], WorkerLeft)


def test_nothing_stays_stopped_when_the_agent_is_killed(rig):
    rig.configure({"neighbours": 1}, command=["sh", "-c", 'setsid "$@" & wait', "sh", *python(BATCHES)])
    agent = rig.spawn()
    neighbour = Trainer(rig, "n", paced=False).goes_on()
    Trainer(rig, "g", guaranteed=True, hurried=True)
    process = eventually(lambda: neighbour.process.status() == psutil.STATUS_STOPPED) and neighbour.process
    agent.send_signal(signal.SIGKILL)
    eventually(lambda: is_dead(process.pid))


def test_a_shared_gpus_energy_adds_up_and_a_paused_leg_gets_neither_joules_nor_memory(rig, start, monkeypatch):
    monkeypatch.setenv("FAKE_NVML", str(rig.folder / "nvml.json"))
    monkeypatch.setattr(nvml, "pynvml", fake_nvml)
    fake_nvml.plug(fake_nvml.board("h100", f"shared-{os.getpid()}", watts=0.0))
    start({"gpus": [0], "cpu_workers": 0})

    def burn(joules, *trainers):
        """The meter is read before and after, while nothing else changes."""
        time.sleep(0.3)
        processes = [{"pid": each.process.pid, "usedGpuMemory": gb * 10**9} for gb, each in enumerate(trainers, 1)]
        joules += fake_nvml.boards()[0]["joules"]
        fake_nvml.change(joules=joules, processes=processes, used_mib=3000, use=50)
        time.sleep(0.3)

    guaranteed = Trainer(rig, "g", guaranteed=True).goes_on()
    neighbour = Trainer(rig, "n").goes_on()
    eventually(lambda: neighbour.share == 1)
    burn(600, guaranteed, neighbour)
    assert rig.heartbeat().workers[0].reading.utilisation == pytest.approx(0.5)
    guaranteed.resend(hurried=True)
    neighbour.stops()
    burn(5000, guaranteed, neighbour)
    ends = [guaranteed.end(), neighbour.end()]
    assert [ended.energy.measured_j for ended in ends] == pytest.approx([5300, 300], abs=100)
    assert sum(ended.energy.measured_j for ended in ends) == pytest.approx(5600)
    assert [ended.peak_memory_gb for ended in ends] == [1, 2]


# The guaranteed one adds up the CPU time that the neighbour takes in its work and in its gaps, once it has had any.
HALF_IDLE = """
import json, os, time, tacl
if json.load(open(os.environ["TACL_PARAMS"]))["name"] == "n":
    open("pid-n", "w").write(str(os.getpid()))
    while True:
        sum(range(10**6))
clock, taken_s = ~int(open("pid-n").read()) << 3 | 2, []
while len(taken_s) < 40:
    began_s, until_s = time.clock_gettime(clock), time.process_time() + 0.02
    while time.process_time() < until_s:
        pass
    worked_s = time.clock_gettime(clock)
    time.sleep(0.04)
    tacl.pace()
    if taken_s or time.clock_gettime(clock) > began_s:
        taken_s.append((worked_s - began_s, time.clock_gettime(clock) - worked_s))
work_s, gaps_s = map(sum, zip(*taken_s[10:]))
json.dump({"work_s": work_s, "gaps_s": gaps_s}, open(os.environ["TACL_OUT"] + "/metrics.json", "w"))
open(os.environ["TACL_OUT"] + "/model", "w").write("weights")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_without_priorities_an_unhooked_neighbour_computes_in_the_gaps(rig, start, monkeypatch):
    monkeypatch.setattr(priority, "method", lambda: None)
    for name, value in {"STEP": 0.05, "BEYOND_GAPS_TOLERANCE": -1, "SAMPLE_BATCHES": 5}.items():
        monkeypatch.setattr(probe, name, value)
    start({"cores": [max(os.sched_getaffinity(0))], "grace": 0}, command=python(HALF_IDLE))
    assert Trainer(rig, "n").process
    taken = rig.end(Trainer(rig, "g", guaranteed=True).leg).metrics
    assert taken["gaps_s"] > 4 * taken["work_s"]


def test_a_neighbour_that_other_programs_starve_shows_the_share_that_it_gets(rig, start, monkeypatch):
    monkeypatch.setattr(priority, "method", lambda: "idle")
    monkeypatch.setattr(priority.Priority, "set", lambda *_, **__: None)
    idle = [1.0]
    monkeypatch.setattr(cpu.IdleGauge, "share", lambda _: idle[0])
    start()
    neighbour, _ = Trainer(rig, "n").goes_on(), Trainer(rig, "g", guaranteed=True).goes_on()
    eventually(lambda: neighbour.share == 1)
    idle[0] = 0.0
    eventually(lambda: neighbour.share < 0.5)
    for name in "ng":
        (rig.folder / f"stop-{name}").touch()
