"""Real workers, with the test in the scheduler's place: it sends the orders and reads the log."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil

from support import eventually
from tacl import config
from tacl.bus import Bus
from tacl.bus.log import BEGINNING, Log
from tacl.bus.messages import Heartbeat, Message, decode, encode, new_id
from tacl.core.domain import Checkpoint, Leg
from tacl.core.events import LegEnded, WorkerJoined
from tacl.sources.protocol import Fetched
from tacl.store import ModelStore, Store
from tacl.store.records import Pinning
from tacl_workers import agent

# It counts its epochs in its checkpoint, and waits in epoch N while a file "hold-N" is there.
HOOKED = """
import os, time, pathlib, tacl
seen = []
def save(folder): (folder / "seen").write_text(" ".join(map(str, seen)))
def load(folder): seen.extend(map(int, (folder / "seen").read_text().split()))
for epoch in tacl.epochs(save=save, load=load):
    pathlib.Path(f"in-{epoch}").touch()
    while os.path.exists(f"hold-{epoch}"):
        time.sleep(0.01)
    seen.append(epoch)
pathlib.Path("after").touch()
save(pathlib.Path(os.environ["TACL_OUT"]))
"""


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def python(script):
    """A command whose Python has no packages at all."""
    return [sys.executable, "-S", "-c", script]


def is_dead(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


class Rig:
    def __init__(self, folder, url, monkeypatch):
        self.folder, self.url, self.bus, self._monkeypatch = folder, url, Bus(url), monkeypatch
        self.store = Store(str(folder / "models")).model("m")
        self.stop, self.drain = threading.Event(), threading.Event()
        self.thread, self.processes, self.workers = None, [], []
        self.messages, self._position = [], BEGINNING

    def configure(self, worker=None, more="", **model):
        worker = {"gpus": [], "name": "host"} | (worker or {})
        text = f"redis = {toml(self.url)}\nworker = {toml(worker)}\nmodels.m = {toml(model)}\n{more}"
        (self.folder / "tacl.toml").write_text(text)
        return config.load(self.folder / "tacl.toml")

    def start(self, *, worker=None, workers=1, **model):
        """Run the agent in a thread. `workers` is how many it will have."""
        arguments = (self.configure({"cpu_workers": workers} | (worker or {}), **model), self.stop)
        self.thread = threading.Thread(target=agent.run, args=arguments, kwargs={"drain": self.drain}, daemon=True)
        self._await_joining(self.thread.start, workers)

    def spawn(self, env=None):
        """Run `tacl worker` on the config as it is."""

        def start():
            command = [sys.executable, "-m", "tacl_ops", "worker"]
            self.processes.append(subprocess.Popen(command, cwd=self.folder, env=os.environ | (env or {})))

        self._await_joining(start, 1)
        return self.processes[-1]

    def _await_joining(self, start, workers):
        before = len(self.events(WorkerJoined))
        start()
        eventually(lambda: len(self.events(WorkerJoined)) >= before + workers)
        self.workers = [joined.worker for joined in self.events(WorkerJoined)[before:]]

    def give(self, data=(), base=None):
        """Stand in for pinned data, for an agent in a thread."""
        fetched = {"data": Fetched([str(file) for file in data])}
        self._monkeypatch.setattr("tacl_workers.leg.run.fetch_data", lambda *_, **__: fetched)
        self._monkeypatch.setattr(ModelStore, "fetch_base", lambda *_: base)

    def leg(self, epochs=None, until=None, *, on=0, update="u", **more):
        """Send a new attempt."""
        self.store.pin(Pinning(update, 0, None))
        leg = Leg(new_id(), update, "m", (self.workers[on].id,), epochs, until or epochs or 1, 1.0, "m", **more)
        self.send(leg, on)
        return leg

    def send(self, order, on=0):
        worker = self.workers[on]
        with self.bus.connection.talking() as redis:
            data = order if isinstance(order, bytes) else encode(order)
            redis.rpush(self.bus.connection.key("queue", worker.id, worker.session), data)

    def events(self, kind=object, leg=None):
        while lines := Log(self.bus.connection).read(self._position, 0):
            self.messages += [decode(line.message, Message) for line in lines]
            self._position = lines[-1].position
        found = (each.event for each in self.messages if isinstance(each.event, kind))
        return [event for event in found if leg is None or getattr(event, "attempt", None) == leg.attempt]

    def end(self, leg):
        return eventually(lambda: self.events(LegEnded, leg), 240)[0]

    def train(self, epochs=None, pauses=(), update="u", **more):
        """Run an update to its end, on the next worker after each pause. Return its last leg's end and its output."""
        resume = None
        for number, until in enumerate((*pauses, epochs)):
            leg = self.leg(epochs, until, on=number % len(self.workers), update=update, resume=resume, **more)
            ended = self.end(leg)
            if ended.result != "paused":
                break
            assert ended.epoch == until
            resume = Checkpoint(leg.attempt, ended.epoch)
        assert ended.result == "finished", ended.error
        return ended, self.output(leg)

    def output(self, leg):
        return self.folder / "models" / "m" / self.store.output_key(leg.update, leg.attempt)

    def heartbeat(self):
        with self.bus.connection.talking() as redis:
            found = redis.hget(self.bus.connection.key("heartbeats"), self.workers[0].session)
        return decode(found, Heartbeat) if found else None

    def hold(self, epoch):
        (self.folder / f"hold-{epoch}").touch()

    def release(self, epoch):
        (self.folder / f"hold-{epoch}").unlink()

    def written(self, name):
        """Wait for a trainer to make this file in its working folder."""
        return eventually(lambda: (self.folder / name).exists()) and (self.folder / name)

    def pids(self, count):
        """Wait for that many process ids in the file "pids"."""
        file = self.written("pids")
        eventually(lambda: file.read_text().count("\n") >= count)
        return [int(word) for word in file.read_text().split()]

    def close(self):
        for file in self.folder.glob("hold-*"):
            file.unlink()
        self.stop.set()
        for process in self.processes:
            process.kill()
            process.wait()
        if self.thread:
            self.thread.join(60)
            assert not self.thread.is_alive()


@contextmanager
def rigged(folder, url, monkeypatch):
    monkeypatch.setattr(agent, "TICK_S", 0.02)
    monkeypatch.setattr(agent, "RELOAD_S", 0.05)
    monkeypatch.setattr("tacl_workers.link.HEARTBEAT_S", 0.05)
    monkeypatch.setattr("tacl_workers.link.RETRY_S", 0.05)
    monkeypatch.setattr("tacl_workers.devices.locks.PATIENCE_S", 0.1)
    rig = Rig(folder, url, monkeypatch)
    try:
        yield rig
    finally:
        rig.close()
