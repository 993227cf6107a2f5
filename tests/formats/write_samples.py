"""Write the samples of today's formats afresh: python tests/formats/write_samples.py. It needs redis-server.

Only do so for a format that is not released yet. A released one's folder stays, and later releases must open it.
"""

import os
import shutil
import signal
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

import learning
from project import Project
from support import eventually
from tacl.actions import candidates
from tacl.bus import Bus, messages
from tacl.client import Client
from tacl.config import load
from tacl.core.events import Paused
from tacl.core.instructions import Discard
from tacl.hook import randomness
from tacl.store.records import Excluded, Readmitted, Shrunk, Version
from tacl.views.data import Amount, Extent
from tacl_daemon.watcher.offers import Offer
from tacl_ops.local import fake_redis

SAMPLES = Path(__file__).with_name("samples") / str(messages.FORMAT)

CONFIG = """
scheduler = { lease = "3s", worker_timeout = "4s", listen = "" }
worker = { name = "box", cpu_class = "cpu", memory = "8GB", gpus = [] }

[models.m]
data = "data"
command = "python train.py"
train_on = "new"
within = "2m"
epochs = 4
checkpoint_every = 0
retries = 1
settle = 0
params = { rate = 1 }
tune = { maximize = "score", algorithm = "random", space = { rate = [1, 2] } }
"""
# It stands still in its third epoch while there is a file "hold", and fails once for a file "fail".
TRAINER = """
import os, pathlib, time
import tacl

here, out = pathlib.Path(), pathlib.Path(os.environ["TACL_OUT"])
if (here / "fail").exists():
    (here / "fail").unlink()
    raise SystemExit("made to fail")
for epoch in tacl.epochs(save=lambda folder: (folder / "state").write_text("saved"), load=lambda folder: None):
    while epoch == 2 and (here / "hold").exists():
        (here / "held").touch()
        time.sleep(0.02)
(out / "model").write_text("weights")
(out / "metrics.json").write_text('{"score": 0.5}')
"""


def run_a_pool(folder):
    """A real `tacl up`, twice: a hooked update whose worker is killed, a merge, a failure and a search."""
    (folder / "tacl.toml").write_text(CONFIG)
    (folder / "train.py").write_text(TRAINER)
    (folder / "data").mkdir()
    (folder / "hold").touch()
    with closing(Project(folder)) as project:
        up, store = project.up(), project.model("m")

        def add(name):
            fired = len(project.said("trigger fired"))
            (folder / "data" / f"{name}.csv").write_text(learning.table(name))
            eventually(lambda: len(project.said("trigger fired")) > fired)

        add("a")
        eventually((folder / "held").exists)
        add("b")
        add("c")
        with closing(Bus.of(load(folder / "tacl.toml"))) as bus:
            save_from_redis(bus, "offer", lambda redis, key: redis.hvals(key("offers", "m"))[0])
            save_from_redis(bus, "heartbeat", lambda redis, key: redis.hvals(key("heartbeats"))[0])
        next(child for child in up.children() if "worker" in child.cmdline()).kill()
        (folder / "fail").touch()
        eventually(lambda: not (folder / "fail").exists())
        (folder / "hold").unlink()
        eventually(
            lambda: sum(r.change.data.amount.rows for r in store.records() if isinstance(r.change, Version)) == 3
        )
        succeed(project, "tune", "m", "--trials", "2")
        with closing(Bus.of(load(folder / "tacl.toml"))) as bus:
            bus.append(messages.message(Paused("m")))
        add("d")
        stop(up)

        up = project.up()
        with Client(folder / "tacl.toml") as client, closing(Bus.of(load(folder / "tacl.toml"))) as bus:
            save_from_redis(bus, "snapshot", lambda redis, key: redis.hget(key("marks"), "snapshot"))
            [request] = bus.offers("m", Offer).keys() - bus.outcomes(list(bus.offers("m", Offer))).keys()
            bus.append(messages.message(Paused("m", paused=False)))
            client.wait(request, 90)
            client.report("m", {"score": 0.5})
            save_from_redis(bus, "outcome", lambda redis, key: redis.get(key("outcome", request)))
            save_from_redis(bus, "entry", lambda redis, key: redis.xrevrange(key("log"), count=1)[0][1][b"m"])
            save_from_redis(bus, "decisions", lambda redis, key: redis.xrevrange(key("decisions"), count=1)[0][1][b"d"])
            save_from_redis(bus, "quality", lambda redis, key: redis.xrange(key("quality", "m"))[0][1][b"m"])
        stop(up)
        succeed(project, "replay", "--save", str(SAMPLES / "recording"))
    keep(folder, "models/_tacl", "store/_tacl")
    keep(folder, "models/m/search.json", "search.json")


def succeed(project, *words):
    result = project.tacl(*words)
    assert result.returncode == 0, result.stdout + result.stderr


def stop(up):
    up.send_signal(signal.SIGTERM)
    psutil.wait_procs([up], 100)


def save_from_redis(bus, name, read):
    with bus.connection.talking() as redis:
        (SAMPLES / "redis" / name).write_bytes(read(redis, bus.connection.key))


def fill_a_store(folder):
    """The real watcher and releases, through every kind of record, up to an update that is still open."""
    gate = 'keep = 2\ngate = { metric = "score", at_least = 0.5 }\n'
    good = {"metrics": {"score": 0.9}}
    with fake_redis.serving() as url, closing(learning.Project(folder, url, gate)) as own:
        for name in "abcd":
            own.write(f"{name}.csv", learning.table(name))
            own.learn(**good)
        own.store.roll_back()
        own.ledger().decide("drop", None)
        os.rename(own.data / "a.csv", own.data / "z.csv")
        own.look()
        own.write("b.csv", learning.table("b").replace(",1", ",2"))
        shutil.copy(own.data / "z.csv", own.data / "copy.csv")
        own.look()
        own.ledger().commit(Shrunk(source="data", lost=Amount(1, 9), left=Extent(1, 1, 1), detail="it has 1 row"))
        own.ledger().commit(Shrunk(source="data"))
        own.configure(gate + 'rewritten = "ignore"')
        own.write("c.csv", learning.table("c").replace(",1", ",2"))
        own.write("e.csv", learning.table("e"))
        own.learn(metrics={"score": 0.1})
        own.write("f.csv", learning.table("f"))
        requests = own.look()
        own.train(own.pin(*requests, update="given-up").update)
        own.releases.discard(Discard("given-up", "m"))
        own.train(own.pin(*requests, update="open").update)
        own.releases.maintain("m", {"open"})
    keep(folder, "models/m", "store/m")


def fill_a_store_with_candidates(folder):
    """A second model, "c". Version 1 is live, 3 is the canary, 4 was rejected, and an update has failed the gate."""
    gate = 'gate = { metric = "score", at_least = 0.5, canary = { metric = "right", at_least = 0.5 } }\n'
    with fake_redis.serving() as url, closing(learning.Project(folder, url, gate)) as own:

        def learn(name, score=0.9):
            own.write(f"{name}.csv", learning.table(name))
            own.learn(metrics={"score": score})

        exclusion = own.ledger().commit(Excluded(paths=("bad.csv",), versions=(), by="admin", reason="a test run"))
        own.ledger().commit(Readmitted(exclusion=exclusion.number, versions=(), by="admin"))
        learn("a")
        candidates.promote(own.config, "m", 1, by="admin", bus=own.bus)
        learn("b")
        candidates.reject(own.config, "m", 2, by="admin", reason="too slow", bus=own.bus)
        learn("c")
        learn("d")
        candidates.reject(own.config, "m", 4, by="admin", bus=own.bus)
        learn("e", 0.1)
        own.look()
        own.releases.maintain("m", set())
    keep(folder, "models/m", "store/c")


def keep(folder, source, target):
    """Copy it to the samples, as if the project had been in /project."""
    source, target = folder / source, SAMPLES / target
    shutil.copytree(source, target, symlinks=True) if source.is_dir() else shutil.copy(source, target)
    for file in target.rglob("*.json") if target.is_dir() else [target]:
        file.write_text(file.read_text().replace(str(folder), "/project"))


def main():
    shutil.rmtree(SAMPLES, ignore_errors=True)
    (SAMPLES / "redis").mkdir(parents=True)
    for write in (fill_a_store, fill_a_store_with_candidates, run_a_pool):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder).resolve())
    randomness.save(randomness.capture(), SAMPLES)
    print(f"Wrote {SAMPLES}")


if __name__ == "__main__":
    main()
