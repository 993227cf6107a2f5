"""Seeded orders of training, decisions, rollbacks, exclusions and restarts, with the real watcher and store."""

import random
from contextlib import suppress

import pytest

from learning import table
from tacl.actions import candidates, exclusions
from tacl.bus.messages import new_id
from tacl.core.events import Pinned
from tacl.core.instructions import Discard, Pin
from tacl.errors import TaclError

PASSES = {"metrics": {"score": 1}}


class Walk:
    def __init__(self, own, seed):
        self.own, self.random, self.rows, self.steps = own, random.Random(seed), {}, []

    def add(self):
        name = self.random.choice([*list(self.rows)[-1:], f"f{len(self.rows)}", f"f{len(self.rows)}"])
        rows = [f"{name}-{len(self.rows.get(name, [])) + each}" for each in range(2)]
        self.own.append(f"{name}.csv", *rows) if name in self.rows else self.own.write(f"{name}.csv", table(*rows))
        self.rows.setdefault(name, []).extend(rows)
        self.own.learn(metrics={"score": int(self.random.random() < 0.8)})

    def submit(self, from_scratch=False):
        own = self.own
        answer = own.releases.pin(Pin(new_id(), "m", (), True, from_scratch=from_scratch))
        if isinstance(answer, Pinned):
            own.train(answer.update)
            own.publish(answer.update, **PASSES)
        own.releases.discard(Discard(answer.update, "m"))

    def from_scratch(self):
        self.submit(from_scratch=True)

    def promote(self):
        if found := candidates.candidates(self.own.config, "m"):
            candidates.promote(self.own.config, "m", self.random.choice(found).label, by="tester")
            assert not self.excluded() & set(self.own.live_rows()), self.steps

    def reject(self):
        if waiting := self.own.ledger().state.waiting:
            candidates.reject(self.own.config, "m", self.random.choice(waiting), by="tester")

    def roll_back(self):
        self.own.store.roll_back(self.random.choice([None, self.random.randint(1, 6)]))

    def release(self):
        self.own.ledger().decide("release", None)

    def exclude(self):
        if left := [name for name in list(self.rows)[1:] if self.rows[name][0] not in self.excluded()]:
            exclusions.exclude(self.own.config, "m", (f"{self.random.choice(left)}.csv",), by="tester")

    def undo(self):
        if active := list(self.own.ledger().exclusions.active):
            exclusions.undo_exclusion(self.own.config, "m", self.random.choice(active), by="tester")

    def restart(self):
        self.own.restart()
        self.own.releases.maintain("m", set())

    def excluded(self):
        return {row for path in self.own.ledger().exclusions.paths for row in self.rows[path.removesuffix(".csv")]}


@pytest.mark.parametrize("seed", range(1, 5))
def test_in_the_end_the_live_version_has_each_row_once_unless_it_is_excluded(project, seed):
    train_on, approve = "all" if seed % 4 == 3 else "new", "true" if seed % 3 else "false"
    gate = f'gate = {{ metric = "score", at_least = 1, approve = {approve} }}'
    own = project(f"settle = 0\nkeep = {1 + seed % 5}\n{gate}", train_on=train_on)
    own.continues, walk = train_on == "new", Walk(own, seed)
    steps = "add add add add promote promote reject roll_back release exclude exclude undo submit from_scratch restart"
    for step in ["add", *walk.random.choices(steps.split(), k=20)]:
        walk.steps.append(step)
        with suppress(TaclError):
            getattr(walk, step)()
        assert len(rows := own.live_rows()) == len(set(rows)), walk.steps
    walk.release()
    own.learn(**PASSES)
    walk.submit()
    if waiting := own.ledger().state.waiting:
        candidates.promote(own.config, "m", waiting[-1], by="tester")
    expected = {row for rows in walk.rows.values() for row in rows} - walk.excluded()
    assert sorted(own.live_rows()) == sorted(expected), walk.steps
    assert own.look() == []
