"""Finds the opportunistic legs' share of the time: it rises until the guaranteed leg's batches slow, then halves."""

from collections import deque
from statistics import fmean, median

from tacl.core.domain import TOLERANCE

SAMPLE_S, SAMPLE_BATCHES = 1.0, 5
WARM_UP_BATCHES, BASELINE_SAMPLES = 3, 3
# How much the share rises after a good sample. The step is larger where the kernel runs the guaranteed leg first.
STEP, LOW_PRIORITY_STEP = 0.05, 0.25
# A share larger than the guaranteed leg's gaps gains little, so it may slow that leg by only this much.
BEYOND_GAPS_TOLERANCE = 0.4 * TOLERANCE
HOLD_SAMPLES, RESET_SAMPLES = 3, 3
# The share rises only while the mean slowdown over this many samples is within this much: a rise may overshoot.
MEAN_SAMPLES, MEAN_TOLERANCE = 30, 0.8 * TOLERANCE
SILENCE_BATCHES, SHORTEST_SILENCE_S = 10, 5.0


class Samples:
    """Cuts a trainer's running totals into samples, after a warm-up."""

    def __init__(self) -> None:
        self._first: int | None = None
        self._mark: tuple[int, float] | None = None

    def close(self, batches: int, busy_s: float) -> float | None:
        """Take the trainer's totals. Return the mean batch time if they complete a sample."""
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
    """The opportunistic legs' share during one phase (training or validation) of a guaranteed leg.

    If they have `low_priority` or keep to the gaps, one slow sample is mostly noise. It then counts as bad only if the
    mean slowdown is over its tolerance too.
    """

    def __init__(self, *, low_priority: bool) -> None:
        self._low_priority, self._gap_share = low_priority, 0.0
        self._step = self._largest_step = LOW_PRIORITY_STEP if low_priority else STEP
        # The latest samples' batch times. None is a sample in which no opportunistic leg ran.
        self._recent_s = deque[float | None](maxlen=MEAN_SAMPLES)
        self.distrust()

    def distrust(self) -> None:
        """Pause the opportunistic legs, and measure the guaranteed leg's batch time alone (its baseline) again."""
        self.share = 0.0
        self.baseline_s: float | None = None
        self._samples, self._solo_s = Samples(), deque[float](maxlen=BASELINE_SAMPLES)
        self._bad = self._fast = self._hold = 0

    def back_off(self) -> None:
        """Lower the share to a safe one, because the opportunistic legs that it was found for have changed."""
        self.share = min(self.share, max(self._step, self._gap_share))

    @property
    def patience_s(self) -> float:
        """How long the guaranteed leg may go without ending a batch before the baseline is distrusted."""
        return max(SHORTEST_SILENCE_S, SILENCE_BATCHES * (self.baseline_s or 0.0))

    def observe(self, batches: int, busy_s: float, *, alone: bool, wanted: bool, gap_share: float = 0.0) -> None:
        """Take the guaranteed leg's totals, and adjust `share` if they complete a sample.

        `alone`: no opportunistic leg is computing. `wanted`: there is one, and the guaranteed leg's bound allows it.
        `gap_share` is the share that fits the guaranteed leg's gaps, or 0 if they are not known.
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
        # The leg has become faster, as when its data gets cached. The old baseline would hide a slowdown.
        if self._fast == RESET_SAMPLES:
            self._recent_s.clear()
            self.distrust()
        elif not self.share:
            self._solo_s.append(batch_s)
            if len(self._solo_s) == BASELINE_SAMPLES:
                self.baseline_s, self._bad, self._hold = median(self._solo_s), 0, 0
                self.share = max(self._step, gap_share) if wanted and self._has_room() else 0.0
        else:
            assert self.baseline_s is not None
            self._adjust_share(batch_s / self.baseline_s - 1)

    def _adjust_share(self, slowdown: float) -> None:
        gap_share = self._gap_share
        within_gaps = gap_share > 0 and self.share < gap_share + STEP / 2
        if gap_share and not within_gaps and slowdown > BEYOND_GAPS_TOLERANCE:
            self.share, self._hold = max(gap_share, self.share / 2), HOLD_SAMPLES
        elif slowdown <= TOLERANCE or ((self._low_priority or within_gaps) and self._has_room()):
            if not self._hold and self._has_room():
                self.share = min(1.0, max(self.share + self._step, min(gap_share, 2 * self.share)))
            self._bad, self._hold = 0, max(0, self._hold - 1)
            self._step = self._largest_step if self.share == 1 else self._step
        else:
            self.share, self._bad, self._hold = self.share / 2, self._bad + 1, HOLD_SAMPLES
            if self._bad == RESET_SAMPLES:
                self._step = max(STEP, self._step / 2)
                self.distrust()

    def _has_room(self) -> bool:
        assert self.baseline_s is not None
        return fmean(each or self.baseline_s for each in self._recent_s) <= (1 + MEAN_TOLERANCE) * self.baseline_s
