"""Who may be beside whom on one worker. The worker's coordinator then shares out the device."""

from math import inf

from msgspec.structs import replace

from tacl.core.domain import TOLERANCE
from tacl.core.instructions import Instruction
from tacl.estimates import outlook
from tacl.machine import updates
from tacl.machine.state import Attempt, State, Update, Worker

# The room, in deviations of the time estimate, that a guaranteed leg keeps before its bound while it has neighbours.
MARGIN_SIGMAS = 2.0
# No more unsaved work than this is thrown away for an update that can wait.
MOST_LOST_S = 60.0


def can_yield(state: State, worker: Worker, update: Update, *, urgent: bool) -> bool:
    """Whether its planned, opportunistic leg should give the worker to the update at once. If not, the plan decides."""
    [attempt, *_] = state.attempts_on(worker)
    holder = state.updates[attempt.leg.update]
    if holder.due_s < inf and (not outlook.is_movable(state, update) or outlook.is_unknown(state, update)):
        # The worker could not be taken back in time for the holder's own bound.
        end_s = state.now_s + outlook.run_s(state, update, worker.worker_class)
        return end_s <= outlook.patient_until_s(state, holder, worker.worker_class, None)
    stays = worker.info.neighbours and guest_memory_gb(state, holder, worker) is not None
    return bool(urgent or stays) or state.now_s - attempt.progress_s <= MOST_LOST_S


def clear(state: State, worker: Worker, update: Update) -> list[Instruction]:
    """Before the update gets the worker: stop the guests that cannot stay beside it, the latest first."""
    todo: list[Instruction] = []
    guests = [guest for guest in map(state.update_of, worker.guests) if guest is not update]
    if not guests:
        return todo
    hardware = worker.info.hardware
    needs_gb = outlook.memory_gb(state, update, hardware)
    places = worker.info.neighbours if needs_gb is not None and is_sociable(state, update) else 0
    free_gb = hardware.memory_gb - (needs_gb or 0.0)
    for guest in guests:
        guest_gb = guest_memory_gb(state, guest, worker)
        if places and guest_gb is not None and guest_gb <= free_gb:
            places, free_gb = places - 1, free_gb - guest_gb
        else:
            todo += updates.give_way(state, guest)
    return todo


def is_sociable(state: State, update: Update) -> bool:
    """It may have neighbours. What it needs alone is learnt first."""
    return not update.solitary and not outlook.is_unknown(state, update)


def guest_memory_gb(state: State, update: Update, worker: Worker) -> float | None:
    """What it needs beside another leg. None if it cannot be there: a trainer with no hook must declare that."""
    if update.solitary or update.workers > 1 or not (update.hooked or state.models[update.model].policy.memory_gb):
        return None
    return outlook.memory_gb(state, update, worker.info.hardware)


def mind_bound(state: State, update: Update, attempt: Attempt) -> bool:
    """Let a guaranteed leg say whether its neighbours must stand still. Returns whether that has changed."""
    hurried = is_hurried(state, update, attempt)
    if hurried == attempt.leg.hurried:
        return False
    attempt.leg = replace(attempt.leg, hurried=hurried)
    return True


def is_hurried(state: State, update: Update, attempt: Attempt) -> bool:
    """Being slowed by the tolerance might cost it a bound that it can still meet."""
    leg, modes = attempt.leg, outlook.modes(state, update)
    own = next((mode for mode in modes if mode[:2] == (attempt.worker_class, leg.power_limit_w)), None)
    if not leg.guaranteed or own is None:
        return leg.guaranteed
    here_s = (leg.until_epoch - update.epochs_done) * own.epoch_s
    later_s = (update.epochs - leg.until_epoch) * min(mode.epoch_s for mode in modes)
    lead_s = 0.0 if update.epochs_done > leg.first_epoch else own.handover_s if leg.resume else own.startup_s
    needs_s = lead_s + here_s + (later_s and later_s + own.handover_s)
    least_s = attempt.progress_s + needs_s / (1 + TOLERANCE)
    most_s = attempt.progress_s + needs_s * (1 + TOLERANCE + MARGIN_SIGMAS * own.scatter) + state.costs.overhead_s
    return any(least_s <= request.due_s < most_s for request in update.requests)
