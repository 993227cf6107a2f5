"""Which legs are on which worker, and how fast packed ones run together."""

from tacl.core.events import Loaded
from tacl.core.instructions import Instruction, Replan
from tacl.estimates.modes import packed_speed
from tacl.machine import billing
from tacl.machine.state import Attempt, State, Worker

# A worker that is busier than this has no room for a neighbour.
BUSY = 0.8
# A worker's legs are replanned when its utilisation, or its free fraction of memory, changes by this much.
NOTABLE_CHANGE = 0.1


def enter(state: State, attempt: Attempt) -> None:
    """Put the attempt on its workers, and mark the legs there that now share a worker or are throttled."""
    for worker in map(state.workers.__getitem__, attempt.leg.workers):
        billing.admit(state, worker.info.id, attempt)
        worker.attempts.append(attempt.leg.attempt)
        if len(worker.attempts) > 1:
            sharing = sorted(state.attempts_on(worker), key=lambda each: each.borrowed)
            worker.attempts = [each.leg.attempt for each in sharing]
            for each in sharing:
                each.has_shared = True
                if sharing[-1].borrowed and not each.leg.guaranteed:
                    each.throttled = each.epoch_throttled = True
        _note_change(state, worker, attempt)


def leave(state: State, attempt: Attempt) -> None:
    """Take the attempt off its workers, and bill them up to now."""
    for worker in workers_of(state, attempt):
        billing.bill(state, worker.info.id)
        worker.attempts.remove(attempt.leg.attempt)
        _note_change(state, worker, attempt)
    attempt.speed = 1.0


def workers_of(state: State, attempt: Attempt) -> list[Worker]:
    """The attempt's workers, without any gang member that has finished its part and left."""
    workers = filter(None, map(state.workers.get, attempt.leg.workers))
    return [worker for worker in workers if attempt.leg.attempt in worker.attempts]


def note_idleness(state: State, worker: Worker) -> None:
    idle = state.classes[worker.worker_class].idle
    if worker.attempts:
        idle.pop(worker.info.id, None)
    else:
        idle[worker.info.id] = None


def _note_change(state: State, worker: Worker, cause: Attempt) -> None:
    """After a leg has entered or left a worker, recompute the speed of the packed legs there."""
    worker.spare = None
    note_idleness(state, worker)
    packed = [each for each in state.attempts_on(worker) if each.leg.packed]
    speed = packed_speed(sum(each.leg.load for each in packed))
    for each in packed:
        if each.speed != speed:
            each.slowed_s, each.slowed_at_s, each.speed = each.slowed_by(state.now_s), state.now_s, speed
            if each is not cause:
                state.to_replan.append(each.leg.update)
        elif each is not cause and len(packed) <= 2:  # It may have just begun, or ceased, to share the worker.
            state.to_replan.append(each.leg.update)


def on_loaded(state: State, event: Loaded) -> list[Instruction]:
    """Remember whether a busy worker has room for a neighbour, and replan if that has changed notably."""
    worker = state.workers.get(event.worker)
    if worker is None or not worker.attempts or sorted(event.attempts) != sorted(worker.attempts):
        return []
    before, after = worker.spare, event if event.paced and event.utilisation < BUSY else None
    if before and after:
        memory_change = abs(after.free_gb - before.free_gb) / (worker.info.hardware.memory_gb or 1.0)
        if max(abs(after.utilisation - before.utilisation), memory_change) < NOTABLE_CHANGE:
            return []
    worker.spare = after
    return [Replan(state.attempts[worker.attempts[0]])] if before or after else []
