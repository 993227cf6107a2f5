"""Preempts running legs for an update that is about to miss its bound.

This stops a leg at once, so it may lose work. The plan otherwise ends a movable leg at an epoch boundary.
"""

from tacl.core.domain import NEVER
from tacl.estimates.modes import Mode
from tacl.planner.penalties import MARGIN_SIGMAS
from tacl.planner.placement.allocation import PlacedLeg, WorkerState
from tacl.planner.placement.next_legs import NextLeg
from tacl.planner.placement.round import Round, newest, opportunistic_until_s

# No more unsaved work than this is thrown away for an update that can wait.
MOST_LOST_S = 60.0
# A leg of unknown length is restarted only if that costs under this share of the time to its bound.
UNKNOWN_SHARE = 0.1


def timely_modes(round_: Round, leg: NextLeg) -> list[Mode]:
    """The leg's planned mode. If it is late, also the other modes that would meet its bound if started now."""
    update = leg.update
    if not (leg.late or update.unknown) or leg.merge:
        return [leg.mode]
    timely = (mode for mode in update.modes if update.unknown or round_.now_s + update.left_s(mode) <= update.due_s)
    return [leg.mode, *sorted((mode for mode in timely if mode != leg.mode), key=lambda mode: mode.epoch_s)]


def preempt_for(round_: Round, legs: list[NextLeg]) -> list[NextLeg]:
    """Start those of the waiting legs that may preempt others. Returns the rest."""
    # Only a late leg may preempt a guaranteed one, so in a long queue most legs need not look at any worker.
    has_opportunistic = {
        name: any(
            placed.placement.kind == "opportunistic"
            for worker in newest(round_.allocation.classes[name].preemptible)
            for placed in worker.planned.values()
        )
        for name in {leg.mode.worker_class for leg in legs}
    }
    return [
        leg
        for leg in legs
        if not (leg.late or leg.update.unknown or has_opportunistic[leg.mode.worker_class]) or not _preempt(round_, leg)
    ]


def _preempt(round_: Round, leg: NextLeg) -> bool:
    """Start the leg in place of a worker's legs, if they may all be preempted. Returns whether it started."""
    update = leg.update
    urgent = leg.late or update.unknown
    if (
        update.width > 1
        or update.placement
        or (round_.is_opportunistic(update, leg.mode) and (update.due_s == NEVER or not urgent))
    ):
        return False
    for mode in timely_modes(round_, leg):
        takes_s = update.left_s(mode) + leg.more_samples * mode.sample_s * update.epochs
        for worker in newest(round_.allocation.classes[mode.worker_class].preemptible):
            legs = worker.planned.values()
            if round_.may_use(worker, leg, mode, takes_s) and all(
                _may_preempt(round_, worker, each, leg, takes_s) for each in legs
            ):
                round_.start(leg, [worker], mode, preempting=True)
                return True
    return False


def _may_preempt(round_: Round, worker: WorkerState, placed: PlacedLeg, leg: NextLeg, takes_s: float) -> bool:
    update, running, now_s = placed.update, placed.update.running, round_.now_s
    if running is None:
        return False
    if placed.placement.kind == "opportunistic":
        if update.due_s < NEVER and (not leg.update.movable or leg.update.unknown):
            # The new leg cannot be paused, so it must end before the preempted one needs its worker back.
            return not leg.update.unknown and now_s + takes_s <= opportunistic_until_s(
                update, running.mode, worker.class_state
            )
        stays = worker.info.neighbours and update.may_neighbour and placed.placement.needs.memory_gb is not None
        return bool(leg.late or leg.update.unknown or stays) or now_s - placed.placement.progress_s <= MOST_LOST_S
    # The placed leg has no checkpoints and must restart. That has to save the new leg's bound and keep its own.
    if not leg.late or (due_s := leg.update.due_s) >= update.due_s:
        return False
    end_s = round_.leg_times(placed).end_s
    if leg.update.unknown:
        saves, takes_s = now_s < due_s and end_s > (now_s + due_s) / 2, due_s - now_s
    else:
        saves = now_s + takes_s <= due_s < end_s + takes_s * (1 + leg.mode.scatter)
    if not saves:
        return False
    if update.unknown:
        return now_s - placed.placement.saved_s + takes_s <= UNKNOWN_SHARE * (update.due_s - now_s)
    again_s = running.mode.run_s(update.epochs, resumed=False) * (1 + MARGIN_SIGMAS * running.mode.scatter)
    return now_s + takes_s + again_s <= update.due_s
