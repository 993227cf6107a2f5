"""A command under its guard: what it uses while it runs, and how it ended."""

import marshal
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from tacl.system.shell import argv_of
from tacl_workers.devices.priority import Priority

GUARD = str(Path(__file__).with_name("guard.py"))
# Finding a command's processes means reading all of /proc.
CENSUS_S = 1.0


class Seat(NamedTuple):
    """How a worker's commands are run. The guard keeps the `held` locks, and runs `rescue` if the agent dies."""

    cores: tuple[int, ...] = ()
    held: tuple[int, ...] = ()
    rescue: tuple[str, ...] = ()


class Ending(NamedTuple):
    """`status` is negative for a signal. `signalled`: somebody outside tacl asked the guard to stop."""

    status: int
    signalled: bool = False


class Process:
    def __init__(
        self,
        command: str | Sequence[str],
        *,
        workdir: str,
        env: Mapping[str, str],
        seat: Seat,
        stdout: IO[bytes],
        stderr: IO[bytes],
    ) -> None:
        argv = argv_of(command)
        self.cpu_s, self.resident_bytes, self.peak_bytes = 0.0, 0, 0
        self._held, self._yielding, self._priority = b"1\n", False, Priority()
        self._family: list[psutil.Process] = []
        self._census_s = time.monotonic() - CENSUS_S
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", GUARD],
                stdin=theirs.fileno(),
                stdout=stdout,
                stderr=stderr,
                pass_fds=seat.held,
                start_new_session=True,
            )
        self._socket.sendall(marshal.dumps({"argv": argv, "env": dict(env), "workdir": workdir, **seat._asdict()}))
        self._heard = b""
        self.ending: Ending | None = None

    def fileno(self) -> int:
        """When this is readable, call `listen`."""
        return self._socket.fileno()

    def listen(self) -> None:
        """Take the guard's next words. `ending` is set once no process of the command is left."""
        more = b""
        with suppress(ConnectionError):
            more = self._socket.recv(4096)
        self._heard += more
        if more and self._heard.count(b"\n") < 2:
            return
        self._socket.close()
        match self._heard.split():
            case [_, status, cpu_s, peak_bytes, signalled]:
                self.cpu_s, self.peak_bytes = float(cpu_s), max(self.peak_bytes, int(peak_bytes))
                self.ending = Ending(int(status), signalled == b"1")
            case words:  # The guard itself was killed.
                for process in self._family:
                    with suppress(psutil.Error):
                        process.kill()
                with suppress(OSError, IndexError):
                    os.killpg(int(words[0]), signal.SIGKILL)
                self.ending = Ending(-signal.SIGKILL)
        self._guard.wait()

    def kill(self) -> None:
        with suppress(OSError):
            self._socket.send(b"kill\n", socket.MSG_DONTWAIT)

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self._family}

    def hold(self, share: float, *, yielding: bool) -> None:
        """Let it compute for this share of the time, and at the lowest priority if `yielding`. Call it often."""
        if yielding != self._yielding:
            self._yielding = yielding
            self._take_census()
        groups = set()
        for process in self._family[1:] if share < 1 else ():
            with suppress(OSError):
                groups.add(os.getpgid(process.pid) if process.is_running() else self._guard.pid)
        # For a moment the command is still in its guard's group.
        line = " ".join([f"{share:g}", *map(str, sorted(groups - {self._guard.pid}))]).encode() + b"\n"
        if line != self._held:
            with suppress(OSError):
                self._socket.send(line, socket.MSG_DONTWAIT)
                self._held = line
        self._priority.set(self._family, low=yielding)

    def sample(self) -> None:
        """Bring `cpu_s`, `resident_bytes` and `peak_bytes` up to date. The guard's exact figures come at the end."""
        if self.ending:
            return
        if time.monotonic() - self._census_s >= CENSUS_S:
            self._take_census()
        cpu_s, own_bytes, shared_bytes = 0.0, 0, 0
        for process in self._family:  # Parents come first, so a child that is reaped meanwhile never counts twice.
            with suppress(psutil.Error), process.oneshot():
                times, memory = process.cpu_times(), process.memory_info()
                cpu_s += times.children_user + times.children_system
                if process.pid != self._guard.pid:
                    shared = getattr(memory, "shared", 0)
                    cpu_s += times.user + times.system
                    own_bytes, shared_bytes = own_bytes + memory.rss - shared, max(shared_bytes, shared)
        if not self.ending:
            self.cpu_s, self.resident_bytes = max(self.cpu_s, cpu_s), own_bytes + shared_bytes
            self.peak_bytes = max(self.peak_bytes, self.resident_bytes)

    def _take_census(self) -> None:
        with suppress(psutil.Error):
            guard = psutil.Process(self._guard.pid)
            self._family, self._census_s = [guard, *guard.children(recursive=True)], time.monotonic()
