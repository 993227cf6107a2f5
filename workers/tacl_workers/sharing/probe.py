"""How much of the time the neighbours may have, judged by the guaranteed leg's batch time."""

from collections import deque
from statistics import fmean, median

from tacl.core.domain import TOLERANCE

SAMPLE_S, SAMPLE_BATCHES = 1.0, 5
WARM_UP_BATCHES, BASELINE_SAMPLES = 3, 3
# The share's rise after a good sample. Where the kernel runs the guaranteed leg first it is larger, until that fails.
STEP, LOW_PRIORITY_STEP = 0.05, 0.25
# Little is to be gained beyond the guaranteed leg's gaps, so a share that leaves them may cost only this much.
BEYOND_GAPS_TOLERANCE = 0.4 * TOLERANCE
HOLD_SAMPLES, DISTRUST_SAMPLES = 3, 3
# The share rises only while the mean over this many samples is within this much, since a rise may overshoot.
RECKONED_SAMPLES, RECKONED_TOLERANCE = 30, 0.8 * TOLERANCE
SILENCE_BATCHES, SHORTEST_SILENCE_S = 10, 5.0


class Samples:
    """Cuts a trainer's running totals into samples, after a warm-up."""

    def __init__(self) -> None:
        self._first: int | None = None
        self._mark: tuple[int, float] | None = None

    def close(self, batches: int, busy_s: float) -> float | None:
        """The mean batch time, if a sample ends here."""
        if self._first is None or batches < self._first:
            self._first, self._mark = batches, None
        if self._mark is None:
            self._mark = (batches, busy_s) if batches >= self._first + WARM_UP_BATCHES else None
            return None
        more, took_s = batches - self._mark[0], busy_s - self._mark[1]
        if more < SAMPLE_BATCHES or took_s < SAMPLE_S:
            return None
        self._mark = batches, busy_s
        return took_s / more


class Probe:
    """The neighbours' share during one phase of a guaranteed leg.

    Beside neighbours that have `low_priority` or keep to the gaps, a slow sample is mostly chance, so it is bad only
    once the mean has no room either.
    """

    def __init__(self, *, low_priority: bool) -> None:
        self._low_priority, self._gap_share = low_priority, 0.0
        self._step = self._boldest_step = LOW_PRIORITY_STEP if low_priority else STEP
        # The latest samples' batch times. None is one without neighbours.
        self._recent_s = deque[float | None](maxlen=RECKONED_SAMPLES)
        self.distrust()

    def distrust(self) -> None:
        """Pause the neighbours, and take the baseline anew."""
        self.share = 0.0
        self.baseline_s: float | None = None
        self._samples, self._solo_s = Samples(), deque[float](maxlen=BASELINE_SAMPLES)
        self._bad = self._fast = self._hold = 0

    def back_off(self) -> None:
        """The neighbours that the share was found for have changed."""
        self.share = min(self.share, max(self._step, self._gap_share))

    @property
    def patience_s(self) -> float:
        """How long the leg may go without ending a batch."""
        return max(SHORTEST_SILENCE_S, SILENCE_BATCHES * (self.baseline_s or 0.0))

    def observe(self, batches: int, busy_s: float, *, alone: bool, wanted: bool, gap_share: float = 0.0) -> None:
        """`alone`: no neighbour computes. `wanted`: there is one, and the bound has room for it.

        `gap_share` is the share that fits the guaranteed leg's gaps, or 0 if none are known.
        """
        self._gap_share = gap_share
        if not wanted:
            self.share = 0.0
        if not alone and not self.share:
            self._samples = Samples()
            return
        if (batch_s := self._samples.close(batches, busy_s)) is None:
            return
        self._recent_s.append(batch_s if self.share else None)
        fast = self.share and (1 + 2 * TOLERANCE) * batch_s < (self.baseline_s or 0.0)
        self._fast = self._fast + 1 if fast else 0
        if self._fast == DISTRUST_SAMPLES:  # As when its data is cached at last. The old baseline would hide harm.
            self._recent_s.clear()
            self.distrust()
        elif not self.share:
            self._solo_s.append(batch_s)
            if len(self._solo_s) == BASELINE_SAMPLES:
                self.baseline_s, self._bad, self._hold = median(self._solo_s), 0, 0
                self.share = max(self._step, gap_share) if wanted and self._has_room() else 0.0
        else:
            assert self.baseline_s is not None
            self._judge(batch_s / self.baseline_s - 1)

    def _judge(self, slowdown: float) -> None:
        gap_share = self._gap_share
        within_gaps = gap_share > 0 and self.share < gap_share + STEP / 2
        if gap_share and not within_gaps and slowdown > BEYOND_GAPS_TOLERANCE:
            self.share, self._hold = max(gap_share, self.share / 2), HOLD_SAMPLES
        elif slowdown <= TOLERANCE or ((self._low_priority or within_gaps) and self._has_room()):
            if not self._hold and self._has_room():
                self.share = min(1.0, max(self.share + self._step, min(gap_share, 2 * self.share)))
            self._bad, self._hold = 0, max(0, self._hold - 1)
            self._step = self._boldest_step if self.share == 1 else self._step
        else:
            self.share, self._bad, self._hold = self.share / 2, self._bad + 1, HOLD_SAMPLES
            if self._bad == DISTRUST_SAMPLES:
                self._step = max(STEP, self._step / 2)
                self.distrust()

    def _has_room(self) -> bool:
        assert self.baseline_s is not None
        return fmean(each or self.baseline_s for each in self._recent_s) <= (1 + RECKONED_TOLERANCE) * self.baseline_s
