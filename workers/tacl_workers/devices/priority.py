"""Gives a leg's processes the lowest CPU priority, in a way that can be undone. Linux only."""

import os
import resource
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

import psutil

from tacl_workers.devices import cgroup

CAP_SYS_NICE, NICEST = 23, 19
# Without privileges, the kernel accepts only ten changes of a session's niceness a second on the whole machine.
RETRY_S = 0.11


@cache
def method() -> Literal["session", "idle"] | None:
    """How to lower a priority here: by the session's niceness, with SCHED_IDLE, or not at all.

    With autogroups the kernel divides time among sessions first, so only the session's niceness has an effect.
    """
    if sys.platform != "linux":
        return None
    with suppress(OSError):
        if Path("/proc/sys/kernel/sched_autogroup_enabled").read_text().strip() == "1" and not cgroup.is_grouped():
            return "session"
    # Anyone may enter SCHED_IDLE, but a leg that becomes guaranteed must be allowed to leave it again.
    limit = resource.getrlimit(resource.RLIMIT_NICE)[0]
    return "idle" if limit == resource.RLIM_INFINITY or limit >= 20 - os.nice(0) or _is_privileged() else None


def _is_privileged() -> bool:
    """Whether this process has CAP_SYS_NICE for real. In a user namespace the capability shows, but has no effect."""
    powers = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    return bool(int(powers, 16) >> CAP_SYS_NICE & 1) and "4294967295" in Path("/proc/self/uid_map").read_text()


class Priority:
    """The priority of one command's processes. A change that the kernel refuses is tried again at the next call."""

    def __init__(self) -> None:
        self._lowered: set[int] = set()
        self._retry_s = 0.0

    def set(self, processes: Iterable[psutil.Process], *, low: bool) -> None:
        if not (low or self._lowered) or time.monotonic() < self._retry_s:
            return
        try:
            for process in processes:
                with suppress(psutil.Error, ProcessLookupError, FileNotFoundError, PermissionError):
                    self._set(process, low)
        except BlockingIOError:
            self._retry_s = time.monotonic() + RETRY_S
        else:
            self._lowered = self._lowered if low else set()

    def _set(self, process: psutil.Process, low: bool) -> None:
        if sys.platform != "linux":
            return
        if method() == "session":
            if ((session := os.getsid(process.pid)) in self._lowered) != low:
                Path(f"/proc/{process.pid}/autogroup").write_text(str(NICEST if low else 0))
                self._lowered ^= {session}
        elif not low or process.pid not in self._lowered:  # New threads and children take after their parents.
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setscheduler(thread.id, os.SCHED_IDLE if low else os.SCHED_OTHER, os.sched_param(0))
            self._lowered.add(process.pid)
