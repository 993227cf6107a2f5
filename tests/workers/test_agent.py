"""The agent against the scheduler's protocol, and through crashes and outages."""

import os
import signal
import threading
import time

import psutil
import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from support import eventually
from tacl.core.domain import Checkpoint
from tacl.core.events import Checkpointed, EpochDone, LegEnded, WorkerJoined, WorkerLeft
from tacl.core.instructions import PauseLeg, StopLeg
from tacl.errors import TaclError, Unreachable
from tacl.store import ModelStore
from tacl_workers import agent
from tacl_workers.leg import machine
from worker_rig import HOOKED, is_dead, python

FAMILY = "echo $$ > pids; sleep 600 & echo $! >> pids; (setsid sh -c 'echo $$ >> pids; exec sleep 600' &); wait"


def test_workers_share_out_the_cores_and_keep_their_ids(rig):
    rig.start(workers=2, command=python("import os; open(os.environ['TACL_OUT'] + '/c', 'w').write('x')"))
    first = rig.workers
    assert [(worker.id, worker.models) for worker in first] == [("host-cpu0", ("m",)), ("host-cpu1", ("m",))]
    assert first[0].hardware == first[1].hardware
    rig.close()
    rig.stop.clear()
    rig.start(command="true")
    assert rig.workers[0].id == first[0].id
    assert rig.workers[0].session != first[0].session
    assert rig.workers[0].hardware.name != first[0].hardware.name


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_a_trainer_is_held_to_its_workers_cores(rig):
    core = max(os.sched_getaffinity(0))
    script = "import os; open(os.environ['TACL_OUT'] + '/cores', 'w').write(str(os.sched_getaffinity(0)))"
    rig.start(command=python(script), worker={"cores": [core], "cpu_class": "small"})
    assert rig.workers[0].hardware.name == "small"
    assert (rig.train()[1] / "cores").read_text() == str({core})


def test_two_processes_cannot_hold_one_id(rig):
    rig.start(command="true")
    for worker in ({}, {"scratch": "elsewhere"}):
        with pytest.raises(TaclError, match="host-cpu0 is already running"):
            agent.run(rig.configure(worker, command="true"), threading.Event())


def test_an_unreachable_redis_is_one_error_at_start(real_rig, real_redis):
    real_redis.kill()
    with pytest.raises(Unreachable, match="cannot use Redis at unix://"):
        agent.run(real_rig.configure(command="true"), threading.Event())


def test_a_reload_announces_new_models_and_a_bad_edit_changes_nothing(rig):
    rig.start(command='echo > "$TACL_OUT/old"')
    with capture_logs() as lines:
        rig.configure(command='echo > "$TACL_OUT/old"')
        (rig.folder / "tacl.toml").write_text("models = [")
        eventually(lambda: any("not reloaded" in line["event"] for line in lines))
    assert (rig.train()[1] / "old").exists()
    rig.configure({"cpu_workers": 1}, 'models.n = {command = "true"}', command='echo > "$TACL_OUT/new"')
    (again,) = eventually(lambda: rig.events(WorkerJoined)[1:])
    assert again.worker == replace(rig.workers[0], models=("m", "n"), recipes=again.worker.recipes)
    assert len({*again.worker.recipes, *rig.workers[0].recipes}) == 3
    assert (rig.train()[1] / "new").exists()


def test_a_leg_sent_again_runs_once_and_its_end_is_repeated(rig):
    rig.start(command='echo ran >> runs; while [ -e hold-0 ]; do sleep 0.02; done; echo > "$TACL_OUT/model"')
    rig.hold(0)
    leg = rig.leg()
    rig.send(b"not an order")
    rig.send(leg)
    rig.written("runs")
    rig.release(0)
    ended = rig.end(leg)
    rig.send(leg)
    assert set(map(repr, eventually(lambda: rig.events(LegEnded)[1:]))) == {repr(ended)}
    assert (rig.folder / "runs").read_text() == "ran\n"


@pytest.mark.parametrize(("first", "then", "result"), [(2, 6, "finished"), (6, 3, "paused")])
def test_a_running_leg_is_extended_or_cut_short(rig, first, then, result, monkeypatch):
    heard, apply = [], machine.apply
    monkeypatch.setattr(machine, "apply", lambda *given: (apply(*given), heard.append(given[1]))[0])
    rig.start(command=python(HOOKED))
    rig.hold(1)
    rig.send(leg := replace(rig.leg(6, first), until_epoch=then))
    eventually(lambda: any(getattr(event, "leg", None) == leg for event in heard))
    rig.release(1)
    assert (rig.end(leg).result, rig.end(leg).epoch) == (result, then)


def test_a_leg_that_is_asked_to_pause_saves_after_the_epoch_under_way(rig, monkeypatch):
    heard, apply = [], machine.apply
    monkeypatch.setattr(machine, "apply", lambda *given: (apply(*given), heard.append(given[1]))[0])
    rig.start(command=python(HOOKED))
    rig.hold(1)
    leg = rig.leg(6)
    eventually(lambda: rig.events(EpochDone, leg))
    rig.send(order := PauseLeg(leg.attempt))
    eventually(lambda: order in heard)
    rig.release(1)
    assert (rig.end(leg).result, rig.end(leg).epoch) == ("paused", 2)


def test_a_new_attempt_replaces_one_that_was_given_up(rig):
    rig.start(command=f'[ -e pids ] || {{ {FAMILY}; }}; echo > "$TACL_OUT/model"')
    old = rig.leg()
    pids = rig.pids(3)
    assert rig.train()[0].result == "finished"
    assert all(map(is_dead, pids))
    assert rig.end(old).result == "interrupted"


def test_a_leg_stops_although_the_store_does_not_answer(rig, monkeypatch):
    asked, never = threading.Event(), threading.Event()
    monkeypatch.setattr(ModelStore, "fetch_base", lambda *_, **__: (asked.set(), never.wait()))
    rig.start(command="true")
    leg = rig.leg()
    assert asked.wait(60)
    rig.send(StopLeg(leg.attempt))
    assert rig.end(leg).result == "interrupted"
    never.set()


def test_heartbeats_go_on_and_show_the_attempt_while_a_trainer_computes(rig):
    rig.start(command=python("open('busy', 'w'); sum(range(10**12))"))
    leg = rig.leg()
    rig.written("busy")
    count = rig.heartbeat().count
    eventually(lambda: rig.heartbeat().count > count + 3)
    assert rig.heartbeat().workers[0].attempts == (leg.attempt,)
    rig.send(StopLeg(leg.attempt))
    eventually(lambda: rig.heartbeat().workers[0].attempts == ())
    assert rig.events(LegEnded, leg)


def test_the_hosts_clock_has_no_effect(rig, monkeypatch):
    rig.start(command=python(HOOKED), timeout="5m", stall="5m")
    rig.hold(1)
    leg = rig.leg(3)
    rig.written("in-1")
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 86_400)
    rig.release(1)
    assert rig.end(leg).result == "finished"
    assert rig.end(leg).busy_s < 86_400


def test_sigterm_hands_a_hooked_update_over(real_rig):
    rig = real_rig
    rig.configure(command=python(HOOKED), worker={"cpu_workers": 2, "grace": "2m"})
    process = rig.spawn()
    rig.hold(2)
    leg = rig.leg(6)
    rig.written("in-2")
    process.terminate()
    assert [left.worker for left in eventually(lambda: rig.events(WorkerLeft))] == ["host-cpu1"]
    assert [beat.info.id for beat in rig.heartbeat().workers] == ["host-cpu0"]
    rig.release(2)
    assert process.wait(60) == 0
    ended, left = rig.events()[-2:]
    assert (ended.result, ended.epoch, left.worker) == ("paused", 3, "host-cpu0")
    assert rig.heartbeat() is None
    rig.start(command=python(HOOKED))
    rig.end(leg := rig.leg(6, resume=Checkpoint(leg.attempt, 3)))
    assert (rig.output(leg) / "seen").read_text() == "0 1 2 3 4 5"


def test_an_epoch_that_outlasts_the_grace_is_interrupted(rig):
    rig.start(command=python(HOOKED), worker={"grace": 0.1})
    rig.hold(1)
    leg = rig.leg(6)
    rig.written("in-1")
    rig.stop.set()
    assert rig.end(leg).result == "interrupted"


def test_a_drain_finishes_first(rig):
    rig.start(workers=2, command=python(HOOKED), worker={"grace": 0})
    rig.hold(1)
    leg = rig.leg(4)
    rig.written("in-1")
    rig.drain.set()
    eventually(lambda: rig.events(WorkerLeft))
    rig.release(1)
    rig.thread.join(60)
    assert rig.end(leg).result == "finished"
    assert len(rig.events(WorkerLeft)) == 2


@pytest.mark.parametrize("victim", ["agent", "guard"])
def test_no_orphan_survives_kill_9(real_rig, victim):
    rig = real_rig
    rig.configure(command=f"trap '' TERM; {FAMILY}" if victim == "agent" else FAMILY.replace("setsid", ""))
    process = rig.spawn()
    leg = rig.leg()
    pids = rig.pids(3)
    os.kill(process.pid if victim == "agent" else psutil.Process(process.pid).children()[0].pid, signal.SIGKILL)
    if victim == "agent":
        rig.spawn()  # It gets the id only once they are gone, and clears what they left.
        assert all(map(is_dead, pids))
        assert not list(rig.folder.glob(".tacl/workers/*/legs/*"))
    else:
        assert rig.end(leg).result != "finished"
        eventually(lambda: all(map(is_dead, pids)))


def test_reports_made_while_redis_is_away_arrive_later_and_work_goes_on(real_rig, real_redis):
    rig = real_rig
    rig.start(command=python(HOOKED), checkpoint_every=0)
    rig.hold(1)
    leg = rig.leg(9)
    (named,) = eventually(lambda: rig.events(Checkpointed))
    with capture_logs() as lines:
        real_redis.kill()
        rig.release(1)
        eventually(lambda: rig.output(leg).exists() and any(real_redis.url in str(line) for line in lines))
    assert ["away" in line["event"] for line in lines if real_redis.url in str(line)] == [True]
    assert (rig.store.fetch_checkpoint("u", Checkpoint(leg.attempt, named.epoch), rig.folder / "c") / "seen").exists()
    real_redis.start()
    assert rig.end(leg).result == "finished"
    assert sorted({event.epoch for event in rig.events(EpochDone)}) == list(range(1, 10))
    assert rig.train(2, update="next")[0].epoch == 2


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_it_exits_although_redis_is_away(real_rig, real_redis, monkeypatch, fault):
    monkeypatch.setattr(agent, "GOODBYE_S", 0.1)
    real_rig.start(command=FAMILY)
    real_rig.leg()
    pids = real_rig.pids(3)
    real_redis.process.send_signal(fault)
    real_rig.close()
    assert all(map(is_dead, pids))
