"""The reconciler against an engine in memory, and the Kubernetes engine against a stand-in for its API."""

import threading
import time
from contextlib import contextmanager

import pytest

from pools.fake_kubernetes import FakeKubernetes, load_pool, reconciling
from support import eventually
from tacl.bus.leader import Deposed
from tacl.core.events import RentalEnded, StartDelayed
from tacl.errors import TaclError
from tacl_daemon.engines import reconciler as reconcilers
from tacl_daemon.engines import slurm
from tacl_daemon.engines.engine import Engine, EngineJob
from tacl_daemon.engines.reconciler import Reconciler, WantedWorker


class Table(Engine):
    listing_pause_s = 0.01

    def __init__(self, folder, *jobs, more=""):
        super().__init__("p", load_pool(folder, more))
        self.held, self.calls, self.refused = {job.rental: job for job in jobs}, [], set()

    def _call(self, *words):
        self.calls += [words] * (words != ("jobs",))
        if words[0] in self.refused:
            raise TaclError(f"no right to {words[0]}")

    def jobs(self):
        self._call("jobs")
        return list(self.held.values())

    def start(self, identity):
        self._call("start", identity.rental)
        job = self.held[identity.rental] = EngineJob("job", identity.rental, identity.worker, reason="in the queue")
        return job

    def stop(self, job):
        self._call("stop", job.rental)
        self.held.pop(job.rental, None)

    def check(self):
        yield "fine"


@contextmanager
def running_reconciler(engine, inherited=None):
    with reconciling(engine, inherited or {}, (events := []).append) as reconciler:
        yield reconciler, events


def test_a_new_leader_adopts_what_the_log_knows_and_ends_the_rest(tmp_path):
    engine = Table(tmp_path, EngineJob("1", "known", "p-1", "running"), EngineJob("2", "unknown", "p-2", "running"))
    with running_reconciler(
        engine, {"known": WantedWorker("p-1", True), "never-started": WantedWorker("p-3", False)}
    ) as (_, events):
        eventually(lambda: engine.calls and events)
    assert engine.calls == [("stop", "unknown")] and events == [RentalEnded("p-3", "never-started", preempted=True)]


def test_a_deposed_leader_stops_none_of_its_successors_jobs(tmp_path):
    def confirm():
        raise Deposed("another leads")

    with pytest.raises(Deposed):
        Reconciler(engine := Table(tmp_path, EngineJob("1", "newer", "p-1")), {}, print, confirm).run()
    assert not engine.calls


def test_a_name_is_not_started_again_while_its_last_job_cannot_be_stopped(tmp_path, monkeypatch):
    (engine := Table(tmp_path, EngineJob("1", "old", "p-1"))).refused.add("stop")
    with running_reconciler(engine) as (reconciler, events):
        reconciler.want({"new": WantedWorker("p-1", False)})
        eventually(lambda: events and reconciler.problem)
        assert events == [RentalEnded("p-1", "new", error="cannot stop p-1: no right to stop")]
        engine.refused.clear()
        monkeypatch.setattr(reconcilers, "STOP_AGAIN_S", 0.05)
        eventually(lambda: not reconciler.problem)
        reconciler.want({"newer": WantedWorker("p-1", False)})
        eventually(lambda: list(engine.held) == ["newer"])
    assert ("start", "new") not in engine.calls


def test_nothing_is_started_that_could_not_be_listed(tmp_path):
    (engine := Table(tmp_path)).refused.add("jobs")
    with running_reconciler(engine) as (reconciler, events):
        reconciler.want({"r": WantedWorker("p-1", False)})
        eventually(lambda: events and reconciler.problem)
    assert events == [RentalEnded("p-1", "r", error="no right to jobs")] and not engine.calls


def test_an_overdue_start_is_told_once_and_then_given_up(tmp_path):
    with running_reconciler(Table(tmp_path, more='start_timeout = "2s"')) as (reconciler, events):
        reconciler.want({"r": WantedWorker("p-1", False, overdue=True)})
        eventually(lambda: any(isinstance(each, RentalEnded) for each in events))
    given_up = RentalEnded("p-1", "r", error="in the queue; given up after 2 s")
    assert events in ([StartDelayed("p-1", "r", "in the queue"), given_up], [given_up])


def test_a_job_that_is_ending_keeps_its_rental_so_that_its_trainer_can_save(tmp_path):
    engine = Table(
        tmp_path, EngineJob("1", "a", "p-1", "ending", preempted=True), EngineJob("2", "b", "p-2", "ended", "OOMKilled")
    )
    with running_reconciler(engine, {"a": WantedWorker("p-1", True), "b": WantedWorker("p-2", True)}) as (_, events):
        eventually(lambda: events)
        assert events == [RentalEnded("p-2", "b", error="OOMKilled")]
        del engine.held["a"]
        eventually(lambda: RentalEnded("p-1", "a", preempted=True) in events)


@pytest.mark.parametrize(
    ("fields", "state", "preempted"),
    [
        ("PENDING N/A Priority", "pending", False),
        ("PENDING N/A PartitionTimeLimit", "stuck", False),
        ("RUNNING 2030-01-01T00:00:00 None", "preempting", True),
        ("NODE_FAIL N/A NodeDown", "gone", True),
        ("OUT_OF_MEMORY N/A OutOfMemory", "gone", False),
    ],
)
def test_slurms_states(fields, state, preempted):
    job = slurm._job("7", *fields.split(), "tacl.owner.rental.a.b-1")
    assert (job.rental, job.worker, job.state, job.preempted) == ("rental", "a.b-1", state, preempted)


def test_a_large_pool_keeps_to_its_rate_of_calls_and_is_listed_in_pages(tmp_path, monkeypatch):
    pytest.importorskip("kubernetes")
    with FakeKubernetes(tmp_path, "calls_per_second = 50") as server:
        monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
        engine, began_s = server.engine(), time.monotonic()
        up = server.fill(engine, 10_000)
        threads = threading.active_count()
        with running_reconciler(engine, up) as (reconciler, events):
            reconciler.want(
                dict(list(up.items())[20:]) | {f"n{n}": WantedWorker(f"q-{n}", False) for n in range(10_000)}
            )
            eventually(lambda: server.count("POST") >= 30)
            assert len(server.calls) <= 50 * (time.monotonic() - began_s) + 1
            assert threading.active_count() <= threads + 2 * reconcilers.CALLS_AT_ONCE + 10
        assert server.count("GET") >= 20 and server.count("DELETE") == 20 and not events
