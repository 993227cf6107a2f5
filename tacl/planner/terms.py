"""The terms on which an update is planned: its penalty, its margin, and what waiting may gain or cost."""

from collections import deque
from statistics import median
from typing import NamedTuple

from tacl.core.domain import NEVER, Costs, Penalty, WorkerInfo
from tacl.estimates.modes import Mode
from tacl.planner.changes import Bound, Job, Setting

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
PATIENCE_S, PATIENCE_RUNS = 86_400.0, 4.0
# A worker whose legs' loads add up to this is as good as full.
FULL_LOAD = 0.9
# A leg that packs has up to this share of its update's slack as a further margin.
PACKING_RISK = 0.1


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


class Rates(NamedTuple):
    """A leg's part of what its workers cost while it runs, and what starting and losing a rented one would take."""

    watts: float
    rent: float = 0.0
    fee: float = 0.0
    risk_s: float = 0.0


def share(mode: Mode, worker: WorkerInfo) -> float:
    """How much of a worker a leg takes: its load, or its part of whatever runs out first."""
    needs = mode.needs
    if not needs.packs:
        return 1.0
    parts = (
        (needs.memory_gb or 0.0, worker.hardware.memory_gb),
        (needs.cores, worker.cores),
        (needs.host_memory_gb, worker.host_memory_gb),
    )
    most = max(needs.load, 1 / worker.most_legs, *(used / had for used, had in parts if had))
    return 1.0 if most >= FULL_LOAD else most


def rates(job: Job, mode: Mode, setting: Setting) -> Rates:
    """A worker costs something merely for being in use. A leg pays its share, since its worker will be filled."""
    group = setting.groups[mode.worker_class]
    part = share(mode, group.example)
    watts = job.width * (mode.watts - (1 - part) * min(group.example.awake_watts, max(mode.watts, 0.0)))
    # The plan takes a class's room as one whole. Finding it on one worker may take others' epochs to end.
    slack_s = max(min(job.due_s - job.bounds[0].arrival_s, PATIENCE_S) - job.fastest_s, 0.0)
    risk_s = min(PACKING_RISK * slack_s, 4 * (mode.epoch_s + mode.handover_s)) if mode.needs.packs else 0.0
    if (supply := group.supply) is None:
        return Rates(watts, risk_s=risk_s)
    policy, workers = supply.policy, part * job.width
    rent = workers * policy.hourly_price / 3600
    if policy.spot:
        # It must be able to go on elsewhere in time if its worker is taken away.
        boot_s = max(each.supply.boot_s for each in setting.groups.values() if each.supply)
        risk_s += boot_s + mode.handover_s + mode.epoch_s * (2 if job.movable else job.epochs)
    return Rates(watts + workers * policy.idle_watts, rent, rent * supply.boot_s, risk_s)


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
