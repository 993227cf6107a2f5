"""A redis-server on loopback, and the processes under test."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import redis

from tacl.bus import Bus
from tacl.bus.messages import Heartbeat, decode
from tacl.views.scheduler import SchedulerView

CONFIG = """
redis = "{url}"
scheduler.listen = ""
models.noop = {{ within = "1h" }}
models.short = {{ within = "1h", epochs = 20 }}
models.long = {{ epochs = 100_000, within = "100000d" }}
"""


class Rig:
    def __init__(self, fsync: str, minutes: float, slots: int) -> None:
        self.minutes, self.slots = minutes, slots
        self._scratch = tempfile.TemporaryDirectory()
        self.folder, self._running = Path(self._scratch.name), list[psutil.Popen]()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"redis://127.0.0.1:{port}"
        options = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync {fsync}".split()
        self._server = subprocess.Popen(["redis-server", *options], cwd=self.folder, stdout=subprocess.DEVNULL)
        (self.folder / "tacl.toml").write_text(CONFIG.format(url=self.url))
        self.redis, self.bus = redis.from_url(self.url, socket_timeout=120), Bus(self.url)
        self.until(self.redis.ping)

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure and (log := self.folder / "log").exists():
            print(log.read_text()[-3000:])
        self.clear()
        self._server.kill()
        self._server.wait()
        self._scratch.cleanup()

    def start(self, *words: object) -> psutil.Popen:
        with (self.folder / "log").open("a") as log:
            command = [sys.executable, Path(__file__).absolute().with_name("roles.py"), *map(str, words)]
            self._running.append(psutil.Popen(command, cwd=self.folder, stdout=log, stderr=log))
        return self._running[-1]

    def start_tacl(self, workers: int, *, epoch_s: float, note_starts: bool = True) -> psutil.Popen:
        scheduler = self.start("scheduler")
        self.start("workers", workers, epoch_s, int(note_starts))
        self.until(lambda: (view := self.view()) and sum(each.workers for each in view.classes) == workers)
        return scheduler

    def view(self) -> SchedulerView | None:
        return self.bus.views(["scheduler"], SchedulerView).get("scheduler")

    def attempts(self) -> list[str]:
        heartbeats = (decode(data, Heartbeat) for data in self.redis.hvals("{tacl}:heartbeats"))
        return [attempt for heartbeat in heartbeats for beat in heartbeat.workers for attempt in beat.attempts]

    def until(self, probe, timeout_s: float = 300):
        give_up_s = time.monotonic() + timeout_s
        while time.monotonic() < give_up_s:
            with suppress(redis.ConnectionError):
                if answer := probe():
                    return answer
            time.sleep(0.02)
        raise TimeoutError("the benchmark is stuck")

    def clear(self) -> None:
        for process in self._running:
            with suppress(psutil.Error):
                for each in [process, *process.children(recursive=True)]:
                    each.kill()
                process.wait()
        self._running = []
        self.redis.flushall()
