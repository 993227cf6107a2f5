"""Which workers the planner gives its legs, and with whom, fed by hand with what only happens live."""

import pytest
from msgspec.structs import replace

from driver import Driver, Planned, legs, only, stops
from tacl.core.domain import Energy, Hardware, Trial, WorkerInfo
from tacl.core.events import (
    Cancelled,
    Configured,
    Drained,
    EpochDone,
    LegEnded,
    Loaded,
    Pinned,
    ProfileGiven,
    Requested,
    Ticked,
    WorkerJoined,
    WorkerLeft,
)
from tacl.core.instructions import Replan, StartWorker, StopWorker
from tacl.core.pools import PoolPolicy
from tacl.views.scheduler import scheduler_view
from tacl_daemon.scheduler.forecasts import forecasts_of

GPU = Hardware("gpu", "gpu", 16.0)


def pool(count=1, *, sites=None, load=None, epoch_s=10.0, memory_gb=4.0, worker=None, **policy):
    """Ten epochs take 10 s each at 100 W. The bound leaves too little slack to be opportunistic."""
    d = Planned(GPU, **({"device": "gpu", "within_s": 250.0} | policy))
    d.feed(WorkerLeft("w1", "s"))
    for n in range(count):
        info = WorkerInfo(f"w{n}", f"s{n}", GPU, rendezvous=f"host{n}:1", most_legs=32, site=sites[n] if sites else "")
        d.feed(WorkerJoined(replace(info, **(worker or {}))))
    d.feed(ProfileGiven("m", "gpu", None, 0.0, epoch_s, 100.0, memory_gb, load=load))
    return d


def sharing(count=1, neighbours=1, **options):
    return pool(count, worker={"neighbours": neighbours}, **options)


def ask(d, name, **fields):
    return d.request(name, alone=True, **fields)


def offer(d, worker="w0", utilisation=0.5, free_gb=12.0, **fields):
    return legs(d.feed(Loaded(worker, tuple(d.state.workers[worker].attempts), utilisation, free_gb, **fields)))


def where(d):
    return {name: [d.state.attempts[each] for each in worker.attempts] for name, worker in d.state.workers.items()}


def why(d, name):
    view = scheduler_view(d.state, d.now_s, forecasts_of(d.policy.planner, [name]), {})
    return next(each.why for each in view.updates if each.id == name)


def wait(d, until):
    while not until():
        d.feed(Ticked(), d.policy.wake_s - d.now_s)


# Packing.


def test_light_legs_fill_one_worker_before_the_next_is_used():
    d = pool(2, load=0.3, memory_gb=1.0)
    for name in "abcde":
        ask(d, name)
    assert where(d) == {"w0": [*"abcd"], "w1": ["e"]}


@pytest.mark.parametrize(
    ("worker", "used"),
    [({"most_legs": 2}, {}), ({"cores": 4.0}, {"cores": 2.0}), ({"host_memory_gb": 9.0}, {"host_memory_gb": 4.0})],
)
def test_packed_legs_also_fit_the_workers_cores_and_host_memory(worker, used):
    d = pool(load=0.1, memory_gb=1.0, worker=worker, within_s=9000.0)
    ask(d, "first")
    d.run(d.leg("first"), 10.0, **used)
    for name in "abc":
        ask(d, name)
    assert where(d) == {"w0": ["a", "b"]}


def test_the_last_few_crowd_a_full_worker_unless_a_bound_objects():
    for within_s, crowd in ((9000.0, 6), (135.0, 4)):
        d = pool(load=0.3, memory_gb=1.0, within_s=9000.0)
        ask(d, "tight", within_s=within_s)
        for name in "bcdef":
            ask(d, name)
        assert len(where(d)["w0"]) == crowd


def test_two_heavy_legs_take_turns():
    d = pool(load=0.8, within_s=9000.0)
    ask(d, "a"), ask(d, "b")
    assert where(d) == {"w0": ["a"]}


def gathering():
    """Updates of ten minutes have been coming every five, on a GPU that draws 44 W for being in use."""
    d = pool(load=0.25, epoch_s=60.0, memory_gb=1.0, worker={"awake_watts": 44.0}, within_s=3600.0)
    for name in "xyz":
        d.feed(Ticked(), 300)
        ask(d, name)
        d.feed(Cancelled(name))
    d.feed(Ticked(), 300)
    return d


def test_an_update_with_slack_waits_for_company_and_status_says_so():
    d = gathering()
    for name in "abc":
        assert not legs(ask(d, name))
    assert why(d, "a").startswith("for other updates to pack with")
    assert len(legs(ask(d, "d"))) == 4


def test_it_starts_alone_once_company_has_stopped_coming_or_its_bound_presses():
    for within_s, most_s in ((3600.0, 700), (1000.0, 300)):
        d = gathering()
        asked_s = d.now_s
        ask(d, "a", within_s=within_s)
        wait(d, lambda d=d: d.leg("a"))
        assert asked_s <= d.now_s <= asked_s + most_s


def test_a_lone_model_never_waits_for_company():
    d = pool(load=0.25, epoch_s=60.0, worker={"awake_watts": 44.0}, within_s=3600.0, epochs=None)
    d.feed(ProfileGiven("m", "gpu", None, 6.0, 0.0, 100.0, load=0.25))
    for name in "abcd":
        d.feed(Ticked(), 300)
        assert legs(d.request(name))
        d.feed(Cancelled(name))


def test_an_update_that_packs_with_nothing_gets_the_worker_that_packed_legs_leave_first():
    d = pool(2, load=0.1, memory_gb=5.0, within_s=9000.0, epochs=None)
    for name in "abc":
        ask(d, name)
    d.feed(Cancelled("b"), 5)
    ask(d, "new", profile="unknown"), ask(d, "d"), ask(d, "e")
    d.feed(Cancelled("c"))
    assert ["new"] in where(d).values()


# Giving way.


@pytest.mark.parametrize(("loose_s", "gives_way"), [(3600.0, True), (25.0, False)])
def test_a_plain_trainer_with_time_to_spare_gives_way_to_a_tight_bound(loose_s, gives_way):
    d = pool(epoch_s=20.0, epochs=None, within_s=loose_s)
    d.feed(ProfileGiven("tight", "gpu", None, 0.0, 0.2, 100.0))
    [loose] = legs(ask(d, "loose"))
    d.feed(Ticked(), 10)
    assert bool(stops(ask(d, "tight", profile="tight", within_s=8.0))) == gives_way
    if gives_way:
        d.feed(LegEnded(d.leg("tight").attempt, "finished", 0, 0.2, Energy()), 0.2)
        assert d.leg("loose").attempt != loose.attempt and not d.state.updates["loose"].failures
    else:
        assert why(d, "tight") == "every worker that can run it is busy, with m"


@pytest.mark.parametrize("neighbours", [0, 1])
def test_a_model_with_no_bound_yields_at_once(neighbours):
    d = sharing(neighbours=neighbours, within_s=None)
    [first] = legs(ask(d, "a"))
    assert not first.guaranteed and not legs(ask(d, "also unbounded"))
    d.feed(Cancelled("also unbounded"))
    todo = ask(d, "b", within_s=250.0)
    assert d.leg("b").guaranteed and stops(todo) == ([] if neighbours else [("w0", first.attempt)])


def test_it_does_not_yield_for_ever_nor_hold_up_a_bound_of_its_own_model():
    d, kinds = pool(within_s=None), []
    d.request("a")
    for n in range(4):
        kinds.append(d.leg("a").guaranteed)
        ask(d, f"b{n}", within_s=250.0)
        d.feed(Cancelled(f"b{n}"))
    assert kinds == [False, False, False, True]
    d = sharing(within_s=None)
    [first] = legs(d.request("a"))
    assert legs(d.request("b", within_s=250.0)) == [replace(first, guaranteed=True)]


def test_work_with_slack_is_opportunistic_where_workers_share_until_the_slack_is_gone():
    assert legs(ask(pool(), "a", within_s=1000.0))[0].guaranteed
    d = sharing()
    [leg] = legs(ask(d, "a", within_s=1000.0))
    assert not leg.guaranteed and not d.feed(Ticked(), 735)
    assert legs(d.feed(Ticked(), 10)) == [replace(leg, guaranteed=True)]


@pytest.mark.parametrize(("within_s", "yields"), [(90_000.0, False), (6000.0, True)])
def test_much_unsaved_work_is_given_up_only_for_a_bound_that_needs_it(within_s, yields):
    d = pool(epoch_s=5000.0, within_s=None, epochs=None)
    ask(d, "a")
    d.feed(Ticked(), 3000)
    assert bool(stops(ask(d, "b", within_s=within_s))) == yields


# Neighbours.


@pytest.mark.parametrize("reading", [{"utilisation": 0.8}, {"free_gb": 3.9}, {"paced": False}])
def test_no_neighbour_goes_where_there_is_no_room(reading):
    d = sharing(epoch_s=100.0, within_s=2100.0)
    ask(d, "a", within_s=2000.0), ask(d, "b")
    assert not offer(d, **reading) and not offer(d)[0].guaranteed


@pytest.mark.parametrize(("neighbours", "epoch_s", "starts"), [(1, 100.0, 1), (1, 5.0, 0), (0, 100.0, 0)])
def test_no_neighbour_goes_for_a_short_wait_or_to_a_worker_that_does_not_share(neighbours, epoch_s, starts):
    d = sharing(neighbours=neighbours, epoch_s=epoch_s, within_s=21 * epoch_s)
    ask(d, "a", within_s=20 * epoch_s), ask(d, "b")
    assert len(offer(d)) == starts


def test_the_least_used_worker_gets_the_neighbour_and_one_in_a_window():
    d = sharing(2, neighbours=2, epoch_s=100.0, within_s=2000.0)
    ask(d, "a"), ask(d, "b"), offer(d, "w0", 0.6), offer(d, "w1", 0.3)
    for name in "cde":
        ask(d, name, within_s=4000.0)
    assert where(d) == {"w0": ["a", "d"], "w1": ["b", "c"]} and not offer(d, "w1")
    assert legs(d.feed(Ticked(), 30))[0].workers == ("w1",)


def test_a_leg_with_no_room_before_its_bound_gets_no_neighbour():
    d = sharing(epoch_s=100.0, within_s=2100.0)
    ask(d, "a", within_s=1030.0), ask(d, "b")
    assert not offer(d)


def test_sharing_that_cost_more_energy_is_kept_for_saving_a_bound():
    d = sharing(2, epoch_s=100.0, within_s=2000.0)
    ask(d, "a", within_s=1100.0), ask(d, "other", within_s=1100.0), ask(d, "b", within_s=2050.0)
    [neighbour] = offer(d)
    for epoch in (1, 2, 3):
        d.feed(EpochDone(neighbour.attempt, epoch, 200.0, Energy(15_000.0 * epoch)))
    ask(d, "c", within_s=2050.0)
    assert not offer(d, "w1")
    assert legs(ask(d, "late", within_s=1500.0))[0].workers == ("w1",)


# Gangs.


def test_a_gang_keeps_free_workers_from_later_work_lends_them_meanwhile_and_starts_whole():
    d = pool(3, epochs=None, epoch_s=100.0)
    [single] = legs(ask(d, "a"))
    assert not legs(ask(d, "g", workers=3, within_s=205.0)) and "reserved 2 of 3" in why(d, "g")
    d.feed(Ticked(), 10)
    assert not legs(ask(d, "b", within_s=9000.0))
    [trial] = legs(d.feed(Requested("t", "m", trial=Trial("search"))))
    todo = d.feed(LegEnded(single.attempt, "finished", 0, 100.0, Energy()), 90)
    assert stops(todo) == [(trial.workers[0], trial.attempt)] and d.leg("g").workers == ("w0", "w1", "w2")


def test_a_short_leg_uses_a_gangs_workers_until_it_starts():
    d = pool(2, epochs=None, epoch_s=100.0)
    d.feed(ProfileGiven("short", "gpu", None, 0.0, 20.0, 100.0))
    ask(d, "a"), ask(d, "g", workers=2)
    assert legs(ask(d, "b", profile="short", within_s=9000.0))


def test_a_gang_on_one_host_has_a_leg_moved_to_another_when_its_bound_needs_that():
    d = pool(4, sites="xyxy", epoch_s=100.0, within_s=9000.0)
    ask(d, "a"), ask(d, "b")
    [shortened] = legs(ask(d, "g", workers=2, within_s=1500.0))
    assert shortened.until_epoch == 1
    d.run(shortened, 100.0, around_s=0.0)
    sites = {name: {d.state.workers[worker].info.site for worker in d.leg(name).workers} for name in "abg"}
    assert sites["a"] == sites["b"] != sites["g"] and len(sites["g"]) == 1


def test_a_gang_with_slack_waits_for_the_host_that_is_free_first():
    d = pool(4, sites="xyxy", epochs=None, epoch_s=100.0, within_s=9000.0)
    ask(d, "a"), d.feed(Ticked(), 50), ask(d, "b"), ask(d, "g", workers=2)
    assert d.state.updates["g"].reserved == ("w2",)
    assert legs(ask(d, "c"))[0].workers == ("w3",)
    d.feed(LegEnded(d.leg("a").attempt, "finished", 0, 100.0, Energy()), 50)
    assert d.leg("g").workers == ("w0", "w2")


# Workers that leave.


def test_workers_that_leave_at_different_times_are_one_class_and_each_leg_gets_one_that_stays():
    d = pool(0, epochs=None, epoch_s=1000.0, within_s=90_000.0)
    for n in range(51):
        d.feed(WorkerJoined(WorkerInfo(f"w{n}", "s", GPU, until_s=d.now_s + 25 * (n + 1))))
    for n in range(14):
        ask(d, f"u{n}")
    assert len(d.state.classes) == 1
    assert [name for name, own in where(d).items() if own] == [f"w{n}" for n in range(39, 51)]


@pytest.mark.parametrize("leaves_s", [2400.0, 2510.0])
def test_a_run_that_would_outlast_the_cheap_worker_goes_to_a_dearer_one_in_time(leaves_s):
    d = pool(0, epochs=None, epoch_s=1000.0)
    d.feed(ProfileGiven("m", "dear", None, 0.0, 1000.0, 900.0))
    d.feed(ProfileGiven("long", "gpu", None, 0.0, 1500.0, 100.0))
    d.state.accuracy["m"].unpaced.mean_square = 0.0004
    d.feed(WorkerJoined(WorkerInfo("cheap", "s", GPU, until_s=d.now_s + leaves_s)))
    [first] = legs(ask(d, "first", profile="long", within_s=1600.0))
    d.feed(WorkerJoined(WorkerInfo("dear", "s", replace(GPU, name="dear"))))
    ask(d, "second", within_s=2900.0)
    d.feed(LegEnded(first.attempt, "finished", 0, 1500.0, Energy()), 1500)
    assert d.leg("second").workers == ("dear",)


def test_requests_merge_only_as_far_as_their_worker_stays():
    d = pool(0, epochs=None, within_s=9000.0)
    d.feed(ProfileGiven("m", "gpu", None, 1.0, 100.0, 100.0))
    for name in "abc":
        d.request(name)
    d.feed(WorkerJoined(WorkerInfo("w", "s", GPU, until_s=d.now_s + 350)))
    assert d.leg("a").samples < 300 and not d.state.refusals


# Proposals that come too late.


def refused(d, event, meanwhile):
    """The planner's answer to the event reaches the machine only after something else has."""
    Driver.feed(d, event)
    proposals = d.policy.propose(d.state, None)
    return [each for late in (*meanwhile, *proposals) for each in Driver.feed(d, late)]


def test_a_refused_start_gives_back_the_worker_of_the_leg_that_it_would_have_stopped():
    d = pool()
    [trial] = legs(d.feed(Requested("t", "m", trial=Trial("search"))))
    todo = refused(d, Requested("a", "m", alone=True), [Cancelled("a")])
    d.policy.propose(d.state, {each.update for each in only(Replan, todo)})
    assert stops(ask(d, "b")) == [("w0", trial.attempt)] and "no room" not in d.state.refusals


def test_a_merge_that_came_too_late_does_not_block_the_retry():
    d = pool()
    Driver.feed(d, Requested("a", "m", 1))
    todo = refused(d, Requested("b", "m", 1), d.policy.propose(d.state, None))
    d.policy.propose(d.state, {each.update for each in only(Replan, todo)})
    d.feed(Pinned("a"))
    d.fail(d.leg("a"))
    assert legs(d.feed(Ticked(), 5))[0].update == "a"


# Pools.


def renting(most, **options):
    d = pool(0, **options)
    policy = PoolPolicy(most, hourly_price=3.0, device="gpu", example=WorkerInfo("p", "p", GPU))
    d.feed(Configured({"m": d.state.models["m"].policy}, pools={"p": policy}))
    return d


def test_a_drained_worker_of_a_pool_is_stopped_after_its_leg_and_another_takes_over():
    d = renting(1)
    [started] = only(StartWorker, ask(d, "a"))
    [leg] = legs(d.feed(WorkerJoined(WorkerInfo(started.worker, "s", GPU, rental=started.rental)), 60))
    assert not only(StopWorker, d.feed(Drained(started.worker)) + ask(d, "b"))
    todo = d.run(leg)
    assert only(StopWorker, todo) == [StopWorker(started.worker, started.rental)] and only(StartWorker, todo)


def test_a_gang_rents_all_its_workers_or_none():
    d = renting(8, epoch_s=100.0, within_s=86_400.0)
    for name in "xyz":
        d.feed(Ticked(), 3000), ask(d, name), d.feed(Cancelled(name))
    assert len(only(StartWorker, ask(d, "g", workers=4))) == 4
