"""Whether an update should wait for its model's next request, so that one run can serve both."""

from collections import deque
from statistics import median
from typing import NamedTuple

from tacl.planner.observation import UpdateInfo
from tacl.planner.penalties import J_PER_WH

# The least expected saving, and the least odds, for which an update waits for a merge.
WORTH_WAITING_J, WORTH_ODDS = 0.5 * J_PER_WH, 0.25


class MergeChance(NamedTuple):
    """A possible merge: the joules that it saves, its probability, and the median and longest wait for it."""

    saving_j: float = 0.0
    odds: float = 0.0
    gap_s: float = 1.0
    longest_gap_s: float = 0.0


class ArrivalGaps:
    """The recent times between requests of one model, over all models. They stand in where a model has few."""

    def __init__(self) -> None:
        self._pooled_s: deque[float] = deque(maxlen=128)

    def note(self, update: UpdateInfo) -> None:
        self._pooled_s.extend(update.gaps_s[-1:])

    def merge_chance(self, update: UpdateInfo, bound_s: float) -> MergeChance:
        """The chance of a merge within the bound. It is all zeros unless waiting is worthwhile."""
        if update.sealed or update.unknown or not self._pooled_s:
            return MergeChance()
        saving_j = min(
            mode.watts * (update.epochs * (mode.epoch_s - mode.sample_s * update.samples) + mode.startup_s)
            for mode in update.modes
            if mode.tried
        )
        if saving_j < WORTH_WAITING_J:
            return MergeChance()
        own_s = [gap_s for gap_s in update.gaps_s if gap_s < bound_s]
        pooled_s = [gap_s for gap_s in self._pooled_s if gap_s < bound_s]
        odds = (len(own_s) + len(pooled_s) / len(self._pooled_s)) / (len(update.gaps_s) + 1)
        if odds < WORTH_ODDS or odds * saving_j < WORTH_WAITING_J:
            return MergeChance()
        gaps_s = own_s if len(own_s) >= 16 else own_s + pooled_s
        return MergeChance(saving_j, odds, max(median(gaps_s), 1e-3), 1.5 * max(gaps_s))
