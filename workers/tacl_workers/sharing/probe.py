"""How much of the time the neighbours may have, judged by the guaranteed leg's batch time."""

from collections import deque
from statistics import fmean, median

from tacl.core.domain import TOLERANCE

WINDOW_S, WINDOW_BATCHES = 1.0, 5
WARM_UP_BATCHES, BASELINE_WINDOWS = 3, 3
# The share's rise after a good window. Where the kernel runs the guaranteed leg first it is larger, until that fails.
STEP, YIELDING_STEP = 0.05, 0.25
HOLD_WINDOWS, DISTRUST_WINDOWS = 3, 3
# The share rises only while the mean over this many windows is within this much, since a rise may overshoot.
RECKONED_WINDOWS, RECKONED_TOLERANCE = 30, 0.8 * TOLERANCE
SILENCE_BATCHES, SHORTEST_SILENCE_S = 10, 5.0


class Windows:
    """Cuts a trainer's running totals into windows, after a warm-up."""

    def __init__(self) -> None:
        self._first: int | None = None
        self._mark: tuple[int, float] | None = None

    def close(self, batches: int, busy_s: float) -> float | None:
        """The mean batch time, if a window ends here."""
        if self._first is None or batches < self._first:
            self._first, self._mark = batches, None
        if self._mark is None:
            self._mark = (batches, busy_s) if batches >= self._first + WARM_UP_BATCHES else None
            return None
        more, took_s = batches - self._mark[0], busy_s - self._mark[1]
        if more < WINDOW_BATCHES or took_s < WINDOW_S:
            return None
        self._mark = batches, busy_s
        return took_s / more


class Probe:
    """The neighbours' share during one phase of a guaranteed leg.

    Beside `yielding` neighbours a slow window is mostly chance, so it is bad only once the mean has no room either.
    """

    def __init__(self, *, yielding: bool) -> None:
        self._yielding = yielding
        self._step = self._boldest_step = YIELDING_STEP if yielding else STEP
        # The latest windows' batch times. None is one without neighbours.
        self._recent_s = deque[float | None](maxlen=RECKONED_WINDOWS)
        self.distrust()

    def distrust(self) -> None:
        """Pause the neighbours, and take the baseline anew."""
        self.share = 0.0
        self.baseline_s: float | None = None
        self._windows, self._solo_s = Windows(), deque[float](maxlen=BASELINE_WINDOWS)
        self._bad = self._fast = self._hold = 0

    def back_off(self) -> None:
        """What the share was found for has changed."""
        self.share = min(self.share, self._step)

    @property
    def patience_s(self) -> float:
        """How long the leg may go without ending a batch."""
        return max(SHORTEST_SILENCE_S, SILENCE_BATCHES * (self.baseline_s or 0.0))

    def observe(self, batches: int, busy_s: float, *, alone: bool, lend: bool) -> None:
        """`alone`: no neighbour computes. `lend`: there is one, and the bound has room for it."""
        if not lend:
            self.share = 0.0
        if not alone and not self.share:
            self._windows = Windows()
            return
        if (batch_s := self._windows.close(batches, busy_s)) is None:
            return
        self._recent_s.append(batch_s if self.share else None)
        fast = self.share and (1 + 2 * TOLERANCE) * batch_s < (self.baseline_s or 0.0)
        self._fast = self._fast + 1 if fast else 0
        if self._fast == DISTRUST_WINDOWS:  # As when its data is cached at last. The old baseline would hide harm.
            self._recent_s.clear()
            self.distrust()
        elif not self.share:
            self._solo_s.append(batch_s)
            if len(self._solo_s) == BASELINE_WINDOWS:
                self.baseline_s, self._bad, self._hold = median(self._solo_s), 0, 0
                self.share = self._step if lend and self._has_room() else 0.0
        elif batch_s <= (1 + TOLERANCE) * (self.baseline_s or 0.0) or (self._yielding and self._has_room()):
            self.share = self.share if self._hold or not self._has_room() else min(1.0, self.share + self._step)
            self._bad, self._hold = 0, max(0, self._hold - 1)
            self._step = self._boldest_step if self.share == 1 else self._step
        else:
            self.share, self._bad, self._hold = self.share / 2, self._bad + 1, HOLD_WINDOWS
            if self._bad == DISTRUST_WINDOWS:
                self._step = max(STEP, self._step / 2)
                self.distrust()

    def _has_room(self) -> bool:
        assert self.baseline_s is not None
        return fmean(each or self.baseline_s for each in self._recent_s) <= (1 + RECKONED_TOLERANCE) * self.baseline_s
