"""A project whose real watcher and releases are driven by hand, on a clock that a test moves."""

import gzip
import io
import re
import tempfile
import time
from pathlib import Path

from tacl.bus import Bus
from tacl.bus.messages import encode, new_id
from tacl.config import load
from tacl.core.domain import Energy, Outcome
from tacl.core.events import Pinned
from tacl.core.instructions import Discard, Pin, Publish
from tacl.sources.protocol import Outdated
from tacl.store import Store
from tacl.store.ledger import Ledger
from tacl_daemon.releases import Releases
from tacl_daemon.watcher.folder_events import FolderEvents
from tacl_daemon.watcher.model import ModelWatch
from tacl_daemon.watcher.offers import Offer
from tacl_workers.leg.data import Cache, fetch_data

NOTIFICATIONS = FolderEvents()


def table(*rows):
    return "".join(f"{row}\n" for row in ("name,value", *(f"{row},1" for row in rows)))


def rows_in(paths):
    """The first cell of each row of these tables. Other files have none."""
    return [row for path in paths for row in _rows_of(Path(path))]


def _rows_of(file):
    if not re.search(r"\.(csv|log|parquet)", file.name):
        return []
    data = file.read_bytes()
    data = gzip.decompress(data) if file.suffix == ".gz" else data
    if ".parquet" in file.name:
        from pyarrow import parquet

        return list(map(str, parquet.ParquetFile(io.BytesIO(data)).read().column(0).to_pylist()))
    lines = data.decode("utf-16" if data.startswith(b"\xff\xfe") else "utf-8").splitlines()
    return [line.split(",")[0] for line in lines if line and not line.startswith("name,")]


class Project:
    """Its model is "m". Its trainer's model is the list of all the rows that it was ever given."""

    def __init__(self, folder, redis_url=None, settings="", *, data="data", train_on="new", store="models"):
        self.folder, self.data, self.ahead_s, self.watch = folder, folder / "data", 0.0, None
        self.data.mkdir(parents=True, exist_ok=True)
        self.continues = True
        data = data and (data if data.startswith("{") else f'"{data}"')
        source = f'data = {data}\ntrain_on = "{train_on}"\n' if data else ""
        self._head = f'store = "{store}"\n[models.m]\n{source}'
        self.bus = Bus(redis_url, new_id()) if redis_url else None
        self.configure(settings)

    def configure(self, settings):
        (self.folder / "tacl.toml").write_text(self._head + settings)
        self.config = load(self.folder / "tacl.toml")
        self.restart()

    def restart(self):
        self.close()
        self.store, self.releases = Store(self.config.store).model("m"), Releases(self.config)
        if self.bus:
            self.watch = ModelWatch(
                "m", self.config.model("m"), Store(self.config.store), self.bus, NOTIFICATIONS, lambda: None
            )

    def close(self):
        if self.watch:
            self.watch.close()
        if hasattr(self, "releases"):
            self.releases.close()

    def write(self, name, content, mode="w"):
        (self.data / name).parent.mkdir(parents=True, exist_ok=True)
        with open(self.data / name, mode + "b") as file:
            file.write(content if isinstance(content, bytes) else content.encode())

    def append(self, name, *rows):
        self.write(name, table(*rows).partition("\n")[2], "a")

    def look(self, seconds=6):
        """Let time pass and the watcher catch up. Return the open requests, oldest first."""
        self.ahead_s += seconds
        if self.watch.sources:
            self.watch.sources.look_now()  # Notifications take real time.
        for _ in range(4):
            steps = (self.watch.step(now_s := time.time() + self.ahead_s) - now_s for _ in range(100))
            assert any(pause_s > 0 for pause_s in steps), f"the watcher never rests, at {self.store.last()}"
            self.ahead_s += 0.6
        return [offer.request for offer in self.watch.offers.open.values()]

    def view(self):
        return self.watch.view(time.time() + self.ahead_s)

    def ledger(self):
        ledger = Ledger(self.store)
        ledger.refresh()
        return ledger

    def pin(self, *requests, update=None):
        batches = tuple(request.batch for request in requests if request.batch)
        return self.releases.pin(Pin(update or new_id(), "m", batches, len(batches) < len(requests) or not requests))

    def fetch(self, update, into, **options):
        return fetch_data(self.store, update, self.config.model("m"), into, Cache(self.folder / ".cache"), **options)

    def train(self, update, attempt="attempt"):
        """Return the rows that the trainer got."""
        with tempfile.TemporaryDirectory() as scratch:
            self.fetched = self.fetch(update, Path(scratch))
            data, base = (
                self.fetched["data"].paths if self.fetched else [],
                self.store.fetch_base(update, Path(scratch, "base")),
            )
            self.given = {Path(path).name: Path(path).read_bytes() for path in data}
            self.inputs = {name: rows_in(each.paths) for name, each in self.fetched.items() if name != "data"}
            rows = rows_in(data)
            before = (base / "rows").read_text().split() if base and self.continues else []
            (out := Path(scratch, "out")).mkdir()
            (out / "rows").write_text(" ".join(before + rows))
            self.store.save_output(update, attempt, out)
        return rows

    def publish(self, update, attempt="attempt", metrics=None, scores=None):
        return self.releases.publish(Publish(update, "m", attempt, (update,), Energy(0, 5), metrics or {}, scores))

    def settle(self, requests, status, update="update", reason=""):
        with self.bus.connection.talking() as redis:
            for request in requests:
                outcome = Outcome(request.id, "m", status, 1.0, update=update, reason=reason)
                redis.set(self.bus.connection.key("outcome", request.id), encode(outcome))

    def run(self, *requests, **result):
        """One update, as the scheduler and a worker would do it. Return how it ended, and the trainer's rows."""
        answer, rows = self.pin(*requests), []
        if getattr(answer, "status", "") == "outdated":
            answer = self.pin()
        if isinstance(answer, Pinned):
            try:
                rows = self.train(answer.update)
            except Outdated:  # The scheduler lists the data anew.
                self.releases.discard(Discard(answer.update, "m"))
                answer = self.pin()
                rows = self.train(answer.update) if isinstance(answer, Pinned) else []
        if isinstance(answer, Pinned):
            answer = self.publish(answer.update, **result)
        self.releases.discard(Discard(answer.update, "m"))
        if requests:
            self.settle(requests, answer.status)
        return answer, rows

    def learn(self, seconds=6, **result):
        """Run whatever the watcher asks for, merged, and return the trainer's rows."""
        requests = self.look(seconds)
        return self.run(*requests, **result)[1] if requests else []

    def offers(self):
        return self.bus.offers("m", Offer)

    def wipe_redis(self):
        with self.bus.connection.talking() as redis:
            redis.flushall()

    def live_rows(self):
        with tempfile.TemporaryDirectory() as scratch:
            live = self.store.live()
            return (self.store.fetch_version(live, Path(scratch)) / "rows").read_text().split() if live else []
