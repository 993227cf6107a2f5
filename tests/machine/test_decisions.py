import pytest

from driver import CPU, Driver, legs, only
from tacl.core.domain import REMEMBER_S, Checkpoint, Energy, Hardware, ModelPolicy, WorkerInfo
from tacl.core.events import (
    Cancelled,
    Checkpointed,
    Concluded,
    Configured,
    Drained,
    EpochDone,
    LegEnded,
    Paused,
    Pinned,
    Requested,
    ResizeProposed,
    RolledBack,
    StartProposed,
    Ticked,
    WorkerJoined,
    WorkerLeft,
)
from tacl.core.instructions import Notice, Pin, Publish, Replan, Send, Settle, StopLeg
from tacl.views.forecasts import Forecast
from tacl.views.scheduler import scheduler_view


def outcomes(todo):
    return [(each.outcome.request, each.outcome.status) for each in only(Settle, todo)]


def test_a_request_is_pinned_trained_and_published():
    d = Driver()
    assert d.request("a") == [Replan("a")]
    assert only(Pin, d.feed(StartProposed("a", ("w1",), None, 10))) == [Pin("a", "m", ("batch-a",), everything=False)]
    [leg] = legs(d.feed(Pinned("a")))
    [publish] = only(Publish, d.run(leg))
    assert (publish.attempt, publish.requests, publish.energy) == (leg.attempt, ("a",), Energy(120.0))
    [settle] = only(Settle, d.feed(Concluded("a", "published", 1), 0.5))
    assert (settle.outcome.version, settle.outcome.latency_s, settle.outcome.late) == (1, 12.5, False)
    assert not (d.state.requests or d.state.updates or d.state.attempts)


def test_a_repeated_request_is_one_request_for_a_week():
    d = Driver()
    d.request("a")
    assert d.request("a") == []
    d.feed(Cancelled("a"))
    assert d.request("a") == []
    d.feed(Ticked(), REMEMBER_S)
    assert d.request("a") == [Replan("a")]


def test_a_request_may_come_before_its_model_and_is_rejected_by_name_if_that_never_comes():
    d, policy = Driver(), ModelPolicy(within_s=100.0)
    assert d.feed(Requested("a", "new")) == d.feed(Requested("b", "other")) == []
    assert outcomes(d.feed(Configured({"m": policy}), 1)) == []
    [settle] = only(Settle, d.feed(Configured({"m": policy, "new": policy}), 60))
    assert settle.outcome.status == "rejected" and '"other"' in settle.outcome.reason
    assert d.state.updates["a"].due_s == 1100.0


def test_a_miss_is_counted_once_when_the_bound_passes():
    d = Driver()
    d.request("a")
    leg = d.start("a")
    assert d.feed(Ticked(), 100) == []
    assert [notice.what for notice in d.feed(Ticked(), 1)] == ["bound missed"]
    d.run(leg)
    [settle] = only(Settle, d.feed(Concluded("a", "published", 1)))
    assert settle.outcome.late and d.state.models["m"].tally.missed == 1


def test_merged_requests_keep_their_own_bounds():
    d = Driver()
    d.request("a", within_s=5, old_samples=1000)
    d.request("b", old_samples=1100)
    leg = d.start("a", merge=("b",))
    assert leg.samples == 1200
    d.run(leg)
    settled = only(Settle, d.feed(Concluded("a", "published", 1)))
    assert [(each.outcome.request, each.outcome.late) for each in settled] == [("a", True), ("b", False)]


@pytest.mark.parametrize(
    ("proposal", "why"),
    [
        (StartProposed("gone", ("w1",), None, 10), "not waiting"),
        (StartProposed("b", ("w1",), None, 10), "out of order"),
        (StartProposed("a", ("w1",), None, 10, ("c",)), "out of order"),
        (StartProposed("a", ("w1",), None, 10, ("b", "c")), "cannot merge"),
        (StartProposed("a", ("gone",), None, 10), "no such workers"),
        (StartProposed("a", ("w1", "w2"), None, 10), "no such workers"),
        (StartProposed("a", ("w1",), None, 10, packed=True), "cannot run there"),
        (StartProposed("a", ("w2",), None, 10), "cannot run there"),
        (StartProposed("a", ("w1",), 150.0, 10), "cannot run there"),
        (StartProposed("a", ("w1",), None, 0), "no epochs"),
        (ResizeProposed("a", 5, None), "not running"),
    ],
)
def test_the_applier_refuses_what_does_not_fit(proposal, why):
    d = Driver(CPU, Hardware("gpu", "gpu", 80.0))
    d.request("a")
    d.request("b")
    d.request("c", params={"lr": 1})
    assert d.feed(proposal) == [Replan(name) for name in (proposal.update, *getattr(proposal, "merge", ()))]
    assert d.state.refusals == {why: 1}


def test_a_leg_is_shortened_and_goes_on_elsewhere_from_its_checkpoint():
    d = Driver(CPU, Hardware("other", "cpu", 16.0))
    d.request("a")
    first = d.start("a")
    [shorter] = legs(d.feed(ResizeProposed("a", 4, None)))
    assert (shorter.attempt, shorter.until_epoch) == (first.attempt, 4)
    d.run(shorter)
    second = d.start("a", on="other")
    assert (second.workers, second.resume) == (("w2",), Checkpoint(first.attempt, 4))


def test_a_lost_worker_costs_the_epochs_since_the_checkpoint_and_its_late_reports_only_add_energy():
    d = Driver(CPU, CPU)
    d.request("a")
    lost = d.start("a")
    d.feed(Checkpointed(lost.attempt, 3))
    d.feed(EpochDone(lost.attempt, 7, 1.0, Energy()))
    d.feed(WorkerLeft("w1", "s", lost=True))
    assert d.start("a").first_epoch == 3
    assert d.feed(LegEnded(lost.attempt, "finished", 10, 1.0, Energy(5.0))) == [Replan("a")]
    assert (d.state.updates["a"].phase, d.state.updates["a"].energy) == ("running", Energy(5.0))


def test_a_waiting_update_follows_the_checkpoints_of_a_lost_worker_that_trains_on():
    d = Driver(CPU, CPU)
    d.request("a")
    lost = d.start("a")
    d.feed(Checkpointed(lost.attempt, 1))
    d.feed(WorkerLeft("w1", "s", lost=True))
    d.feed(Checkpointed(lost.attempt, 5))
    assert d.start("a").first_epoch == 5
    assert d.feed(Checkpointed(lost.attempt, 6)) == []
    assert d.state.updates["a"].checkpoint.epoch == 5


def test_an_update_whose_checkpoint_is_gone_starts_from_the_first_epoch():
    d = Driver(CPU, CPU)
    d.request("a")
    d.feed(Checkpointed(d.start("a").attempt, 3))
    d.feed(WorkerLeft("w1", "s", lost=True))
    leg = d.start("a")
    d.feed(LegEnded(leg.attempt, "checkpoint_missing", 3, 0.0, Energy()))
    update = d.state.updates["a"]
    assert (update.phase, update.checkpoint, update.epochs_done) == ("resting", None, 0)


def test_a_trainer_that_kills_its_worker_every_time_ends():
    d = Driver(retries=2)
    d.request("a")
    for session in "xyz":
        d.start("a")
        todo = d.feed(WorkerJoined(WorkerInfo("w1", session, CPU)))
    assert outcomes(todo) == [("a", "failed")]


def test_energy_is_counted_once_however_often_it_is_reported():
    d = Driver()
    d.request("a")
    leg = d.start("a")
    for epoch in (1, 2, 2, 1):
        d.feed(EpochDone(leg.attempt, epoch, 1.0, Energy(10.0 * epoch, epoch)))
    for _ in range(2):
        d.feed(LegEnded(leg.attempt, "interrupted", 2, 3.0, Energy(25.0, 3.0)))
    assert d.state.models["m"].tally.energy == Energy(25.0, 3.0)


def test_a_failing_update_rests_is_retried_and_is_halved_until_the_fault_stands_alone():
    d = Driver(retries=1)
    for name in "abc":
        d.request(name)
    d.fail(d.start("a", merge=("b", "c")))
    assert d.state.updates["a"].phase == "resting"
    d.feed(Ticked(), 1)
    assert [notice.what for notice in only(Notice, d.fail(d.start("a")))] == ["update split"]
    first, second = d.state.models["m"].lane
    assert [[r.id for r in d.state.updates[half].requests] for half in (first, second)] == [["a"], ["b", "c"]]
    d.fail(d.start(first))
    d.feed(Ticked(), 1)
    [settle] = only(Settle, d.fail(d.start(first)))
    assert (settle.outcome.status, settle.outcome.reason) == ("failed", "exit code 1\nlast words")
    assert d.state.models["m"].lane == [second]


def test_out_of_memory_moves_to_a_larger_class_and_fails_on_the_largest():
    d = Driver(CPU, Hardware("large", "cpu", 64.0), retries=0)
    d.request("a")
    assert outcomes(d.fail(d.start("a"), "out_of_memory")) == []
    assert d.feed(StartProposed("a", ("w1",), None, 10)) == [Replan("a")]
    assert outcomes(d.fail(d.start("a", on="large"), "out_of_memory")) == [("a", "failed")]


def test_a_rollback_stops_the_running_update_and_queues_its_requests_afresh():
    d = Driver()
    d.request("a")
    leg = d.start("a")
    assert only(Send, d.feed(RolledBack("m"))) == [Send("w1", "s", StopLeg(leg.attempt))]
    [fresh] = d.state.models["m"].lane
    assert fresh != "a" and d.state.requests["a"] == fresh and not d.state.updates[fresh].pinned


def test_removing_a_model_cancels_its_requests():
    d = Driver()
    d.request("a")
    d.request("b")
    d.start("a")
    assert outcomes(d.feed(Configured({}))) == [("a", "cancelled"), ("b", "cancelled")]
    assert list(d.state.classes["cpu"].idle) == ["w1"]


def test_status_says_when_and_why_not_now():
    d = Driver(device="gpu")
    d.request("a")
    assert scheduler_view(d.state, d.now_s, {}, {}).updates[0].why == "no worker can run it: cpu is not a gpu"
    d = Driver()
    d.request("a")
    d.run(d.start("a", until=5))
    d.request("b")
    first, second = scheduler_view(d.state, d.now_s, {"a": Forecast(2000.0, 2010.0, "cpu")}, {}).updates
    assert (first.start_s, first.end_s, first.why) == (2000.0, 2010.0, "a later start is cheaper for the pool")
    assert second.why == "behind its model's earlier update"


def test_a_paused_model_and_a_drained_worker_start_nothing_until_that_is_undone():
    for do, undo in ((Paused("m"), Paused("m", False)), (Drained("w1"), Drained("w1", False))):
        d = Driver()
        d.request("a")
        d.feed(do)
        d.feed(WorkerJoined(WorkerInfo("w1", "restarted", CPU)))
        assert d.feed(StartProposed("a", ("w1",), None, 10)) == [Replan("a")]
        d.feed(undo)
        assert d.start("a").workers == ("w1",)


def test_a_worker_that_leaves_soon_gets_no_run_that_would_be_lost():
    d = Driver(epochs=None)
    d.request("a")
    d.feed(LegEnded(d.start("a").attempt, "finished", 0, 600.0, Energy(1.0)))
    d.feed(Concluded("a", "published", 1))
    d.request("b")
    d.feed(WorkerJoined(WorkerInfo("w1", "s", CPU, until_s=d.now_s + 500)))
    assert d.feed(StartProposed("b", ("w1",), None, 1)) == [Replan("b")]
    d.feed(WorkerJoined(WorkerInfo("w1", "s", CPU, until_s=d.now_s + 1000)))
    assert d.start("b").workers == ("w1",)
