"""Whatever happens to a source, the live model is what its `train_on` promises, or an alert is up.

TACL_TEST_SEEDS says how many histories each kind of source gets.
"""

import gzip
import os
import random
from itertools import count

import pytest

from learning import table
from tacl.core.events import Pinned
from tacl.sources.protocol import Outdated

SEEDS = range(int(os.environ.get("TACL_TEST_SEEDS", 2)))


class Data:
    """A plain model of a source. A row's name is unique, and stays when the row is changed."""

    def __init__(self, draw):
        self.draw, self.numbers = draw, count()

    def fresh(self):
        return [f"r{next(self.numbers)}" for _ in range(self.draw.randint(2, 5))]


class Files(Data):
    STEPS = (
        "add",
        "add",
        "append",
        "append",
        "overwrite",
        "rename",
        "rotate",
        "compress",
        "delete",
        "come_back",
        "compact",
        "export",
    )

    def __init__(self, draw, own):
        super().__init__(draw)
        self.own, self.files, self.away = own, {}, []

    def rows(self):
        return [row for rows in self.files.values() for row in rows]

    def name(self):
        return f"f{next(self.numbers)}.csv"

    def any(self, plain=False):
        return self.draw.choice([name for name in self.files if not plain or name.endswith(".csv")] or [None])

    def put(self, name, rows):
        text = table(*rows).encode()
        self.own.write(name, gzip.compress(text) if name.endswith(".gz") else text)
        self.files[name] = rows

    def take(self, name):
        (self.own.data / name).unlink()
        return self.files.pop(name)

    def add(self):
        self.put(self.name(), self.fresh())

    def append(self):
        if name := self.any(plain=True):
            self.own.append(name, *(rows := self.fresh()))
            self.files[name] = self.files[name] + rows

    def overwrite(self):
        if name := self.any():
            self.put(name, self.draw.choice([[], self.files[name][1:], self.files[name][::-1]]) + self.fresh())

    def rename(self, to=None):
        if name := self.any(plain=bool(to)):
            to = to(name) if to else self.name() + ".gz" * name.endswith(".gz")
            os.rename(self.own.data / name, self.own.data / to)
            self.files[to] = self.files.pop(name)
        return name

    def rotate(self):
        if name := self.rename(lambda old: f"{old}.{next(self.numbers)}"):
            self.put(name, self.fresh())

    def compress(self):
        if (name := self.any()) and not name.endswith(".gz") and f"{name}.gz" not in self.files:
            self.put(f"{name}.gz", self.take(name))

    def delete(self):
        if name := self.any():
            self.away.append((name, self.take(name)))

    def come_back(self):
        if self.away and self.away[-1][0] not in self.files:
            self.put(*self.away.pop())

    def compact(self):
        if len(self.files) > 1:
            rows = list(
                dict.fromkeys(row for name in self.draw.sample(sorted(self.files), 2) for row in self.take(name))
            )
            self.put(self.name(), self.draw.choice([rows, rows[::-1]]))

    def export(self):
        if name := self.any():
            self.put(self.name(), self.files[name] + self.fresh())


class Table(Data):
    STEPS = ("append", "append", "append", "change", "overwrite", "delete", "come_back", "compact")

    def __init__(self, draw):
        super().__init__(draw)
        self.names, self.away = [], []

    def rows(self):
        return self.names

    def append(self, names=None):
        self.insert(names := names or self.fresh())
        self.names = self.names + names

    def change(self):
        if self.names:
            self.update(self.draw.choice(self.names), next(self.numbers) + 2)

    def delete(self, most=2):
        if gone := self.draw.sample(self.names, min(len(self.names), most)):
            self.remove(f"name IN ({', '.join(map(repr, gone))})")
            self.names, self.away = [name for name in self.names if name not in gone], gone

    def overwrite(self):
        self.delete(len(self.names))
        self.append()

    def come_back(self):
        if self.away:
            self.append(self.away)
            self.away = []


class Delta(Table):
    def __init__(self, draw, own):
        super().__init__(draw)
        self.lake, self.pa, self.place = pytest.importorskip("deltalake"), pytest.importorskip("pyarrow"), own.data

    def insert(self, names):
        self.lake.write_deltalake(self.place, self.pa.table({"name": names, "value": [1] * len(names)}), mode="append")

    def update(self, name, value):
        self.lake.DeltaTable(self.place).update({"value": str(value)}, predicate=f"name = '{name}'")

    def remove(self, where):
        self.lake.DeltaTable(self.place).delete(where)

    def come_back(self):
        """Rows that are appended again are new rows, so these come back with their version."""
        if self.away and next(iter(self.lake.DeltaTable(self.place).history(1)))["operation"] == "DELETE":
            (now := self.lake.DeltaTable(self.place)).restore(now.version() - 1)
            self.names, self.away = self.names + self.away, []

    def compact(self):
        self.lake.DeltaTable(self.place).optimize.compact()
        self.lake.DeltaTable(self.place).vacuum(0, dry_run=False, enforce_retention_duration=False)
        self.away = []


class Sql(Table):
    def __init__(self, draw, database):
        super().__init__(draw)
        self.run, self.ids = database.run, {}
        self.run("CREATE TABLE t (name TEXT, id INTEGER PRIMARY KEY, value INTEGER)")

    def insert(self, names):
        for name in names:  # Some commit late.
            self.ids.setdefault(name, next(self.numbers) * self.draw.choice([1, 1, -1]))
        self.run("INSERT INTO t VALUES " + ", ".join(f"('{name}', {self.ids[name]}, 1)" for name in names))

    def update(self, name, value):
        self.run(f"UPDATE t SET value = {value} WHERE name = '{name}'")

    def remove(self, where):
        self.run(f"DELETE FROM t WHERE {where}")

    def compact(self):
        self.run("ANALYZE t")


def live_through(own, data, draw):
    is_whole = own.config.model("m").train_on == "all"
    own.continues, started, states = not is_whole, [], []

    def start():
        """An update that trains now, and publishes after more has happened."""
        requests = own.look(700)[: draw.randint(0, 2)]
        if not started and isinstance(pinned := own.pin(*requests), Pinned):
            try:
                own.train(pinned.update)
                started.append((pinned.update, requests))
            except Outdated:
                own.settle(requests, "failed")

    def finish():
        if started and (answer := own.publish(started[0][0])).status != "stale":
            own.settle(started[0][1], answer.status)
        started.clear()

    def check():
        finish()
        for _ in range(3):
            own.learn(4000)
        own.look()
        live = own.live_rows()
        if not own.view().alerts:
            assert sorted(live) == sorted(data.rows()) if is_whole else set(data.rows()) <= set(live)
        elif is_whole and data.rows():
            own.ledger().decide("release", None)

    data.append() if isinstance(data, Table) else data.add()
    for _ in range(25):
        states.append(sorted(data.rows()))
        getattr(data, step := draw.choice(data.STEPS))()
        states.append(sorted(data.rows()))
        event = draw.choice([start, finish, check, check, own.look, own.restart, own.wipe_redis, list])
        print(step, event.__name__, " ".join(f"{k}:{v[0]}+{len(v)}" for k, v in getattr(data, "files", {}).items()))
        event()
        live = own.live_rows()
        assert (not live or sorted(live) in states) if is_whole else len(live) == len(set(live))
    check()


@pytest.mark.parametrize("train_on", ["new", "all"])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [Files, Delta])
def test_files_and_delta(project, kind, train_on, seed):
    own, draw = project("settle = 0", train_on=train_on), random.Random(seed)
    live_through(own, kind(draw, own), draw)


@pytest.mark.parametrize("train_on", ["new", "all"])
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_sql(project, database, train_on, seed):
    own = project(data=f'{{ sql = "{database.address}", table = "t", cursor = "id" }}', train_on=train_on)
    live_through(own, Sql(draw := random.Random(seed), database), draw)
