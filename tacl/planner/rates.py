"""The share of a worker that a leg takes, and the part of the worker's power and rent that the leg pays."""

from typing import NamedTuple

from tacl.core.domain import WorkerInfo
from tacl.estimates.modes import Mode
from tacl.planner.observation import ClusterInfo, UpdateInfo
from tacl.planner.penalties import PATIENCE_S

# A worker counts as full once its legs' loads add up to this.
FULL_LOAD = 0.9
# A leg that packs gets an extra margin of up to this share of its update's slack.
PACKING_RISK = 0.1


class LegRates(NamedTuple):
    """What a leg costs: `watts`, `rent` per second, and a `fee` for starting a rented worker.

    `risk_s` is the extra margin that it needs for finding room, or for losing a spot worker.
    """

    watts: float
    rent: float = 0.0
    fee: float = 0.0
    risk_s: float = 0.0


def worker_share(mode: Mode, worker: WorkerInfo) -> float:
    """How much of a worker a leg takes: its load, or its share of memory or cores if that is larger."""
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


def leg_rates(update: UpdateInfo, mode: Mode, cluster: ClusterInfo) -> LegRates:
    """A leg pays only its share of a worker's fixed costs, since placement fills the rest with other legs."""
    class_info = cluster.classes[mode.worker_class]
    part = worker_share(mode, class_info.example)
    watts = update.width * (mode.watts - (1 - part) * min(class_info.example.awake_watts, max(mode.watts, 0.0)))
    # The plan adds up a class's free room over its workers. Getting it on one worker may take a few epochs.
    slack_s = max(min(update.due_s - update.bounds[0].arrival_s, PATIENCE_S) - update.fastest_s, 0.0)
    risk_s = min(PACKING_RISK * slack_s, 4 * (mode.epoch_s + mode.handover_s)) if mode.needs.packs else 0.0
    if (pool := class_info.pool) is None:
        return LegRates(watts, risk_s=risk_s)
    policy, workers = pool.policy, part * update.width
    rent = workers * policy.hourly_price / 3600
    if policy.spot:
        # If the spot worker is taken away, the update must still have time to finish elsewhere.
        boot_s = max(each.pool.boot_s for each in cluster.classes.values() if each.pool)
        risk_s += boot_s + mode.handover_s + mode.epoch_s * (2 if update.movable else update.epochs)
    return LegRates(watts + workers * policy.idle_watts, rent, rent * pool.boot_s, risk_s)
