"""Ends a command before its container runs out of memory, where the kernel would kill the worker along with it."""

from weakref import WeakSet

from tacl_workers.devices import cgroup
from tacl_workers.leg.process import GuardedProcess

POLL_S = 0.02
# The command is ended once this share of the container's limit is taken by memory that cannot be freed.
FULL = 0.95

_running: WeakSet[GuardedProcess] = WeakSet()


class MemoryWatch:
    """Watches the container's memory while one command runs.

    `poll_s` is None where the kernel kills single processes and not the whole container, so nothing needs watching.
    """

    def __init__(self, process: GuardedProcess) -> None:
        self._process, self._group = process, cgroup.group_killed_together()
        self.poll_s = POLL_S if self._group else None
        self.ran_out = False
        _running.add(process)

    def check(self) -> None:
        """Kill the command if the container is full, and no other command of this worker takes more."""
        if self._group is None or self.ran_out or cgroup.memory_taken(self._group) < FULL:
            return
        running = [process for process in list(_running) if not process.exit_status]
        for process in running:
            process.sample()
        if self._process is max(running, key=lambda process: process.resident_bytes, default=None):
            self.ran_out = True
            self._process.kill()
