"""What the benchmarks of real workers share: a whole `tacl up`, and one worker that takes hand-made orders."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tacl import config
from tacl.bus import Bus
from tacl.bus.messages import Heartbeat, decode, encode
from tacl.client import Client
from tacl.core.domain import Leg
from tacl.errors import TaclError
from tacl.store import Store
from tacl.store.records import Pinning
from tacl_workers import agent


def wait_for(probe: Callable[[], Any]) -> Any:
    give_up_s = time.monotonic() + 600
    while not (answer := probe()):
        if time.monotonic() > give_up_s:
            raise TaclError("a trainer or a daemon never answered")
        time.sleep(0.05)
    return answer


@contextmanager
def tacl_up(folder: Path) -> Iterator[Client]:
    """Its output goes to the file "log" in the folder."""
    command, log = [sys.executable, "-m", "tacl_ops", "up"], folder / "log"
    with log.open("w") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as up:
        try:
            wait_for(lambda: "tacl is up" in log.read_text() or up.poll() is not None)
            if up.poll() is not None:
                raise TaclError(f"tacl up did not start:\n{log.read_text()}")
            with Client(folder / "tacl.toml") as client:
                yield client
        finally:
            up.terminate()


def update_all(client: Client, models: Sequence[str]) -> None:
    for request in [client.submit(model) for model in models]:
        if (outcome := client.wait(request, 3600)).status != "published":
            raise TaclError(f"{outcome.model} was not published: {outcome.reason}")


def start_all(folder: Path, commands: Sequence[Sequence[str]]) -> None:
    """As a shell does with `&` and `wait`. Each has its own session, as under tacl: Linux shares cores by those."""
    processes = [subprocess.Popen(command, cwd=folder, start_new_session=True) for command in commands]
    if {process.wait() for process in processes} != {0}:
        raise TaclError("a trainer failed")


class OrderedWorker:
    """One real worker with room for a neighbour, and no scheduler. Its one model runs the folder's train.py."""

    def __init__(self, folder: Path, settings: str, stack: ExitStack) -> None:
        socket = folder / "redis.sock"
        server = ["redis-server", "--port", "0", "--unixsocket", str(socket), "--appendonly", "yes"]
        redis = stack.enter_context(subprocess.Popen(server, cwd=folder, stdout=subprocess.DEVNULL))
        stack.callback(redis.terminate)
        wait_for(socket.exists)
        (folder / "tacl.toml").write_text(f"""
            redis = "unix://{socket}"
            worker = {{ name = "bench", neighbours = 1, {settings} }}
            models.m = {{ command = {json.dumps([sys.executable, "train.py"])} }}
        """)
        loaded, stop = config.load(folder / "tacl.toml"), threading.Event()
        self._bus, self._store = Bus.of(loaded), Store(loaded.store).model("m")
        (thread := threading.Thread(target=agent.run, args=(loaded, stop))).start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        with self._bus.connection.talking() as talk:
            beats = wait_for(lambda: talk.hvals(self._bus.connection.key("heartbeats")) or not thread.is_alive())
        self._worker = decode(beats[0], Heartbeat).workers[0].info

    def send(self, params: dict[str, Any], *, guaranteed: bool, memory_gb: float) -> None:
        name, worker = params["name"], self._worker
        self._store.pin(Pinning(name, 0, None))
        leg = Leg(name, name, "m", (worker.id,), None, 1, 1.0, "m", None, None, guaranteed, params, memory_gb=memory_gb)
        with self._bus.connection.talking() as talk:
            talk.rpush(self._bus.connection.key("queue", worker.id, worker.session), encode(leg))
