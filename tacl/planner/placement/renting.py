"""Starting and stopping a pool's workers, and when to wait for a spot pool instead."""

from itertools import count, islice

from tacl.core.domain import NEVER
from tacl.core.events import RentProposed, ReturnProposed
from tacl.planner.placement.allocation import Allocation, ClassState
from tacl.planner.placement.next_legs import NextLeg
from tacl.planner.placement.round import Round

# An update waits for a spot pool until it has only this share left of its slack, scaled to its remaining epochs.
KEPT_SLACK = 0.7
# Work moves to a spot pool only once that pool has had workers for this many times their boot time.
STEADY_BOOTS = 3.0


def open_s(allocation: Allocation, class_state: ClassState, now_s: float) -> float:
    """The earliest that the class can have a worker for a new leg."""
    pool = class_state.pool
    if pool is None or class_state.vacant or class_state.packing:
        return now_s
    if pool.starting:
        # A start that is overdue is expected to take half as long again as it is overdue.
        asked_s = min(pool.starting.values())
        return max(asked_s + pool.boot_s, now_s + (now_s - asked_s - pool.boot_s) / 2, now_s + 1e-3)
    if len(class_state.workers) >= pool.capacity:
        return now_s
    return rentable_s(allocation, class_state, now_s) + pool.boot_s


def rentable_s(allocation: Allocation, class_state: ClassState, now_s: float) -> float:
    """The earliest that a worker of the pool should be started.

    A spot pool that has only just come back is often gone again before a move to it has paid.
    """
    pool = class_state.pool
    if pool and pool.policy.spot:
        others = (each for each in allocation.classes.values() if each.pool and not each.pool.policy.spot)
        if any(each.workers or (each.pool and each.pool.starting) for each in others):
            return max(now_s, pool.grown_s + STEADY_BOOTS * pool.boot_s)
    return now_s


def wait_for_spot_until_s(allocation: Allocation, leg: NextLeg) -> float:
    """Until when a leg that is planned for a pool should wait for a cheaper spot pool that has no worker to give."""
    update, own = leg.update, allocation.classes[leg.mode.worker_class].pool
    if own is None or own.policy.spot or update.unknown:
        return -NEVER
    pools = (allocation.classes[mode.worker_class].pool for mode in update.modes)
    if not any(each and each.policy.spot and each.policy.hourly_price < own.policy.hourly_price for each in pools):
        return -NEVER
    all_slack_s = min(update.due_s - update.bounds[0].arrival_s, 86_400.0 + update.fastest_s) - update.fastest_s
    kept_s = KEPT_SLACK * all_slack_s * (1 - update.epochs_done / update.epochs)
    return leg.latest_start_s - kept_s - own.boot_s - leg.mode.handover_s - leg.mode.epoch_s


def adjust(round_: Round, class_state: ClassState, needed: int) -> None:
    """Start or stop a pool's workers, so that `needed` are idle or starting and its minimum is kept."""
    pool = class_state.pool
    assert pool is not None
    busy, spare = len(class_state.workers) - len(class_state.idle), len(class_state.idle) + len(pool.starting)
    wanted = min(
        max(needed - len(class_state.borrowed_only), pool.policy.least - busy, 0), max(pool.capacity - busy, 0)
    )
    if wanted > spare:
        if (from_s := rentable_s(round_.allocation, class_state, round_.now_s)) > round_.now_s:
            round_.wake_at(from_s)
            return
        names = (f"{pool.name}-{number}" for number in count(1))
        free = (name for name in names if name not in pool.names and name not in pool.starting)
        for name in list(islice(free, wanted - spare)):
            pool.starting[name] = round_.now_s
            round_.proposals.append(RentProposed(pool.name, name))
    for name in [*reversed(pool.starting), *reversed(class_state.idle)][: max(spare - wanted, 0)]:
        if pool.starting.pop(name, None) is None:
            round_.allocation.remove_worker(class_state.idle[name])
        round_.proposals.append(ReturnProposed(name))


def return_drained(round_: Round, class_state: ClassState) -> None:
    """Stop the drained pool workers whose legs have ended. Drained workers are in a class of their own."""
    for worker in [each for each in class_state.idle.values() if each.info.rental]:
        round_.allocation.remove_worker(worker)
        round_.proposals.append(ReturnProposed(worker.info.id))
