"""The gaps in which a guaranteed leg leaves its worker idle, and the windows in them for opportunistic legs.

Whoever sees a gap begin announces a window in a few bytes of shared memory. Times are on the monotonic clock.
"""

from __future__ import annotations

import mmap
import struct
from collections import deque
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

# The file lies beside the folders of a worker's legs.
FILE = "gaps"
# A cycle runs from the start of one gap to the start of the next. The usual gap is learnt from this many.
FEWEST_CYCLES, MOST_CYCLES = 4, 16
SHORTEST_GAP_S = 0.003
# The share of a gap that is used. The rest is a margin for an opportunistic leg that stops late.
USABLE = 0.9

_WORDS = struct.Struct("4d")
BYTES = _WORDS.size


class Window(NamedTuple):
    """Opportunistic legs may compute from `opened_s` to `closes_s`. It may close before its announced `length_s`."""

    opened_s: float = 0.0
    closes_s: float = 0.0
    length_s: float = 0.0
    # The share of the time that lies in usable gaps; 0 if no gaps are known.
    gap_share: float = 0.0


class GapFile:
    """The current window, in a memory-mapped file. If that cannot be opened, no other process shares the window."""

    def __init__(self, file: Path) -> None:
        try:
            with file.open("r+b") as opened:
                self._memory = mmap.mmap(opened.fileno(), BYTES)
        except (OSError, ValueError):
            self._memory = mmap.mmap(-1, BYTES)

    def read(self) -> Window:
        return Window(*_WORDS.unpack_from(self._memory))

    def write(self, window: Window) -> None:
        self._memory[:] = _WORDS.pack(*window)


class GapTimer:
    """Learns how long the gaps are, and announces a window at the start of each.

    The windows add up to the opportunistic legs' `share` of the time, so with a large share they outlast the gaps.
    """

    def __init__(self, file: GapFile) -> None:
        self._file, self._window = file, Window()
        self._cycles: deque[tuple[float, float]] = deque(maxlen=MOST_CYCLES)
        self._gap_s = self._beyond_s = 0.0
        file.write(self._window)

    def begin_gap(self, now_s: float, share: float) -> None:
        if self._window.opened_s:
            self._cycles.append((self._gap_s, now_s - self._window.opened_s))
        usable_s, gap_share, cycle_s = self._estimate()
        self._gap_s, self._beyond_s = 0.0, max(0.0, share - gap_share) * cycle_s
        length_s = self._beyond_s + (usable_s * min(1.0, share / gap_share) if gap_share else 0.0)
        self._announce(Window(now_s, now_s + length_s, length_s, gap_share))

    def end_gap(self, now_s: float) -> None:
        """If this is never called, the gaps' lengths stay unknown, and windows are sized by the share alone."""
        self._gap_s = now_s - self._window.opened_s
        self._announce(self._window._replace(closes_s=min(self._window.closes_s, now_s + self._beyond_s)))

    def _announce(self, window: Window) -> None:
        self._window = window
        self._file.write(window)

    def _estimate(self) -> tuple[float, float, float]:
        """The usable seconds of the usual gap, the share of the time in such gaps, and the mean cycle's seconds."""
        if len(self._cycles) < FEWEST_CYCLES:
            return 0.0, 0.0, 0.0
        # The longest gaps are left out: they come from the end of an epoch, and say nothing of the next batch.
        cycles = sorted(self._cycles)[: -max(1, len(self._cycles) // 8)]
        gaps_s, total_s = [gap_s for gap_s, _ in cycles], sum(cycle_s for _, cycle_s in cycles)
        # Half of the idle time lies in gaps that are at least this long.
        half_s = sum(gaps_s) / 2
        usual_s = gaps_s[sum(running_s < half_s for running_s in accumulate(gaps_s))]
        if usual_s < SHORTEST_GAP_S:
            return 0.0, 0.0, total_s / len(cycles)
        idle_s = sum(min(gap_s, usual_s) for gap_s in gaps_s)
        return USABLE * usual_s, USABLE * idle_s / total_s, total_s / len(cycles)
