"""A project with a pool, and what is asked of it on every engine."""

import hashlib
import json
import random
import shutil
import time
from collections import Counter
from pathlib import Path

from support import eventually
from tacl import config
from tacl.bus import Bus
from tacl.store.records import Version
from tacl.views.history.reader import Reader
from tacl.views.status import gather

# Only ends a test that has hung.
PATIENCE_S = 240
EPOCHS = 2000
HEAD = """
redis = "{redis}"

[scheduler]
listen = ""
lease = "3s"
worker_timeout = "60s"

[worker]
grace = "50s"
"""
MODEL = """
[models.{name}]
data = "data/{name}"
command = "python train.py"
train_on = "new"
settle = 0
retries = 0
checkpoint_every = "1h"
"""


class Rig:
    """`jobs` gives those of tacl that the engine still has, by the engine's own word."""

    def __init__(self, project, redis_url, jobs):
        self.project, self.folder, self._redis, self.jobs = project, project.folder, redis_url, jobs
        self._written = {}

    def configure(self, pools, models="a", terms='within = "20s"\nepochs = 3\n'):
        tables = "".join(MODEL.format(name=name) + terms for name in models)
        (self.folder / "tacl.toml").write_text(HEAD.format(redis=self._redis) + tables + pools)
        shutil.copy(Path(__file__).with_name("train.py"), self.folder)
        for name in models:
            (self.folder / "data" / name).mkdir(parents=True, exist_ok=True)
        self.config = config.load(self.folder / "tacl.toml")

    def start(self):
        self.scheduler = self.project.start("scheduler")
        self.project.start("watch")

    def write(self, model="a"):
        rows = self._written.setdefault(model, [])
        rows.append(row := f"{model}{len(rows)}")
        (draft := self.folder / f".{row}").write_text(f"row\n{row}\n")
        draft.rename(self.folder / "data" / model / f"{row}.csv")

    def status(self):
        return gather(Bus.of(self.config), self.config)

    def pool(self, name=None):
        return next((each.pool for each in self.status().classes if name in (None, each.name)), None)

    def until(self, probe):
        return eventually(probe, PATIENCE_S)

    def trouble(self, words):
        """Wait until the pool's trouble has these words, and the model tells of it."""

        def shown():
            model = self.status().models["a"]
            return next((each.detail for each in model.troubles if words in each.detail), None)

        return self.until(shown)

    def learnt(self, model):
        file = self.folder / "models" / model / "current" / "model.json"
        return json.loads(file.read_text()) if file.exists() else {"rows": []}

    def is_all_learnt(self):
        return all(set(rows) <= set(self.learnt(model)["rows"]) for model, rows in self._written.items())

    def settle(self):
        """All is learnt and published once, and the engine has no job left."""
        self.until(self.is_all_learnt)
        self.until(lambda: not self.jobs() and not Reader(self.config).state.rentals)
        for model, rows in self._written.items():
            assert sorted(self.learnt(model)["rows"]) == sorted(rows)
            changes = [record.change for record in self.project.model(model).records()]
            published = Counter(name for each in changes if isinstance(each, Version) for name in each.requests)
            assert set(published.values()) == {1}
        assert "Traceback" not in self.project.output and "internal error" not in self.project.output

    def interrupt_an_update(self, pools, interrupt):
        """The update goes on from a checkpoint that only the notice can have made, and has no retry to spare."""
        self.configure(pools, terms=f'within = "1h"\nepochs = {EPOCHS}\n')
        (slow := self.folder / "slow").touch()
        self.start()
        self.write()
        ran = self.folder / "epochs-run"
        self.until(lambda: ran.exists() and len(ran.read_text().split()) > 2)
        interrupt()
        self.until(lambda: any(leg.result != "running" for leg in Reader(self.config).since(0).legs))
        slow.unlink()
        self.settle()
        weights = ""
        for epoch in range(EPOCHS):
            weights = hashlib.sha256(f"{weights}{epoch}".encode()).hexdigest()
        assert self.learnt("a")["weights"] == weights
        assert ran.read_text().split() == [str(epoch) for epoch in range(EPOCHS)]
        reader = Reader(self.config)
        assert [leg.result for leg in reader.since(0).legs] == ["paused", "finished"]
        assert reader.state.models["a"].tally.failed_attempts == 0

    def kill_schedulers(self, table, starts, seed=0):
        """Until so many workers have come and gone. Return how many did, and the number of kills."""
        draw, kills, models = random.Random(seed), 0, "abc"
        # With a pool each and this bound, no model waits for company.
        pools = "".join(table.replace("pools.own", f"pools.{name}") + f'models = ["{name}"]\n' for name in models)
        self.configure(pools, models, 'within = "2s"\nepochs = 3\n')
        self.start()

        def started():
            return sum(pool.starts for pool in Reader(self.config).state.pools.values())

        while started() < starts or kills < 2:
            self.until(lambda kills=kills: len(self.project.said("leading")) > kills)
            if kills and starts > 10 and draw.random() < 0.5:  # A long run also has rounds that nothing disturbs.
                self._write_all(models)
                self.until(self._is_at_rest)
            self._write_all(models)
            # Just after a call to the engine, or at any moment up to a worker's end.
            event = draw.choice(["worker asked for", "worker asked for", "published", "worker given back"])
            before = len(self.project.said(event))
            self.until(lambda event=event, before=before: len(self.project.said(event)) > before or self._is_at_rest())
            time.sleep(draw.choice([0.0, draw.random(), 4 * draw.random()]))
            self.scheduler.kill()
            self.scheduler.wait()
            self.scheduler, kills = self.project.start("scheduler"), kills + 1
            if draw.random() < 0.7:
                self.until(self.is_all_learnt)
        self.settle()
        return started(), kills

    def _write_all(self, models):
        for model in models:
            self.write(model)

    def _is_at_rest(self):
        return self.is_all_learnt() and not Reader(self.config).state.rentals
