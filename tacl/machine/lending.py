"""Opportunistic legs: trials borrow idle workers, which the planner goes on counting as idle."""

from heapq import heappush
from math import inf

from tacl.instructions import Instruction, Replan
from tacl.machine import applier, outlook, updates
from tacl.machine.state import State, Update, WorkerClass


def lend(state: State, entry_id: str) -> list[Instruction]:
    """Start waiting trials on idle workers. Searches take turns, and within one the oldest trial goes first."""
    todo: list[Instruction] = []
    turns = list(state.spare)
    for search in turns:
        update = state.updates[next(iter(state.spare[search]))]
        if workers := _lender(state, update):
            updates.leave_queue(state, update)
            if search in state.spare:
                state.spare[search] = state.spare.pop(search)
                turns.append(search)
            state.loans += 1
            attempt, worker = f"{entry_id}-{state.loans}", next(iter(workers.idle))
            todo += [*applier.begin_leg(state, update, attempt, worker, update.epochs, None), Replan(update.id)]
    return todo


def _lender(state: State, update: Update) -> WorkerClass | None:
    usable = [state.classes[mode.worker_class] for mode in outlook.modes(state, update)]
    # The first trial settles its search's hardware, so it waits for that on which the model needs the least energy.
    home = min(usable, key=lambda workers: _cost(state, update, workers), default=None)
    for workers in usable:
        if home and workers.idle and workers.hardware.name == home.hardware.name:
            from_s = state.workers[next(iter(workers.idle))].lendable_s
            if from_s <= state.now_s:
                return workers
            if not state.now_s < state.lend_s <= from_s:
                state.lend_s = from_s
                heappush(state.timers, (from_s, "lend", ""))
    return None


def _cost(state: State, update: Update, workers: WorkerClass) -> tuple[float, float]:
    profile = outlook.profile_of(state, update.model, workers.hardware.name, None)
    epoch_j = profile.epoch_s.at(update.samples) * profile.watts if profile else inf
    return epoch_j, outlook.UNKNOWN_WATTS[workers.hardware.device]
