"""Real purses and a real store, against a pool that is made up and goes wrong in every way."""

import random
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tacl.config import load
from tacl.core.domain import Energy
from tacl.store import accounts, files
from tacl.store.accounts import StoredAccount
from tacl.views.history.records import Digest, LegRecord, RequestRecord
from tacl.worth import account
from tacl.worth.account import BudgetAccount
from tacl_daemon.watcher.worth import budgets

LIMIT_J, PERIOD_S, START_S = 1000.0, 3000.0, 3e6


class Crash(Exception):
    pass


class World:
    """It stands in for Redis and for history. `truth` is every joule that automatic work has drawn, with its time."""

    def __init__(self, rng):
        self.rng, self.at_s, self.truth, self.ids = rng, START_S, [], iter(range(10**9))
        self.legs, self.requests, self.open = [], {}, {}

    def now_s(self):
        return self.at_s

    def knows(self, request):
        return request in self.requests

    def views(self, *_):
        return {}

    def catch_up(self):
        pass

    def since(self, _):
        return Digest(0.0, list(self.legs), list(self.requests.values()))

    def send(self, request, most_j):
        self.open[request] = most_j
        self.requests[request] = RequestRecord(request, "m", request, "waiting", self.at_s, None, None, False)

    def leg(self, request, joules, result):
        facts = str(next(self.ids)), request, request, "m", ("w",), "cpu", self.at_s - 1, self.at_s, result
        self.legs.append(LegRecord(*facts, 0, 0, None, 1.0, Energy(joules), ""))

    def work(self, request, *, unheard=False):
        """A leg takes anything up to what is left of its allowance. A lost worker reports only part of that."""
        joules = self.open[request] * min(self.rng.uniform(0, 1.5), 1.0)
        self.truth.append((self.at_s, joules))
        self.open[request] -= joules
        result = self.rng.choice(["finished", "finished", "failed", "lost"])
        if not unheard:
            self.leg(request, joules * (self.rng.random() if result == "lost" else 1), result)
            if result != "failed":
                del self.open[request]
                self.requests[request] = RequestRecord(request, "m", request, "published", 0, None, self.at_s, False)

    def lose_redis(self):
        """Only a part of history was archived, and legs that were running have drawn energy that nobody hears of."""
        for request in self.open:
            self.work(request, unheard=True)
        kept_s = self.at_s - self.rng.uniform(0, 200)
        self.legs = [leg for leg in self.legs if leg.end_s < kept_s]
        self.requests = {name: each for name, each in self.requests.items() if (each.end_s or kept_s) < kept_s}
        lost, self.open = list(self.open), {}
        return lost


@pytest.mark.parametrize("seed", range(25))
def test_automatic_work_never_draws_more_than_the_budget(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    world, put = World(rng), files.Folder.put
    (tmp_path / "tacl.toml").write_text(
        f'budget = {{ energy = "{LIMIT_J} J", per = "{PERIOD_S}s" }}\nmodels.m.trigger = "auto"'
    )
    config = load(tmp_path / "tacl.toml")

    def start():
        return budgets.Budgets(config, world, lambda _: world).of("m")

    def ask(purse, request):
        if most_j := purse.reserve(request, least_j := rng.uniform(1, 60), least_j * rng.uniform(1, 4)):
            if rng.random() < 0.1:
                raise Crash
            world.send(request, most_j)

    def faulty_put(*args, **options):
        """Other watchers get in first, sometimes for long, and a watcher dies before or after its write."""
        chance = rng.random()
        for _ in range(0 if chance > 0.08 else rng.choice([1, 6])):
            with suppress(Crash), monkeypatch.context() as plain:
                plain.setattr(files.Folder, "put", put)
                ask(start(), f"other-{next(world.ids)}")
        if chance > 0.97:
            raise Crash
        put(*args, **options)
        if chance > 0.94:
            raise Crash

    clock = SimpleNamespace(time=world.now_s, monotonic=world.now_s, thread_time=lambda: 0.0)
    monkeypatch.setattr(budgets, "time", clock)
    monkeypatch.setattr(accounts, "KEPT_COPIES", 3)
    monkeypatch.setattr(files.os, "fsync", lambda _: None)
    monkeypatch.setattr(files.Folder, "put", faulty_put)
    purses, again = [start(), start()], []
    while world.at_s < START_S + 2 * PERIOD_S - 100:
        world.at_s += rng.choice([0, 5, 20, 80])
        which, chance = rng.randrange(2), rng.random()
        try:
            if chance < 0.4:
                ask(purses[which], again.pop() if again else f"request-{next(world.ids)}")
            elif chance < 0.8 and world.open:
                world.work(rng.choice(list(world.open)))
            elif chance > 0.97:
                again += world.lose_redis()
            elif chance > 0.95:
                world.leg("fixed", rng.uniform(0, 10), "finished")
            else:
                purses[which].refresh()
        except Crash:
            purses[which] = start()
    drawn_j = [sum(joules for at_s, joules in world.truth if (at_s - START_S) // PERIOD_S == n) for n in range(2)]
    assert all(0.15 * LIMIT_J < joules <= LIMIT_J for joules in drawn_j), drawn_j


def test_a_budget_in_money_is_charged_for_rent_and_reserves_for_it(tmp_path):
    (tmp_path / "tacl.toml").write_text('budget.money = 100\ntariff.price = 0.3\nmodels.m.trigger = "auto"')
    world = World(random.Random(0))
    world.at_s = time.time()
    world.leg("submitted", 3.6e6, "finished")
    world.legs[0].rent = 2.7
    purse = budgets.Budgets(load(tmp_path / "tacl.toml"), world, lambda _: world).of("m")
    assert purse.reserve("next", 3.6e6, 3.6e6) == pytest.approx(3.6e6)
    assert (purse.view().fixed, purse.view().reserved) == pytest.approx((3.0, 3.0 / budgets.STOP_AT))


def test_a_writer_that_was_held_up_does_not_lose_its_change(tmp_path):
    stored, calls = StoredAccount(str(tmp_path), "tacl", ""), []

    def add(name):
        return lambda own: account.reserve(own, name, 1, 1, 1e6, 0.0)

    def slowly(own):
        for number in range(0 if calls else 3 * accounts.KEPT_COPIES):
            stored.change(add(str(number)))
        calls.append(own)
        return add("slow")(own)

    stored.change(lambda own: account.in_period(own, "terms", 0.0, 10.0))
    stored.change(slowly)
    assert len(stored.change(lambda own: own).reserved) == 3 * accounts.KEPT_COPIES + 1


def test_fixed_work_is_charged_once_and_what_it_will_need_is_set_aside():
    own = account.in_period(BudgetAccount(), "terms", 0.0, 100.0)
    charges = [account.Charge("a", "submitted", 50.0, 10.0), account.Charge("b", "submitted", 50.0, 20.0)]
    for known in (charges[:1], charges, charges):
        own = account.settle(own, known, 50.0, ended=(), lost=())
    assert own.fixed == 30
    assert account.available(own, 100.0, 50.0) == pytest.approx(99 - 30 - 30)
