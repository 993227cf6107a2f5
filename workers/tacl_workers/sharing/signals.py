"""Keeps opportunistic legs to a guaranteed leg's gaps, by stopping and continuing their processes."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from tacl.hook import gaps
from tacl_workers.devices.threads import BusyThreads
from tacl_workers.leg.run import LegRun

POLL_S, LONGEST_POLL_S = 0.001, 0.05
# The gaps are forgotten once the guaranteed leg has computed, or has been idle, for this long without a change.
FORGET_S = 10.0


class _Assignment(NamedTuple):
    guaranteed: LegRun
    opportunistic: Sequence[LegRun]
    share: float
    watch: bool


class GapWatcher:
    """Finds the gaps of a leg on a CPU: the leg is in a gap while none of its threads is runnable."""

    def __init__(self, file: gaps.GapFile, now_s: float) -> None:
        self._file, self._timer = file, gaps.GapTimer(file)
        self._busy, self._since_s = True, now_s
        self._busy_s = deque[float](maxlen=8)

    def note(self, now_s: float, share: float, *, busy: bool) -> float:
        """Record whether the leg is busy. Return the seconds until the next check, since each check costs CPU time."""
        if busy and not self._busy:
            self._timer.end_gap(now_s)
        elif self._busy and not busy:
            self._timer.begin_gap(now_s, share)
            self._busy_s.append(now_s - self._since_s)
        elif now_s - self._since_s > FORGET_S:
            self._timer, self._busy = gaps.GapTimer(self._file), True
            return LONGEST_POLL_S
        self._busy, self._since_s = busy, now_s if busy != self._busy else self._since_s
        lasted_s = now_s - self._since_s
        surely_busy_s = 0.85 * min(self._busy_s, default=0.0) - lasted_s if busy else 0.0
        return min(LONGEST_POLL_S, max(POLL_S, surely_busy_s, lasted_s / 25))


class GapSignals:
    """Opens and closes the opportunistic legs' windows, from a thread that runs only while there are such legs."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / gaps.FILE
        self._file: gaps.GapFile | None = None
        self._assignment: _Assignment | None = None
        self._thread: threading.Thread | None = None

    @property
    def gap_share(self) -> float:
        return self._file.read().gap_share if self._file else 0.0

    def follow(self, guaranteed: LegRun, opportunistic: Sequence[LegRun], share: float, *, watch: bool) -> None:
        """Set the legs and the share. With `watch` gaps are found here; else the guaranteed leg's hook tells them."""
        if self._file is None or (self._assignment and self._assignment.guaranteed is not guaranteed):
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab") as file:  # Hooks may have it mapped from before, so it is never replaced.
                    file.truncate(gaps.BYTES)
            self._file = gaps.GapFile(self._path)
            self._file.write(gaps.Window())
        self._assignment = assignment = _Assignment(guaranteed, opportunistic, share, watch)
        if self._has_work(assignment) and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._work, args=(self._file, guaranteed), daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._assignment = self._file = None

    @staticmethod
    def _has_work(assignment: _Assignment) -> bool:
        return bool(assignment.guaranteed.pids) and (
            assignment.watch or (0 < assignment.share < 1 and bool(assignment.opportunistic))
        )

    def _work(self, file: gaps.GapFile, guaranteed: LegRun) -> None:
        watcher = None
        with closing(BusyThreads(lambda: guaranteed.pids)) as threads:
            while (
                (assignment := self._assignment) and assignment.guaranteed is guaranteed and self._has_work(assignment)
            ):
                now_s, pause_s = time.monotonic(), POLL_S
                if assignment.watch:
                    watcher = watcher or GapWatcher(file, now_s)
                    pause_s = watcher.note(now_s, assignment.share, busy=threads.any_can_run())
                left_s = file.read().closes_s - now_s
                for run in assignment.opportunistic:
                    run.set_window(is_open=left_s > 0)
                time.sleep(min(pause_s, left_s) if left_s > 0 else pause_s)
