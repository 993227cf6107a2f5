"""Adds and removes workers, and groups them into classes."""

from itertools import count

from msgspec.structs import replace

from tacl.core.domain import WorkerInfo
from tacl.core.events import Drained
from tacl.core.instructions import Instruction, Replan
from tacl.machine import occupancy, reports, updates
from tacl.machine.state import State, Worker, WorkerClass


def join(state: State, info: WorkerInfo) -> list[Instruction]:
    """Add a worker, or take in its new description. A worker that restarted is first removed as lost."""
    todo: list[Instruction] = []
    if known := state.workers.get(info.id):
        if known.info == info:
            return []
        if known.info.session == info.session and known.info.hardware == info.hardware:
            return _reclassify(state, known, info)
        todo = remove(state, known, lost=True)
    state.workers[info.id] = Worker(info, _add_to_class(state, info))
    occupancy.note_idleness(state, state.workers[info.id])
    return [*todo, Replan(None)]


def on_drained(state: State, event: Drained) -> list[Instruction]:
    if event.drained == (event.worker in state.drained):
        return []
    if event.drained:
        state.drained[event.worker] = None
    else:
        del state.drained[event.worker]
    worker = state.workers.get(event.worker)
    return _reclassify(state, worker, worker.info) if worker else []


def retire(state: State, worker: Worker) -> None:
    """Drain a pool's worker for the rest of its rental. It is stopped once it is idle."""
    state.rentals[worker.info.id].outdated = True
    _reclassify(state, worker, worker.info)


def _reclassify(state: State, worker: Worker, info: WorkerInfo) -> list[Instruction]:
    """Move a worker to the class that matches its new description or drain state. Its running legs continue."""
    former, has_new_recipes = worker.worker_class, info.recipes != worker.info.recipes
    _remove_from_class(state, worker)
    worker.info, worker.worker_class = info, _add_to_class(state, info)
    if has_new_recipes and former not in state.classes and worker.worker_class.startswith(f"{former}#"):
        _rename_class(state, worker.worker_class, former)
    occupancy.note_idleness(state, worker)
    for attempt in state.attempts_on(worker):
        attempt.worker_class = state.workers[attempt.leg.workers[0]].worker_class
    return [Replan(None)]


def _rename_class(state: State, name: str, new_name: str) -> None:
    """Rename a class.

    Workers load an edited recipe one by one, and when the last has, their class gets its old name.
    """
    workers = state.classes[new_name] = state.classes.pop(name)
    workers.name = new_name
    for worker in [each for each in state.workers.values() if each.worker_class == name]:
        worker.worker_class = new_name
        for attempt in state.attempts_on(worker):
            attempt.worker_class = new_name


def remove(state: State, worker: Worker, *, lost: bool) -> list[Instruction]:
    """Remove a worker, and requeue its legs. If it was `lost`, each leg that had saved no checkpoint has failed."""
    todo: list[Instruction] = []
    name = worker.info.id
    for attempt in state.attempts_on(worker):
        update = state.updates[attempt.leg.update]
        if attempt.closing:
            todo += reports.conclude(state, update, attempt, attempt.closing, gone=name)
            continue
        if attempt.leg.workers.index(name) in attempt.ended:
            continue  # This gang member has finished its part, and the first rank is still saving.
        ran, progressed = update.phase == "running", update.saved_by(attempt)
        todo += [*updates.stop(state, update, gone=name), Replan(update.id)]
        updates.release_worker(state, update)
        if lost and ran and update.left_j is not None:
            reason = f"worker {name} was lost, so it is not known how much of its budget is left"
            todo += updates.end(state, update, "cancelled", reason=reason)
            continue
        if not (lost and ran and not progressed):
            continue
        # Count a failure, or a trainer that crashes its machine would be retried for ever. If several legs shared the
        # worker, the culprit is unknown, so each first gets a try on a worker of its own.
        if attempt.has_shared and not update.exclusive:
            update.exclusive = True
        else:
            todo += updates.fail(state, update, f"worker {name} was lost while it trained", back_off=False)
    _remove_from_class(state, worker)
    del state.workers[name]
    return todo


def open_class(state: State, name: str, example: WorkerInfo, *, drained: bool, pool: str | None) -> WorkerClass:
    """Create an empty class. If the name is taken, it gets a number, as in "a100#2"."""
    names = (name if n == 1 else f"{name}#{n}" for n in count(1))
    free = next(each for each in names if each not in state.classes)
    workers = state.classes[free] = WorkerClass(free, example, drained, pool)
    return workers


def class_of_pool(state: State, pool: str) -> WorkerClass:
    return next(each for each in state.classes.values() if each.pool == pool)


def _class_key(info: WorkerInfo) -> tuple[object, ...]:
    """Standing workers with equal keys belong to one class."""
    return info.hardware, None if info.models is None else set(info.models), info.neighbours, info.recipes


def _count_recipes(workers: WorkerClass, info: WorkerInfo, change: int) -> None:
    for model, recipe in zip(info.models or (), info.recipes, strict=False):
        counts = workers.recipes.setdefault(model, {})
        counts[recipe] = counts.get(recipe, 0) + change
        if not counts[recipe]:
            del counts[recipe]


def _add_to_class(state: State, info: WorkerInfo) -> str:
    """Add a worker to the class that it belongs to, creating that if needed. Returns the class's name."""
    rental = state.rentals.get(info.id)
    drained = info.id in state.drained or (rental is not None and rental.outdated)
    if rental and not drained:
        workers = class_of_pool(state, rental.pool)
        served, own = state.pools[rental.pool].policy.models, info.models
        models = own if served is None else tuple(each for each in served if own is None or each in own)
        workers.example = replace(workers.example if workers.count else info, models=models)
    else:
        standing = (each for each in state.classes.values() if each.pool is None and each.drained == drained)
        alike = next((each for each in standing if _class_key(each.example) == _class_key(info)), None)
        workers = alike or open_class(state, info.hardware.name, info, drained=drained, pool=None)
    if not workers.count:
        workers.recipes = {}
    workers.count += 1
    _count_recipes(workers, info, 1)
    workers.sites[info.site] = workers.sites.get(info.site, 0) + 1
    if info.until_s is not None:
        workers.leaving[info.id] = info.until_s
    _note_last_departure(workers)
    return workers.name


def _remove_from_class(state: State, worker: Worker) -> None:
    workers, info = state.classes[worker.worker_class], worker.info
    workers.idle.pop(info.id, None)
    workers.leaving.pop(info.id, None)
    workers.count -= 1
    if workers.count:  # An empty pool remembers the recipes of its last worker.
        _count_recipes(workers, info, -1)
    workers.sites[info.site] -= 1
    if not workers.sites[info.site]:
        del workers.sites[info.site]
    _note_last_departure(workers)
    if not workers.count and workers.pool is None:
        del state.classes[workers.name]


def _note_last_departure(workers: WorkerClass) -> None:
    all_leave = workers.pool is None and 0 < workers.count == len(workers.leaving)
    workers.until_s = max(workers.leaving.values()) if all_leave else None
