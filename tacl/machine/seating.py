"""Which legs are on which worker, and the sets by which a class finds its free workers without a scan."""

from tacl.machine.state import Attempt, Muster, State, Worker

# After a planned leg the next often comes at once, so the worker is not lent for this long.
CALM_S = 0.5


def seat(state: State, attempt: Attempt) -> None:
    """Put it on its workers, as a guest if it is borrowed."""
    for worker in map(state.workers.__getitem__, attempt.leg.workers):
        if attempt.borrowed:
            worker.guests.append(attempt.leg.attempt)
        else:
            worker.attempt = attempt.leg.attempt
        if worker.guests and len(company := state.attempts_on(worker)) > 1:
            for each in company:
                each.had_company = True
                if not each.leg.guaranteed:
                    each.throttled = each.epoch_throttled = True
        worker.load = None
        refile(state, worker)


def seated(state: State, attempt: Attempt) -> list[Worker]:
    """Its workers, less the members of a gang that have left after their rank's end."""
    workers = filter(None, map(state.workers.get, attempt.leg.workers))
    return [worker for worker in workers if attempt.leg.attempt in worker.attempts]


def unseat(state: State, attempt: Attempt) -> None:
    for worker in seated(state, attempt):
        if attempt.borrowed:
            worker.guests.remove(attempt.leg.attempt)
        else:
            worker.attempt, worker.lendable_s = None, max(worker.lendable_s, state.now_s + CALM_S)
        worker.load = None
        refile(state, worker)


def reseat(state: State, attempt: Attempt, *, borrowed: bool) -> None:
    """A guest becomes its worker's planned leg, or the other way round. Its process goes on."""
    unseat(state, attempt)
    attempt.borrowed = borrowed
    seat(state, attempt)


def unreserve(state: State, muster: Muster) -> None:
    for worker in map(state.workers.__getitem__, muster.workers):
        worker.reserved = None
        refile(state, worker)
    muster.workers = []


def refile(state: State, worker: Worker) -> None:
    """Call this after any change to the worker. It keeps its place in the sets that it stays in."""
    workers, name = state.classes[worker.worker_class], worker.info.id
    holder = state.update_of(worker.attempt).attempt if worker.attempt else None
    empty, free = not (holder or worker.guests), not (holder or worker.reserved)
    has_room = bool(worker.reserved) if empty else worker.load is not None and len(worker.guests) < workers.neighbours
    for group, belongs in (
        (workers.idle, free and empty),
        (workers.lent, free and not empty),
        (workers.yielding, holder is not None and not holder.leg.guaranteed),
        (workers.hosts, has_room),
    ):
        if belongs:
            group[name] = None
        else:
            group.pop(name, None)
