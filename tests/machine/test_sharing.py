"""Packed legs, neighbours, gangs and pools, as the scheduler's machine checks and records them."""

import pytest
from msgspec.structs import replace

from driver import Driver, legs, only, stops
from tacl.core.domain import Checkpoint, Energy, Hardware, Reading, WorkerInfo
from tacl.core.events import (
    Checkpointed,
    Configured,
    EpochDone,
    LegEnded,
    Pinned,
    ProfileGiven,
    RentalEnded,
    RentProposed,
    ResizeProposed,
    ReturnProposed,
    StartProposed,
    Ticked,
    WorkerJoined,
    WorkerLeft,
)
from tacl.core.instructions import Publish, Send, Settle, StartWorker, StopWorker
from tacl.core.pools import PoolPolicy
from tacl.estimates import predictions
from tacl.planner import observe
from tacl.views.scheduler import scheduler_view, worker_views

GPU = Hardware("gpu", "gpu", 16.0, (100.0,))


def pool(count=1, *, sites=None, load=0.6, hardware=GPU, **policy):
    """Ten epochs take 10 s each at 100 W, in 4 GB."""
    d = Driver(GPU, **({"device": "gpu", "within_s": 250.0} | policy))
    d.feed(WorkerLeft("w1", "s"))
    for n in range(count):
        info = WorkerInfo(f"w{n}", f"s{n}", hardware, neighbours=1, rendezvous=f"host{n}:1", most_legs=8)
        d.feed(WorkerJoined(replace(info, site=sites[n]) if sites else info))
    d.feed(ProfileGiven("m", "gpu", None, 0.0, 10.0, 100.0, 4.0, load=load))
    return d


def start(d, name, workers=("w0",), request=None, **terms):
    d.request(name, alone=True, workers=len(workers), **(request or {}))
    return d.feed(StartProposed(name, workers, None, 10, **terms)) + d.feed(Pinned(name))


def test_packed_legs_share_a_worker_as_far_as_its_memory_goes():
    d = pool()
    assert [len(legs(start(d, name, packed=True))) for name in "abcd"] == [1, 1, 1, 0]
    assert not legs(start(d, "whole")) and d.state.refusals == {"no room": 2}
    view = scheduler_view(d.state, d.now_s, {}, {})
    assert view.classes[0].packed == 3 and view.updates[0].doing.endswith("packed with m, m")
    assert [each.update for each in worker_views(d.state, {})[0].packed] == ["b", "c"]


def test_a_model_whose_load_is_not_known_is_packed_only_after_a_leg_has_reported_it():
    d = pool(load=None)
    assert not legs(start(d, "a", packed=True))
    d.run(d.start("a", "gpu"), 10.0, load=0.25, peak_memory_gb=2.0, cores=1.5, host_memory_gb=3.0)
    [leg] = legs(start(d, "b", packed=True))
    needs = predictions.modes(d.state, d.state.updates["b"])[0].needs
    assert (leg.load, needs.cores) == (0.25, 1.5) and needs.host_memory_gb >= 3.0


def test_packed_legs_keep_one_power_limit():
    d = pool()
    start(d, "a", packed=True), start(d, "b", packed=True)
    assert not legs(d.feed(ResizeProposed("a", 10, 100.0))) and d.state.refusals == {"cannot run there": 1}


def test_a_packed_leg_is_expected_to_be_slow_and_teaches_its_solo_profile_nothing():
    d = pool()
    [first], _ = legs(start(d, "a", packed=True)), start(d, "b", packed=True)
    assert observe(d.state, {"a"}).updates["a"].running.speed == pytest.approx(1 / 1.2)
    d.run(first, epoch_s=12.0, watts=70.0, around_s=0.0, load=0.5)
    [profile] = d.state.profiles["m"]["gpu"]
    assert (profile.epoch_s.at(100), profile.watts, profile.load) == (10.0, 100.0, 0.6)
    assert profile.packed_pace == pytest.approx(1.0) and observe(d.state, {"b"}).updates["b"].running.speed == 1


def test_legs_that_are_much_slower_together_than_their_loads_say_are_packed_more_loosely():
    d = pool(load=0.2)
    start(d, "company", packed=True)
    for name in "abcdef":
        d.run(legs(start(d, name, packed=True))[0], epoch_s=40.0)
    assert legs(start(d, "next", packed=True))[0].load > 0.5


def test_legs_that_slow_each_other_less_than_their_loads_say_are_packed_more_tightly():
    d = pool(load=0.9)
    start(d, "company", packed=True)
    for name in "abcdef":
        d.run(legs(start(d, name, packed=True))[0], epoch_s=10.0)
    assert legs(start(d, "next", packed=True))[0].load < 0.75
    assert predictions.modes(d.state, d.state.updates["next"])[0].epoch_s == 10.0


@pytest.mark.parametrize("terms", [{"packed": True}, {"kind": "borrowed"}])
def test_out_of_memory_in_company_is_no_failure_and_is_retried_alone(terms):
    d = pool(retries=0)
    start(d, "a", packed=True)
    d.fail(legs(start(d, "b", **terms))[0], "out_of_memory")
    update = d.state.updates["b"]
    assert (update.phase, update.failures) == ("waiting", 0)
    assert not legs(d.feed(StartProposed("b", ("w0",), None, 10, **terms)))
    d.run(d.state.updates["a"].attempt.leg)
    assert d.start("b", "gpu") and not legs(start(d, "c", kind="borrowed"))


def test_a_worker_that_dies_under_several_legs_fails_none_until_it_has_run_alone():
    d = pool(2, retries=0)
    start(d, "a", packed=True), start(d, "b", packed=True)
    assert not only(Settle, d.feed(WorkerLeft("w0", "s0", lost=True)))
    d.start("a", "gpu")
    assert only(Settle, d.feed(WorkerLeft("w1", "s1", lost=True)))[0].outcome.status == "failed"


@pytest.fixture
def shared():
    d = pool(2)
    [host], [neighbour] = legs(start(d, "a")), legs(start(d, "b", kind="borrowed"))
    return d, host, neighbour


def test_a_borrowed_leg_is_not_counted_on_and_is_upgraded_in_place(shared):
    d, host, neighbour = shared
    d.feed(EpochDone(neighbour.attempt, 1, 80.0, Energy(1000.0)), 80)
    job = observe(d.state, {"b"}).updates["b"]
    assert (neighbour.guaranteed, job.waiting, job.epochs_done, job.modes[0].epoch_s) == (False, True, 0, 10.0)
    d.run(host)
    assert legs(d.feed(StartProposed("b", ("w0",), None, 10))) == [replace(neighbour, guaranteed=True)]


def test_a_borrowed_leg_moves_from_its_checkpoint(shared):
    d, _, neighbour = shared
    d.feed(Checkpointed(neighbour.attempt, 2))
    todo = d.feed(StartProposed("b", ("w1",), None, 10))
    [leg] = legs(todo)
    assert stops(todo) == [("w0", neighbour.attempt)] and leg.resume == Checkpoint(neighbour.attempt, 2)


def test_neighbours_stand_still_once_the_bound_has_no_room_for_them():
    d = pool()
    [host], _ = legs(start(d, "a", request={"within_s": 112.0})), start(d, "b", kind="borrowed")
    assert legs(d.feed(EpochDone(host.attempt, 1, 11.0, Energy()), 11)) == [replace(host, hurried=True)]


def test_views_show_shares_and_utilisation(shared):
    d, _, neighbour = shared
    start(d, "other", ("w1",))
    readings = {"w0": Reading(150.0, 0.9, {neighbour.attempt: 0.25}), "w1": Reading(100.0, 0.5)}
    view = scheduler_view(d.state, d.now_s, {}, readings)
    [own] = view.classes
    assert (own.utilisation, own.guaranteed, own.opportunistic, own.watts) == (0.7, 2, 1, 250.0)
    assert next(each for each in view.updates if each.id == "b").doing.endswith("opportunistic at a 25% share")
    assert [(each.update, each.share) for each in worker_views(d.state, readings)[0].neighbours] == [("b", 0.25)]


def test_a_gang_is_published_once_with_every_members_energy():
    d = pool(3)
    sends = only(Send, start(d, "g", ("w0", "w1", "w2")))
    assert [(each.worker, each.order.rank, each.order.rendezvous) for each in sends] == [
        (f"w{rank}", rank, "host0:1") for rank in range(3)
    ]
    leg = sends[0].order
    ends = [LegEnded(leg.attempt, "finished", 10, 100.0, Energy(10.0**rank), rank=rank) for rank in range(3)]
    assert not d.feed(ends[1]) and not d.feed(ends[1])
    todo = d.feed(ends[0])
    assert stops(todo) == [("w2", leg.attempt)]
    assert legs(todo) == [replace(leg, rank=2)], "so that it repeats an end that was lost"
    [publish] = only(Publish, d.feed(replace(ends[2], result="interrupted")))
    assert publish.energy == Energy(111.0) and not any(map(d.feed, ends))


def test_a_gang_that_loses_a_member_goes_on_from_its_checkpoint():
    d = pool(3, retries=0)
    leg, _ = legs(start(d, "g", ("w0", "w1")))
    d.feed(Checkpointed(leg.attempt, 4))
    assert stops(d.feed(WorkerLeft("w1", "s1", lost=True))) == [("w0", leg.attempt)]
    d.feed(LegEnded(leg.attempt, "interrupted", 5, 50.0, Energy(7.0)))
    again = legs(d.feed(StartProposed("g", ("w0", "w2"), None, 10)))[0]
    assert (again.first_epoch, d.state.updates["g"].energy) == (4, Energy(7.0))


def test_a_member_that_has_ended_may_leave_while_the_first_rank_saves():
    d = pool(2)
    leg, _ = legs(start(d, "g", ("w0", "w1")))
    d.feed(LegEnded(leg.attempt, "finished", 0, 40.0, Energy(), rank=1))
    assert not stops(d.feed(WorkerLeft("w1", "s1")))
    d.feed(WorkerJoined(WorkerInfo("w1", "again", GPU, neighbours=1, most_legs=8)))
    [other] = legs(start(d, "a", ("w1",)))
    assert observe(d.state, None).updates["g"].placement.workers == ("w0",)
    d.feed(LegEnded(leg.attempt, "paused", 4, 40.0, Energy()))
    assert (d.state.updates["g"].epochs_done, d.state.workers["w1"].attempts) == (4, [other.attempt])


def test_a_gang_keeps_to_one_site_and_one_too_large_is_rejected():
    d = pool(3, sites="xyy")
    assert not legs(start(d, "g", ("w0", "w1"))) and legs(start(d, "g", ("w1", "w2")))
    d.request("big", workers=3)
    [settled] = only(Settle, d.feed(Ticked(), 300))
    assert settled.outcome.status == "rejected" and "only 2 on one host" in settled.outcome.reason


def test_no_gang_runs_on_mig_slices():
    d = pool(2, hardware=replace(GPU, sliced=True))
    assert not legs(start(d, "g", ("w0", "w1")))
    assert "MIG slice" in scheduler_view(d.state, d.now_s, {}, {}).updates[0].why


@pytest.fixture
def rented():
    d = pool(0, retries=0)
    d.feed(Configured({"m": d.state.models["m"].policy}, pools={"p": PoolPolicy(1, hourly_price=3.6, device="gpu")}))
    [started] = only(StartWorker, d.feed(RentProposed("p", "p-1")))
    return d, started.rental


def test_a_pool_starts_no_more_than_its_most_and_learns_its_start_up_and_rent(rented):
    d, rental = rented
    assert not only(StartWorker, d.feed(RentProposed("p", "p-2")))
    d.feed(WorkerJoined(WorkerInfo("p-1", "s", GPU, rental=rental)), 90)
    leg = legs(start(d, "a", ("p-1",)))[0]
    assert not only(StopWorker, d.feed(ReturnProposed("p-1")))
    d.run(leg, around_s=0.0)
    assert only(StopWorker, d.feed(ReturnProposed("p-1"))) == [StopWorker("p-1", rental)]
    assert (d.state.pools["p"].boot_s, d.state.pools["p"].rent) == pytest.approx((90, 0.1)) and not d.state.workers
    assert d.feed(WorkerJoined(WorkerInfo("p-1", "late", GPU, rental=rental))) == [StopWorker("p-1", rental)]


def test_a_preemption_is_no_failure(rented):
    d, rental = rented
    d.feed(WorkerJoined(WorkerInfo("p-1", "s", GPU, rental=rental)))
    start(d, "a", ("p-1",))
    d.feed(RentalEnded("p-1", rental, preempted=True))
    assert (d.state.updates["a"].phase, d.state.updates["a"].failures) == ("waiting", 0)


def test_a_pool_that_cannot_start_keeps_the_engines_reason_and_pauses(rented):
    d, rental = rented
    d.feed(RentalEnded("p-1", rental, error="no quota"))
    assert d.state.pools["p"].error == "no quota" and not only(StartWorker, d.feed(RentProposed("p", "p-1")))
    assert only(StartWorker, d.feed(RentProposed("p", "p-1"), 5))
