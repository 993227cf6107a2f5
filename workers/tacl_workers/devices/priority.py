"""Makes processes yield the processor to all others, in a way that can be undone. It is for Linux."""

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
# Without privileges, the kernel takes a session's niceness ten times a second on the whole machine.
RETRY_S = 0.11


@cache
def method() -> Literal["session", "idle"] | None:
    """Where the kernel shares out time by session first, nothing within a leg's own session makes a difference."""
    if sys.platform != "linux":
        return None
    with suppress(OSError):
        if Path("/proc/sys/kernel/sched_autogroup_enabled").read_text().strip() == "1" and not cgroup.is_grouped():
            return "session"
    # Anyone may take SCHED_IDLE, but an upgraded leg must leave it again.
    limit = resource.getrlimit(resource.RLIMIT_NICE)[0]
    return "idle" if limit == resource.RLIM_INFINITY or limit >= 20 - os.nice(0) or _is_privileged() else None


def _is_privileged() -> bool:
    """The root of a user namespace has the capability, and is refused all the same."""
    powers = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    return bool(int(powers, 16) >> CAP_SYS_NICE & 1) and "4294967295" in Path("/proc/self/uid_map").read_text()


class Priority:
    """Of one command's processes. What the kernel refuses is tried again at the next call."""

    def __init__(self) -> None:
        self._lowered: set[int] = set()
        self._retry_s = 0.0

    def set(self, family: Iterable[psutil.Process], *, low: bool) -> None:
        if not (low or self._lowered) or time.monotonic() < self._retry_s:
            return
        try:
            for process in family:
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
