"""Runs a command under `guard.py`, and tells what it uses while it runs and how it ended."""

import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from tacl.system.shell import argv_of
from tacl_workers.devices.priority import Priority
from tacl_workers.leg import process_tree

GUARD = str(Path(__file__).with_name("guard.py"))
# These programs pass the work to a service or another machine, so their own CPU time and memory say nothing of it.
REMOTE_RUNNERS = frozenset({"docker", "docker-compose", "kubectl", "nerdctl", "srun", "ssh"})


class GuardSettings(NamedTuple):
    """The `cores` to run on (none: any), the locks that the guard keeps `held`, and its `rescue` command.

    The guard runs `rescue` if the agent dies, to restore the GPU's power limit.
    """

    cores: tuple[int, ...] = ()
    held: tuple[int, ...] = ()
    rescue: tuple[str, ...] = ()


class ExitStatus(NamedTuple):
    """`status` is negative for a signal. `signalled`: somebody outside tacl asked the guard to stop."""

    status: int
    signalled: bool = False


class GuardedProcess:
    def __init__(
        self,
        command: str | Sequence[str],
        *,
        workdir: str,
        env: Mapping[str, str],
        guard_settings: GuardSettings,
        stdout: IO[bytes],
        stderr: IO[bytes],
    ) -> None:
        argv = argv_of(command)
        self.cpu_s, self.resident_bytes, self.peak_bytes = 0.0, 0, 0
        # Its seconds from start to end, once it has ended; and whether one of REMOTE_RUNNERS was seen in it.
        self.wall_s, self.runs_elsewhere = 0.0, False
        self._low_priority, self._priority = False, Priority()
        # The last line sent to the guard, the process groups to throttle, and whether `set_window` times them.
        self._last_throttle, self._groups, self._in_gaps, self._socket_lock = (
            b"1\n",
            list[int](),
            False,
            threading.Lock(),
        )
        self._tree: list[psutil.Process] = []
        self._tree_period: int | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", GUARD],
                stdin=theirs.fileno(),
                stdout=stdout,
                stderr=stderr,
                pass_fds=guard_settings.held,
                start_new_session=True,
            )
        self._socket.sendall(
            marshal.dumps({"argv": argv, "env": dict(env), "workdir": workdir, **guard_settings._asdict()})
        )
        self._received, self._began_s = b"", time.monotonic()
        self.exit_status: ExitStatus | None = None

    def fileno(self) -> int:
        """When this is readable, call `listen`."""
        return self._socket.fileno()

    def listen(self) -> None:
        """Read from the guard, which may block. `exit_status` is set once no process of the command is left."""
        more = b""
        with suppress(ConnectionError):
            more = self._socket.recv(4096)
        if not self._received and more.count(b"\n") == 1:
            self._began_s = time.monotonic()  # The guard has started up, and the command begins.
        self._received += more
        if more and self._received.count(b"\n") < 2:
            return
        self.wall_s = time.monotonic() - self._began_s
        with self._socket_lock:
            self._socket.close()
        match self._received.split():
            case [_, status, cpu_s, peak_bytes, signalled]:
                self.cpu_s, self.peak_bytes = float(cpu_s), max(self.peak_bytes, int(peak_bytes))
                self.exit_status = ExitStatus(int(status), signalled == b"1")
            case fields:  # The guard itself was killed.
                for process in self._tree:
                    with suppress(psutil.Error):
                        process.kill()
                with suppress(OSError, IndexError):
                    os.killpg(int(fields[0]), signal.SIGKILL)
                self.exit_status = ExitStatus(-signal.SIGKILL)
        self._guard.wait()

    def kill(self) -> None:
        with suppress(OSError):
            self._socket.send(b"kill\n", socket.MSG_DONTWAIT)

    @property
    def pids(self) -> set[int]:
        return {process.pid for process in self._tree}

    def throttle(self, share: float, *, in_gaps: bool, low_priority: bool) -> None:
        """Let the command compute for this share of the time; with `in_gaps`, in the windows of `set_window`.

        Call it often, since the command may start new process groups.
        """
        if low_priority != self._low_priority:
            self._low_priority = low_priority
            self._refresh_tree(fresh=True)
        groups = set()
        for process in self._tree[1:] if share < 1 else ():
            with suppress(OSError):
                groups.add(os.getpgid(process.pid) if process.is_running() else self._guard.pid)
        with self._socket_lock:
            # For a moment the command is still in its guard's group.
            self._groups, self._in_gaps = sorted(groups - {self._guard.pid}), in_gaps and 0 < share < 1
            if not self._in_gaps:
                self._tell_guard(share)
        self._priority.set(self._tree, low=low_priority)

    def set_window(self, *, is_open: bool) -> None:
        with self._socket_lock:
            if self._in_gaps:
                self._tell_guard(float(is_open))

    def _tell_guard(self, share: float) -> None:
        line = " ".join([f"{share:g}", *map(str, self._groups)]).encode() + b"\n"
        if line != self._last_throttle:
            with suppress(OSError):
                self._socket.send(line, socket.MSG_DONTWAIT)
                self._last_throttle = line

    def sample(self) -> None:
        """Bring `cpu_s`, `resident_bytes` and `peak_bytes` up to date. The guard's exact figures come at the end."""
        if self.exit_status:
            return
        if self._tree_period != process_tree.period():
            self._refresh_tree(fresh=False)
        cpu_s, own_bytes, shared_bytes = 0.0, 0, 0
        for process in self._tree:  # Parents come first, so a child that is reaped meanwhile never counts twice.
            with suppress(psutil.Error), process.oneshot():
                times, memory = process.cpu_times(), process.memory_info()
                cpu_s += times.children_user + times.children_system
                if process.pid != self._guard.pid:
                    shared = getattr(memory, "shared", 0)
                    cpu_s += times.user + times.system
                    self.runs_elsewhere |= process.name() in REMOTE_RUNNERS
                    own_bytes, shared_bytes = own_bytes + memory.rss - shared, max(shared_bytes, shared)
        if not self.exit_status:
            self.cpu_s, self.resident_bytes = max(self.cpu_s, cpu_s), own_bytes + shared_bytes
            self.peak_bytes = max(self.peak_bytes, self.resident_bytes)

    def _refresh_tree(self, *, fresh: bool) -> None:
        with suppress(psutil.Error):
            # The shared reading of /proc may predate the command, but the guard has sent the command's process id.
            first = self._received.split()[:1]
            found = process_tree.descendants(self._guard.pid, fresh=fresh) or [
                psutil.Process(int(pid)) for pid in first
            ]
            self._tree = [psutil.Process(self._guard.pid), *found]
            self._tree_period = process_tree.period() if found else None
