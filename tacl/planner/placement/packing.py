"""Which busy worker a leg can join. Packed legs all slow down alike once their loads add up to more than 1."""

from collections.abc import Iterable

from tacl.estimates.modes import Needs, packed_speed
from tacl.planner.placement.allocation import WorkerState
from tacl.planner.placement.next_legs import NextLeg
from tacl.planner.placement.round import Round, newest
from tacl.planner.rates import FULL_LOAD

# A leg joins a worker up to a summed load of PACKED_LOAD. It joins up to OVERSUBSCRIBED_LOAD only where it would
# otherwise have to wait, or have a worker to itself for long.
PACKED_LOAD, OVERSUBSCRIBED_LOAD = 1.25, 3.0
# Two legs that are each heavier than this gain nothing from running together.
HEAVY_LOAD = 0.6


def best_fit_worker(round_: Round, leg: NextLeg) -> WorkerState | None:
    """The fullest worker on which the leg and those already there would run at nearly full speed."""
    unfilled = round_.allocation.classes[leg.mode.worker_class].unfilled
    room = PACKED_LOAD - leg.needs.load
    options = sorted((each for each in newest(unfilled) if each.load <= room), key=lambda each: -each.load)
    return _first_fit(round_, leg, options)


def oversubscribed_worker(round_: Round, leg: NextLeg, *, even_full: bool) -> WorkerState | None:
    """The emptiest worker that is not full (any, with `even_full`) where every bound allows the slowdown."""
    class_state, load = round_.allocation.classes[leg.mode.worker_class], leg.needs.load
    options = [
        worker
        for worker in newest(class_state.packing if even_full else class_state.unfilled)
        if worker.load + load <= OVERSUBSCRIBED_LOAD
        and (even_full or worker.load < FULL_LOAD)
        and min(load, max(each.placement.needs.load for each in worker.planned.values())) <= HEAVY_LOAD
    ]
    return _first_fit(round_, leg, sorted(options, key=lambda each: each.load))


def _first_fit(round_: Round, leg: NextLeg, workers: Iterable[WorkerState]) -> WorkerState | None:
    needs = leg.needs
    return next((each for each in workers if _fits(each, leg, needs) and _keeps_bounds(round_, each, leg)), None)


def _fits(worker: WorkerState, leg: NextLeg, needs: Needs) -> bool:
    """Whether the worker has the memory and cores for the leg, and runs at its power limit."""
    info, placements = worker.info, [each.placement for each in worker.planned.values()]
    if any(placement.power_limit_w != leg.mode.power_limit_w or not placement.needs.packs for placement in placements):
        return False
    together = [needs, *(placement.needs for placement in placements)]
    return (
        sum(each.memory_gb or 0.0 for each in together) <= info.hardware.memory_gb
        and (not info.cores or sum(each.cores for each in together) <= PACKED_LOAD * info.cores)
        and (not info.host_memory_gb or sum(each.host_memory_gb for each in together) <= info.host_memory_gb)
    )


def _keeps_bounds(round_: Round, worker: WorkerState, leg: NextLeg) -> bool:
    """Whether every leg keeps a bound that it can still meet. A late leg objects only to oversubscription."""
    load, now_s = worker.load + leg.needs.load, round_.now_s
    speed, oversubscribed = packed_speed(load), load > PACKED_LOAD
    if not round_.may_use(worker, leg, leg.mode, leg.takes_s / speed):
        return False
    if speed == 1:
        return True
    slack_s = leg.latest_start_s - now_s
    if leg.takes_s * (1 / speed - 1) > slack_s and (oversubscribed or (slack_s >= 0 and worker.class_state.vacant)):
        return False
    for placed in worker.planned.values():
        leg_times = round_.leg_times(placed)
        lost_s = (leg_times.end_s - now_s) * (placed.speed / speed - 1)
        if lost_s > leg_times.slack_s and (oversubscribed or leg_times.slack_s >= 0):
            return False
    return True
