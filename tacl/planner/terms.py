"""The terms on which an update is planned: its penalty, its margin, and what waiting may gain or cost."""

from collections import deque
from statistics import median
from typing import NamedTuple

from tacl.core.domain import NEVER, Costs, Penalty
from tacl.estimates.outlook import PATIENCE_S
from tacl.planner.changes import Bound, Job

J_PER_WH = 3600.0
PROHIBITIVE = 1e6
# The margin, in standard deviations of the time estimate.
MARGIN_SIGMAS = 2.5
# A leg is charged this share of its update's energy on top of its handover, so that a move must really pay.
LEG_SHARE = 0.001
# An update under this much energy is not worth a wait: each minute is charged a quarter of it.
TRIVIAL_J = 1.0 * J_PER_WH
HASTE_W = TRIVIAL_J / 4 / 60
# The least expected saving, and the least odds, for which an update waits for a merge.
WORTH_WAITING_J, WORTH_ODDS = 0.5 * J_PER_WH, 0.25
# An update with no bound is planned as if it had a soft one of PATIENCE_S, or of this many runs.
PATIENCE_RUNS = 4.0


class Options(NamedTuple):
    """What the planner may do. `penalty` stands in for every request's own.

    A planner that is not `live` knows every request beforehand, so it allows for no others and for nobody's patience.
    """

    legs: bool = True
    merging: bool = True
    penalty: Penalty | None = None
    live: bool = True


class Lateness(NamedTuple):
    """Being x late costs miss + per_s × x + eta × (exp(x / scale_s) − 1)."""

    due_s: float
    miss: float = 0.0
    per_s: float = 0.0
    eta: float = 0.0
    scale_s: float = 1.0


class Hope(NamedTuple):
    """A merge that may come: the joules that it saves, its odds, and the usual and the longest wait for it."""

    saving_j: float = 0.0
    odds: float = 0.0
    gap_s: float = 1.0
    longest_gap_s: float = 0.0


def lateness(bound: Bound, costs: Costs, options: Options, *, fastest_s: float, dearest: float) -> Lateness:
    """`dearest` is the most that the update's energy can cost."""
    penalty, weight = options.penalty or bound.penalty, bound.weight
    # However little lateness costs, sooner is better than later.
    least_per_s = 1e-6 * dearest / max(fastest_s, 1e-3)
    if bound.due_s == NEVER:
        patience_s = max(PATIENCE_S, PATIENCE_RUNS * fastest_s)
        return Lateness(bound.arrival_s + patience_s, per_s=10 * dearest / patience_s)
    per_s = max(weight * costs.late_cost_per_hour / 3600, least_per_s)
    match penalty.kind:
        case "default":
            miss = weight * costs.miss_cost
            # In whatever unit the tariff is, a miss outweighs any energy saving.
            return Lateness(bound.due_s, max(miss, 20 * dearest) if miss else 0.0, per_s)
        case "indicator":
            return Lateness(bound.due_s, max(weight * PROHIBITIVE, 20 * dearest), per_s)
        case "linear":
            return Lateness(bound.due_s, per_s=max(weight * penalty.eta / 3600, least_per_s))
        case "exponential":
            return Lateness(bound.due_s, 0.0, least_per_s, weight * penalty.eta, penalty.scale_s)


class Gaps:
    """The times between requests of one model. Other models' stand in while a model has few of its own."""

    def __init__(self) -> None:
        self._pooled_s: deque[float] = deque(maxlen=128)

    def note(self, job: Job) -> None:
        self._pooled_s.extend(job.gaps_s[-1:])

    def hope(self, job: Job, bound_s: float) -> Hope:
        if job.sealed or job.unknown or not self._pooled_s:
            return Hope()
        saving_j = min(
            mode.watts * (job.epochs * (mode.epoch_s - mode.sample_s * job.samples) + mode.startup_s)
            for mode in job.modes
            if mode.tried
        )
        if saving_j < WORTH_WAITING_J:
            return Hope()
        own_s = [gap_s for gap_s in job.gaps_s if gap_s < bound_s]
        pooled_s = [gap_s for gap_s in self._pooled_s if gap_s < bound_s]
        odds = (len(own_s) + len(pooled_s) / len(self._pooled_s)) / (len(job.gaps_s) + 1)
        if odds < WORTH_ODDS or odds * saving_j < WORTH_WAITING_J:
            return Hope()
        gaps_s = own_s if len(own_s) >= 16 else own_s + pooled_s
        return Hope(saving_j, odds, max(median(gaps_s), 1e-3), 1.5 * max(gaps_s))
