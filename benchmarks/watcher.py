"""What following data costs, with a real `tacl watch` and redis-server.

python benchmarks/watcher.py files SCRATCH [--size 1000000]    one model with many small files
python benchmarks/watcher.py models SCRATCH [--size 2000]      many models, under `ulimit -n 1024`
python benchmarks/watcher.py delta SCRATCH [--size 10000]      appends to a Delta table of many files
python benchmarks/watcher.py sql SCRATCH [--size 10000000]     appends to an SQLite table of many rows
"""

import argparse
import json
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from pathlib import Path

import psutil

from tacl.bus import Bus
from tacl.bus.messages import encode, new_id
from tacl.config import load
from tacl.core.domain import Energy, Outcome
from tacl.core.instructions import Pin, Publish
from tacl.errors import Unreachable
from tacl.store import Store
from tacl.views.data import DataView
from tacl_daemon.releases import Releases
from tacl_daemon.watcher.offers import Offer
from tacl_workers.leg.data import Cache, fetch_data


def until(probe, pause_s=0.05):
    while True:
        if any(child.status() == psutil.STATUS_ZOMBIE for child in psutil.Process().children()):
            sys.exit("the watcher or Redis has ended")
        with suppress(Unreachable):
            if answer := probe():
                return answer
        time.sleep(pause_s)


def cpu_s(process):
    return sum(process.cpu_times()[:2])


def peak_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) / 1000)


def report(step, **figures):
    print(json.dumps({"step": step} | {name: round(value, 2) for name, value in figures.items()}), flush=True)


def start(stack, *command):
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    stack.callback(lambda: process.is_running() and (process.kill(), process.wait()))
    return process


class Bench:
    """A project whose Redis is running."""

    def __init__(self, home, stack, models):
        self.home, self.stack, url = home, stack, f"unix://{home}/socket"
        (home / "out").mkdir()
        (home / "out/model").write_text("model")
        tables = (
            f'[models.{name}]\ndata = {data}\ntrain_on = "{train_on}"\n' for name, (data, train_on) in models.items()
        )
        (home / "tacl.toml").write_text(f'redis = "{url}"\n' + "".join(tables))
        start(
            stack,
            "redis-server",
            "--port",
            "0",
            "--unixsocket",
            f"{home}/socket",
            "--dir",
            str(home),
            "--appendonly",
            "yes",
        )
        self.bus, self.config, self.names = Bus(url), load(home / "tacl.toml"), list(models)
        self.releases = Releases(self.config)
        until(self.bus.now_s)

    def watch(self):
        command = (sys.executable, "-m", "tacl_ops", "watch", "--config", str(self.home / "tacl.toml"))
        self.watcher = start(self.stack, "sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", *command)

    def views(self):
        return list(self.bus.views([f"watcher:{name}" for name in self.names], DataView).values())

    def all_have(self, test):
        return len(views := self.views()) == len(self.names) and all(map(test, views))

    def timed(self, step, is_over, pause_s=0.5, **figures):
        began_s, before_s = time.monotonic(), cpu_s(self.watcher)
        until(is_over, pause_s)
        spent = {"wall_s": time.monotonic() - began_s, "cpu_s": cpu_s(self.watcher) - before_s}
        report(step, **spent, peak_mb=peak_mb(self.watcher), **figures)

    def idle(self, seconds):
        before_s, watcher = cpu_s(self.watcher), self.watcher
        time.sleep(seconds)
        share = (cpu_s(watcher) - before_s) / seconds * 100
        report("unchanged", percent_of_a_core=share, threads=watcher.num_threads(), descriptors=watcher.num_fds())

    def learn(self, name, *, fetch=False):
        """Pin and publish what the watcher has asked for, as the scheduler would. Return what each part took."""
        requests, update, store = tuple(self.bus.offers(name, Offer)), new_id(), Store(self.config.store).model(name)
        times_s = [time.process_time()]
        samples = self.releases.pin(Pin(update, name, requests, everything=False)).samples
        times_s.append(time.process_time())
        if fetch:
            fetch_data(store, update, self.config.model(name), self.home / update, Cache(self.home / "cache"))
        times_s.append(time.process_time())
        store.save_output(update, "a", self.home / "out")
        self.releases.publish(Publish(update, name, "a", requests, Energy(), {}, None))
        times_s.append(time.process_time())
        with self.bus.connection.talking() as redis:
            for request in requests:
                redis.set(self.bus.connection.key("outcome", request), encode(Outcome(request, name, "published", 1.0)))
        spent_s = (later - earlier for earlier, later in pairwise(times_s))
        return {"samples": samples, **dict(zip(("pin_cpu_s", "fetch_cpu_s", "publish_cpu_s"), spent_s, strict=True))}


def files(home, stack, size, idle_s):
    folders = max(size // 1000, 1)
    for folder in range(folders):
        (inner := home / "data" / f"class-{folder:04}").mkdir(parents=True)
        for number in range(folder, size, folders):
            (inner / f"image-{number:08}.png").write_bytes(b"%d" % number)
    bench = Bench(home, stack, {"m": ('"data"', "new")})

    def notice(name):
        before, began_s = len(bench.bus.offers("m", Offer)), time.monotonic()
        (home / "data/class-0000" / name).write_text(name)
        until(lambda: len(bench.bus.offers("m", Offer)) > before)
        return time.monotonic() - began_s

    bench.watch()
    bench.timed("first start", lambda: bench.all_have(lambda view: view.requested.files == size))
    before_s = cpu_s(bench.watcher)
    report("one update with all of them", **bench.learn("m"), peak_mb=peak_mb(psutil.Process()))
    delays_s = [notice(f"new-{number}.png") for number in range(11)][1:]
    report("taking in that version", cpu_s=cpu_s(bench.watcher) - before_s)
    report("new file", median_s=statistics.median(delays_s), worst_s=max(delays_s), peak_mb=peak_mb(bench.watcher))
    bench.idle(idle_s)
    bench.watcher.kill()
    bench.watcher.wait()
    bench.watch()
    report("restart, until a new file", wall_s=notice("last.png"), cpu_s=cpu_s(bench.watcher))


def models(home, stack, size, idle_s):
    names = [f"m{number}" for number in range(size)]
    for name in names:
        (home / "data" / name).mkdir(parents=True)
    bench = Bench(home, stack, {name: (f'"data/{name}"', "new") for name in names})
    bench.watch()
    bench.timed("start", lambda: bench.all_have(lambda view: view.scanned_s), 2)
    bench.idle(idle_s)
    began_s = time.monotonic()
    for name in names:
        (home / "data" / name / "a.csv").write_text(f"name,value\n{name},1\n")
    is_over = lambda: bench.all_have(lambda view: view.requested)  # noqa: E731
    bench.timed("new data for all, until all have fired", is_over, 1, writing_s=time.monotonic() - began_s)
    bench.idle(10)


def appends(bench, append):
    """Ten rows at a time, for a model that trains on new rows and one that trains on all."""
    bench.watch()
    bench.timed("first start", lambda: bench.all_have(lambda view: view.requested))
    for number in range(4):
        learnt = {name: bench.learn(name, fetch=number > 0 and name == "new") for name in bench.names}
        report("update", **learnt["new"])
        until(lambda: bench.all_have(lambda view: not view.requested))
        append(number)
        bench.timed("append, until both have fired", lambda: bench.all_have(lambda view: view.requested), 0.1)


def delta(home, stack, size, idle_s):
    import pyarrow as pa
    from deltalake import write_deltalake

    def write(first, count):
        ids = range(first, first + count)
        rows = pa.table({"id": ids, "part": [each // 10 for each in ids]})
        write_deltalake(home / "table", rows, mode="append", partition_by=["part"])

    for first in range(0, size * 10, 5000):
        write(first, min(5000, size * 10 - first))
    bench = Bench(home, stack, {name: ('"table"', name) for name in ("new", "all")})
    appends(bench, lambda number: write((size + number) * 10, 10))
    bench.idle(idle_s)


def sql(home, stack, size, idle_s):
    database = stack.enter_context(closing(sqlite3.connect(home / "shop.db", isolation_level=None, timeout=600)))
    database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (id INTEGER PRIMARY KEY, price, note)")

    def write(count):
        numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT ?)"
        database.execute(f"{numbers} INSERT INTO t (price, note) SELECT i / 7.0, 'note ' || i FROM n", (count,))

    write(size)
    data = '{ sql = "sqlite:///shop.db", table = "t", cursor = "id" }'
    bench = Bench(home, stack, {name: (data, name) for name in ("new", "all")})
    appends(bench, lambda number: write(10))
    bench.idle(idle_s)


def main():
    kinds = {"files": (files, 1_000_000), "models": (models, 2000), "delta": (delta, 10_000), "sql": (sql, 10_000_000)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--size", type=int)
    parser.add_argument("--idle", type=float, default=60, help="seconds to watch it unchanged")
    arguments = parser.parse_args()
    measure, size = kinds[arguments.kind]
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as home, ExitStack() as stack:
        measure(Path(home).absolute(), stack, arguments.size or size, arguments.idle)


if __name__ == "__main__":
    main()
