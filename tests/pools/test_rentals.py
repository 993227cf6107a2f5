"""A pool in the config, in the machine and in the planner, on simulated time."""

from itertools import count

import pytest
from msgspec.structs import replace

from driver import CPU
from tacl import config
from tacl.core import events
from tacl.core.domain import ModelPolicy, WorkerInfo
from tacl.core.instructions import Pin, StartWorker
from tacl.core.pools import PoolPolicy
from tacl.errors import TaclError
from tacl.estimates import predictions
from tacl.machine import State, apply
from tacl.planner import AnnealingPolicy
from tacl.views.pools import pool_views

OWN = 'engine = "command"\nstart = "true"\nstop = "true"\n'


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ('engine = "slurm"\nmax = 1', 'needs "template"'),
        (f'{OWN}max = 1\ncontext = "c"', 'takes no "context"'),
        (OWN, '"max" is missing'),
        (f"{OWN}max = 1\nmin = 2", 'more than "max"'),
        (f"{OWN}max = 1\nhourly_prize = 1", 'did you mean "hourly_price"'),
    ],
)
def test_a_mistake_in_a_pool_is_named(tmp_path, table, said):
    (tmp_path / "tacl.toml").write_text(f"[pools.p]\n{table}")
    with pytest.raises(TaclError, match=f"pools.p.*{said}"):
        config.load(tmp_path / "tacl.toml")


class World:
    """The real planner, with engines that bring each worker in `works` up after 10 s and leave the others waiting."""

    def __init__(self, pools, works, **policy):
        self.state, self._ids, self._works = State(), map(str, count()), works
        self._planner, self._due = AnnealingPolicy(0), []
        self.feed(events.Configured(dict.fromkeys("mn", ModelPolicy(**policy)), pools=pools))
        for name in "mn":
            self.feed(events.ProfileGiven(name, CPU.name, None, 0.0, 100.0, 10.0))

    def feed(self, event, after_s=0.0):
        for each in apply(self.state, events.Entry(next(self._ids), self.state.now_s + after_s, event)):
            if isinstance(each, Pin):
                self.feed(events.Pinned(each.update))
            elif isinstance(each, StartWorker):
                joined = events.WorkerJoined(WorkerInfo(each.worker, each.rental, CPU, rental=each.rental))
                late = events.StartDelayed(each.worker, each.rental, "no room")
                self._due.append(
                    (self.state.now_s + 10, joined) if each.worker in self._works else (self.state.now_s + 15, late)
                )

    def run(self, for_s, until=lambda: False):
        for _ in range(int(for_s / 5)):
            due = [event for at_s, event in self._due if at_s <= self.state.now_s]
            self._due = [each for each in self._due if each[0] > self.state.now_s]
            for event in due:
                self.feed(event)
            for proposal in self._planner.propose(self.state, None):
                self.feed(proposal)
            if until():
                return
            self.feed(events.Ticked(), 5.0)


def pool(price, **terms):
    return PoolPolicy(
        **{"most": 2, "hourly_price": price, "boot_s": 10.0, "example": WorkerInfo("p", "p", CPU)} | terms
    )


def test_an_update_leaves_a_start_that_stays_pending_in_time_for_its_bound():
    world = World({"cheap": pool(0.1), "dear": pool(9.0)}, {"dear-1"}, within_s=1000)
    world.feed(events.Requested("r", "m"))
    world.run(300)
    assert list(world.state.rentals) == ["cheap-1"] and "no room" in world.state.pools["cheap"].trouble
    world.run(580, until=lambda: world.state.attempts)
    assert world.state.updates["r"].attempt.leg.workers == ("dear-1",) and list(world.state.rentals) == ["dear-1"]


def test_with_nowhere_else_to_go_a_start_keeps_its_place_in_the_queue():
    world = World({"p": pool(1.0)}, set(), within_s=200)
    world.feed(events.Requested("r", "m"))
    world.run(400)
    assert world.state.rentals["p-1"].started_s < 100 and not world.state.pools["p"].failed_starts
    assert pool_views(world.state, world.state.now_s)[0].rent == 0


@pytest.mark.parametrize("whole", [True, False])
def test_a_gang_gets_all_its_workers_or_gives_them_back(whole):
    world = World({"p": pool(1.0)}, {"p-1", "p-2"} if whole else {"p-1"}, within_s=200, workers=2)
    world.feed(events.Requested("r", "m"))
    world.run(120, until=lambda: world.state.attempts)
    if whole:
        assert world.state.updates["r"].attempt.leg.workers == ("p-1", "p-2")
        return
    assert list(world.state.workers) == ["p-1"] and not world.state.attempts
    world.feed(events.RentalEnded("p-2", world.state.rentals["p-2"].id, error="no room"))
    world.run(5)
    assert not world.state.rentals


def test_rent_is_shared_among_the_legs_and_the_first_pays_for_the_start():
    world = World({"p": pool(3600.0)}, set())
    for name in "mn":
        world.feed(events.ProfileGiven(name, CPU.name, None, 0.0, 100.0, 10.0, memory_gb=0.1, load=0.2))
        world.feed(events.Requested(name, name))
    world.feed(events.RentProposed("p", "p-1"))
    info = WorkerInfo("p-1", "s", CPU, most_legs=2, rental=world.state.rentals["p-1"].id)
    world.feed(events.WorkerJoined(info), 30)
    for name, after_s in (("m", 0), ("n", 10)):
        world.feed(events.StartProposed(name, ("p-1",), None, 1, packed=True), after_s)
    world.feed(events.Cancelled("m"), 20)
    world.feed(events.Cancelled("n"), 5)
    world.feed(events.ReturnProposed("p-1"), 7)
    assert [model.tally.rent for model in world.state.models.values()] == [30 + 10 + 10, 10 + 5]
    assert world.state.pools["p"].rent == 72


def test_a_pool_serves_only_its_models_and_is_tried_again_for_one_that_its_worker_lacked():
    def may_run():
        state = world.state
        return [name for name in "mn" if not predictions.mismatch(state, state.updates[name], state.classes["p"])]

    for served, own, later in ((("m",), ("m", "n"), ["m"]), (None, ("m",), ["m", "n"])):
        world = World({"p": replace(pool(1.0), models=served)}, set())
        for event in (events.Requested("m", "m"), events.Requested("n", "n"), events.RentProposed("p", "p-1")):
            world.feed(event)
        world.feed(events.WorkerJoined(WorkerInfo("p-1", "s", CPU, own, rental=world.state.rentals["p-1"].id)))
        world.feed(events.ReturnProposed("p-1"))
        assert may_run() == ["m"]
        world.feed(events.Ticked(), 600)
        assert may_run() == later
