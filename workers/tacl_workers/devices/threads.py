"""Whether any thread of a command is runnable at this instant. Outside Linux the answer is always yes."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

# How often all threads are listed. In between, only the few that computed most are checked.
RESCAN_S, MOST_THREADS = 1.0, 8


class BusyThreads:
    def __init__(self, pids: Callable[[], Iterable[int]]) -> None:
        self._pids, self._scanned_s = pids, -RESCAN_S
        self._ticks: dict[Path, int] = {}
        self._descriptors: list[int] = []

    def any_can_run(self) -> bool:
        if time.monotonic() - self._scanned_s >= RESCAN_S:
            self._scan()
        for descriptor in self._descriptors:
            with suppress(OSError):
                if os.pread(descriptor, 128, 0).rpartition(b") ")[2].startswith(b"R"):
                    return True
        return not self._ticks

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _scan(self) -> None:
        self.close()
        before, self._ticks, self._scanned_s = self._ticks, {}, time.monotonic()
        for pid in self._pids():
            with suppress(OSError, IndexError):
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    fields = (thread / "stat").read_bytes().rpartition(b") ")[2].split()
                    self._ticks[thread] = int(fields[11]) + int(fields[12])
        lately = {thread: ticks - before.get(thread, 0) for thread, ticks in self._ticks.items()}
        for thread in sorted(lately, key=lambda thread: -lately[thread])[:MOST_THREADS]:
            with suppress(OSError):
                if lately[thread]:
                    self._descriptors.append(os.open(thread / "stat", os.O_RDONLY))
