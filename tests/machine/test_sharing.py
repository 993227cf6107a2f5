"""Opportunistic legs and gangs, as the scheduler's machine decides them."""

import pytest
from msgspec.structs import replace

from driver import Driver, legs, only
from tacl.core.domain import Checkpoint, Energy, Hardware, Reading, Trial, WorkerInfo
from tacl.core.events import (
    Cancelled,
    Checkpointed,
    Drained,
    EpochDone,
    LegEnded,
    Loaded,
    LoanProposed,
    Pinned,
    ProfileGiven,
    Requested,
    StartProposed,
    Ticked,
    WorkerJoined,
    WorkerLeft,
)
from tacl.core.instructions import Publish, Replan, Send, Settle, StopLeg
from tacl.planner import observe
from tacl.views.scheduler import survey, worker_views

GPU = Hardware("gpu", "gpu", 16.0)


def pool(count=1, *, neighbours=1, sites=None, **policy):
    """Ten epochs take 10 s each at 100 W, in 4 GB. The bound leaves too little slack to be opportunistic."""
    d = Driver(GPU, **({"device": "gpu", "within_s": 250.0} | policy))
    d.feed(WorkerLeft("w1", "s"))
    for n in range(count):
        info = WorkerInfo(f"w{n}", f"s{n}", GPU, neighbours=neighbours, rendezvous=f"host{n}:1")
        d.feed(WorkerJoined(replace(info, site=sites[n]) if sites else info))
    d.feed(ProfileGiven("m", "gpu", None, 0.0, 10.0, 100.0, 4.0))
    return d


def run(d, name, **fields):
    d.request(name, alone=True, **fields)
    return legs(d.feed(StartProposed(name, "gpu", None, 10)) + d.feed(Pinned(name)))


def queue(d, name, wait_s=1000.0, urgent=False, **fields):
    d.request(name, alone=True, **fields)
    return d.feed(LoanProposed(StartProposed(name, "gpu", None, 10), d.now_s + wait_s, urgent))


def offer(d, name, worker="w0", utilisation=0.5, free_gb=12.0, **fields):
    d.feed(Loaded(worker, tuple(d.state.workers[worker].attempts), utilisation, free_gb, **fields))
    return legs(d.feed(Pinned(name)))


def stops(todo):
    return [(each.worker, each.order.attempt) for each in only(Send, todo) if isinstance(each.order, StopLeg)]


@pytest.fixture
def shared():
    d = pool(2)
    [host], _ = run(d, "a"), run(d, "other")
    queue(d, "b")
    [guest] = offer(d, "b")
    return d, host, guest


def test_a_queued_update_borrows_and_is_upgraded_in_place(shared):
    d, host, guest = shared
    assert (guest.workers, guest.guaranteed, guest.memory_gb) == (host.workers, False, 4.0)
    d.feed(EpochDone(guest.attempt, 1, 80.0, Energy(1000.0)), 80)
    job = observe(d.state, {"b"}).jobs["b"]
    assert (job.waiting, job.epochs_done, job.modes[0].epoch_s) == (True, 0, 10.0), "the plan does not count on it"
    assert observe(d.state, {"a"}).jobs["a"].modes[0].epoch_s == pytest.approx(10.5)
    d.run(host)
    assert legs(d.feed(StartProposed("b", "gpu", None, 10))) == [replace(guest, guaranteed=True)]


def test_a_guest_moves_from_its_checkpoint_when_another_worker_frees(shared):
    d, _, guest = shared
    d.feed(Checkpointed(guest.attempt, 2))
    d.run(d.state.updates["other"].attempt.leg, epoch_s=10.0)
    todo = d.feed(StartProposed("b", "gpu", None, 10))
    [leg] = legs(todo)
    assert stops(todo) == [("w0", guest.attempt)]
    assert (leg.workers, leg.guaranteed, leg.resume) == (("w1",), True, Checkpoint(guest.attempt, 2))


@pytest.mark.parametrize("reading", [{"utilisation": 0.8}, {"free_gb": 3.9}, {"paced": False}])
def test_no_guest_goes_where_there_is_no_room(reading):
    d = pool()
    run(d, "a"), queue(d, "b")
    assert not offer(d, "b", **reading) and offer(d, "b")


def test_no_guest_goes_by_a_stale_reading_for_a_short_wait_or_to_a_worker_that_does_not_share():
    for neighbours, age_s, wait_s, starts in [(1, 44, 1000, 1), (1, 46, 1000, 0), (1, 0, 60, 0), (0, 0, 1000, 0)]:
        d = pool(neighbours=neighbours)
        run(d, "a"), offer(d, "")
        d.feed(Ticked(), age_s)
        queue(d, "b", wait_s)
        assert len(legs(d.feed(Pinned("b")))) == starts


def test_the_least_used_worker_gets_the_guest_and_one_in_a_window():
    d = pool(2, neighbours=2)
    run(d, "a"), run(d, "b"), offer(d, "", "w0", 0.6), offer(d, "", "w1", 0.3)
    queue(d, "c"), queue(d, "d"), queue(d, "e")
    assert [d.state.updates[name].last_worker for name in "cde"] == ["w1", "w0", None]
    assert not offer(d, "e", "w1")
    d.feed(Ticked(), 30)
    assert legs(d.feed(Pinned("e")))[0].workers == ("w1",)


def test_a_leg_with_no_room_before_its_bound_gets_no_guest_or_halts_it():
    d = pool()
    run(d, "a", within_s=103.0), queue(d, "b")
    assert not offer(d, "b")
    d = pool()
    [host] = run(d, "a", within_s=112.0)
    queue(d, "b"), offer(d, "b")
    assert legs(d.feed(EpochDone(host.attempt, 1, 11.0, Energy()), 11)) == [replace(host, hurried=True)]


def test_sharing_that_cost_more_energy_is_kept_for_saving_a_bound(shared):
    d, _, guest = shared
    for epoch in (1, 2, 3):
        d.feed(EpochDone(guest.attempt, epoch, 20.0, Energy(1500.0 * epoch)))
    queue(d, "c")
    assert not offer(d, "c", "w1")
    queue(d, "d", urgent=True)
    assert legs(d.feed(Pinned("d")))[0].workers == ("w1",)


def test_out_of_memory_beside_a_neighbour_is_no_failure_and_ends_its_sharing(shared):
    d, host, guest = shared
    d.fail(host, "out_of_memory")
    assert (d.state.updates["a"].phase, d.state.updates["a"].failures) == ("waiting", 0)
    assert stops(d.feed(StartProposed("a", "gpu", None, 10))) == [("w0", guest.attempt)]
    queue(d, "c")
    assert not offer(d, "c")


@pytest.mark.parametrize("neighbours", [0, 1])
def test_a_model_with_no_bound_yields_at_once(neighbours):
    d = pool(neighbours=neighbours, within_s=None)
    [first] = run(d, "a")
    assert not first.guaranteed and not queue(d, "also unbounded")
    d.feed(Cancelled("also unbounded"))
    todo = queue(d, "b", within_s=250.0)
    [second] = legs(d.feed(Pinned("b")))
    assert second.guaranteed and second.workers == first.workers
    assert stops(todo) == ([] if neighbours else [("w0", first.attempt)])


def test_it_does_not_yield_for_ever_nor_hold_up_a_bound_of_its_own_model():
    d, kinds = pool(neighbours=0, within_s=None), []
    d.request("a")
    for n in range(4):
        kinds += [leg.guaranteed for leg in legs(d.feed(StartProposed("a", "gpu", None, 10)) + d.feed(Pinned("a")))]
        queue(d, f"b{n}", within_s=250.0)
        d.feed(Cancelled(f"b{n}"))
    assert kinds == [False, False, False, True]
    d = pool(within_s=None)
    d.request("a")
    first = d.start("a", "gpu")
    assert legs(d.request("b", within_s=250.0)) == [replace(first, guaranteed=True)]


def test_work_with_slack_is_opportunistic_where_workers_share_until_the_slack_is_gone():
    assert run(pool(neighbours=0), "a", within_s=1000.0)[0].guaranteed
    d = pool()
    [leg] = run(d, "a", within_s=1000.0)
    assert not leg.guaranteed and not d.feed(Ticked(), 735)
    assert legs(d.feed(Ticked(), 10)) == [replace(leg, guaranteed=True)]


@pytest.mark.parametrize(("epochs", "urgent", "yields"), [(10, False, True), (None, False, False), (None, True, True)])
def test_much_unsaved_work_is_given_up_only_for_a_bound_that_needs_it(epochs, urgent, yields):
    d = pool(neighbours=0, within_s=None, epochs=epochs)
    [first] = run(d, "a")
    d.feed(EpochDone(first.attempt, 1, 3000.0, Energy()), 3000)
    assert bool(stops(queue(d, "b", within_s=9000.0, urgent=urgent))) == yields


@pytest.mark.parametrize(("epochs", "yields"), [(10, True), (90, False)])
def test_work_with_slack_does_not_yield_to_a_whole_run_that_outlasts_it(epochs, yields):
    d = pool(2)
    run(d, "a", within_s=1000.0), run(d, "b", within_s=1000.0)
    queue(d, "g", workers=2, epochs=epochs, within_s=100_000.0)
    assert (d.state.updates["g"].attempt is not None) == yields


def test_no_leg_yields_once_another_worker_has_come_free():
    d = pool(2, neighbours=0, within_s=None)
    run(d, "a"), queue(d, "b", within_s=250.0)
    assert d.state.updates["b"].last_worker == "w1" and not d.state.updates["a"].attempt.borrowed


def test_views_show_shares_and_utilisation(shared):
    d, _, guest = shared
    readings = {"w0": Reading(150.0, 0.9, {guest.attempt: 0.25}), "w1": Reading(100.0, 0.5)}
    view = survey(d.state, d.now_s, {}, readings)
    [own] = view.classes
    assert (own.utilisation, own.guaranteed, own.opportunistic, own.watts) == (0.7, 2, 1, 250.0)
    assert next(each for each in view.updates if each.id == "b").doing.endswith("opportunistic at a 25% share")
    assert [(each.update, each.share) for each in worker_views(d.state, readings)[0].neighbours] == [("b", 0.25)]


def test_a_gang_reserves_lends_meanwhile_and_starts_whole():
    d = pool(3, neighbours=0)
    [single] = run(d, "a")
    assert not run(d, "g", workers=3)
    assert "reserved 2 of 3" in survey(d.state, d.now_s, {}, {}).updates[1].why
    assert not run(d, "b") and d.state.refusals == {"no idle worker": 1}
    d.feed(Requested("t", "m", trial=Trial("search")))
    [trial] = legs(d.feed(Pinned("t")))
    assert stops(d.run(single)) == [(trial.workers[0], trial.attempt)]
    sends = only(Send, d.feed(Pinned("g")))
    assert [(each.worker, each.order.rank) for each in sends] == [("w0", 0), ("w1", 1), ("w2", 2)]
    assert {each.order.rendezvous for each in sends} == {"host0:1"}


def test_the_earliest_bound_takes_over_the_reservations_and_cancelling_frees_them():
    d = pool(3)
    run(d, "a"), run(d, "late", workers=3), queue(d, "soon", workers=3, within_s=200.0)
    assert [worker.reserved for worker in d.state.workers.values()] == [None, "soon", "soon"]
    d.feed(Cancelled("soon"))
    assert [worker.reserved for worker in d.state.workers.values()] == [None, "late", "late"]
    d.feed(WorkerLeft("w0", "s0", lost=True))
    assert list(d.state.classes["gpu"].idle) == ["w1", "w2"] and not d.state.gangs


def test_a_gang_is_published_once_with_every_members_energy():
    d = pool(3)
    leg, *_ = run(d, "g", workers=3)
    ends = [LegEnded(leg.attempt, "finished", 10, 100.0, Energy(10.0**rank), rank=rank) for rank in range(3)]
    assert not d.feed(ends[1]) and not d.feed(ends[1])
    todo = d.feed(ends[0])
    assert stops(todo) == [("w2", leg.attempt)]
    assert legs(todo) == [replace(leg, rank=2)], "so that it repeats an end that was lost"
    [publish] = only(Publish, d.feed(replace(ends[2], result="interrupted")))
    assert publish.energy == Energy(111.0) and not any(map(d.feed, ends))


def test_a_gang_that_loses_a_member_goes_on_from_its_checkpoint():
    d = pool(3, retries=0)
    leg, _ = run(d, "g", workers=2)
    d.feed(Checkpointed(leg.attempt, 4))
    assert stops(d.feed(WorkerLeft("w1", "s1", lost=True))) == [("w0", leg.attempt)]
    d.feed(LegEnded(leg.attempt, "interrupted", 5, 50.0, Energy(7.0)))
    again = legs(d.feed(StartProposed("g", "gpu", None, 10)))[0]
    assert (again.workers, again.first_epoch, d.state.updates["g"].energy) == (("w0", "w2"), 4, Energy(7.0))


def test_a_member_that_has_ended_may_leave_while_the_first_rank_saves():
    d = pool(2)
    leg, _ = run(d, "g", workers=2)
    d.feed(LegEnded(leg.attempt, "finished", 0, 40.0, Energy(), rank=1))
    assert not stops(d.feed(WorkerLeft("w1", "s1")))
    d.feed(WorkerJoined(WorkerInfo("w1", "again", GPU, neighbours=1)))
    [other] = run(d, "a")
    assert not observe(d.state, None).jobs["g"].stand_ins
    d.feed(LegEnded(leg.attempt, "paused", 4, 40.0, Energy()))
    assert (d.state.updates["g"].epochs_done, d.state.workers["w1"].attempt) == (4, other.attempt)


def test_a_drained_member_is_not_counted_against_its_former_class():
    d = pool(3)
    run(d, "g", workers=2), d.feed(Drained("w1", True))
    assert [each.running.mode.worker_class for each in observe(d.state, None).jobs["g"].stand_ins] == ["gpu#2"]


def test_a_gang_moves_to_the_site_that_is_free_first_and_claims_others_only_when_pressed():
    d = pool(4, neighbours=0, sites="xyxy")
    run(d, "a"), run(d, "b"), run(d, "g", workers=2, within_s=1100.0)

    def claims():
        return sum(each.waiting for each in observe(d.state, set()).jobs["g"].stand_ins)

    assert d.state.updates["g"].muster.workers == ["w2"] and claims() == 0
    assert Replan("g") in d.feed(Ticked(), 500) and claims() == 2
    d.run(d.state.updates["b"].attempt.leg)
    assert d.state.updates["g"].attempt.leg.workers == ("w1", "w3") and list(d.state.classes["gpu"].idle) == ["w2"]


def test_a_gang_keeps_to_one_site_and_one_too_large_is_refused():
    d = pool(3, sites="xyy")
    assert run(d, "g", workers=2)[0].workers == ("w1", "w2")
    d.request("big", workers=3)
    [settled] = only(Settle, d.feed(Ticked(), 300))
    assert settled.outcome.status == "rejected" and "only 2 on one host" in settled.outcome.reason
