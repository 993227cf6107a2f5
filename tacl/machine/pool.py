"""Workers come and go, and fall into classes."""

from itertools import count

from tacl.core.domain import WorkerInfo
from tacl.core.events import Drained, WorkerJoined, WorkerLeft
from tacl.core.instructions import Instruction, Replan
from tacl.machine import reports, seating, updates
from tacl.machine.state import State, Worker, WorkerClass


def on_worker_joined(state: State, event: WorkerJoined) -> list[Instruction]:
    info, todo = event.worker, list[Instruction]()
    if known := state.workers.get(info.id):
        if known.info == info:
            return []
        if known.info.session == info.session and known.info.hardware == info.hardware:
            return _reclassify(state, known, info)
        todo = _remove(state, known, lost=True)
    state.workers[info.id] = Worker(info, _enrol(state, info))
    seating.refile(state, state.workers[info.id])
    return [*todo, Replan(None)]


def on_worker_left(state: State, event: WorkerLeft) -> list[Instruction]:
    worker = state.workers.get(event.worker)
    if worker is None or worker.info.session != event.session:
        return []
    return [*_remove(state, worker, lost=event.lost), Replan(None)]


def on_drained(state: State, event: Drained) -> list[Instruction]:
    if event.drained == (event.worker in state.drained):
        return []
    if event.drained:
        state.drained[event.worker] = None
    else:
        del state.drained[event.worker]
    worker = state.workers.get(event.worker)
    return _reclassify(state, worker, worker.info) if worker else []


def _reclassify(state: State, worker: Worker, info: WorkerInfo) -> list[Instruction]:
    """What it may run has changed. The legs that it runs go on."""
    _unenrol(state, worker)
    worker.info, worker.worker_class = info, _enrol(state, info)
    seating.refile(state, worker)
    for attempt in state.attempts_on(worker):
        attempt.worker_class = state.workers[attempt.leg.workers[0]].worker_class
    return [Replan(None)]


def _remove(state: State, worker: Worker, *, lost: bool) -> list[Instruction]:
    todo: list[Instruction] = []
    name = worker.info.id
    for attempt in state.attempts_on(worker):
        update = state.updates[attempt.leg.update]
        if attempt.closing:
            todo += reports.conclude(state, update, attempt, attempt.closing, gone=name)
            continue
        if attempt.leg.workers.index(name) in attempt.ended:
            continue  # Its part is done, and the first rank is still saving.
        ran, progressed = update.phase == "running", update.saved_by(attempt)
        todo += [*updates.stop(state, update, gone=name), Replan(update.id)]
        updates.release_worker(state, update)
        # It counts as a failure, or a trainer that takes its machine down would go round the pool for ever.
        if lost and ran and not progressed:
            todo += updates.fail(state, update, f"worker {name} was lost while it trained", rest=False)
    _unenrol(state, worker)
    del state.workers[name]
    return todo


def _enrol(state: State, info: WorkerInfo) -> str:
    """Count the worker into its class, and return that name: the hardware's, numbered if several classes have it."""
    models = None if info.models is None else tuple(sorted(info.models))
    kind = info.hardware, models, info.until_s, info.id in state.drained, info.neighbours
    alike = (c for c in state.classes.values() if (c.hardware, c.models, c.until_s, c.drained, c.neighbours) == kind)
    if (workers := next(alike, None)) is None:
        names = (info.hardware.name if n == 1 else f"{info.hardware.name}#{n}" for n in count(1))
        name = next(name for name in names if name not in state.classes)
        workers = state.classes[name] = WorkerClass(name, *kind)
    workers.count += 1
    workers.sites[info.site] = workers.sites.get(info.site, 0) + 1
    return workers.name


def _unenrol(state: State, worker: Worker) -> None:
    workers, info = state.classes[worker.worker_class], worker.info
    if worker.reserved and (muster := state.updates[worker.reserved].muster):
        muster.workers.remove(info.id)
        worker.reserved = None
    for group in (workers.idle, workers.lent, workers.yielding, workers.hosts):
        group.pop(info.id, None)
    workers.count -= 1
    workers.sites[info.site] -= 1
    if not workers.sites[info.site]:
        del workers.sites[info.site]
    if not workers.count:
        del state.classes[workers.name]
