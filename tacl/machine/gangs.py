"""An update that needs several workers reserves them as they come free, and starts only when it has them all.

In each class only the most urgent gang holds reservations, so no two ever wait for each other.
"""

from collections import Counter
from collections.abc import Iterable
from heapq import heappush
from math import inf

from tacl.core.instructions import Instruction, Replan
from tacl.estimates import outlook
from tacl.machine import legs, seating, sharing, updates
from tacl.machine.state import Muster, State, Update, Worker, WorkerClass

# Machines join one by one, so a gang is refused as too large only if the pool is still too small after this long.
POOL_GRACE_S = 300.0


def enlist(state: State, update: Update, workers: WorkerClass, power_limit_w: float | None) -> None:
    update.muster, update.sealed = Muster(workers.name, power_limit_w), True
    state.gangs.append(update.id)
    if state.now_s < (from_s := pressed_s(state, update, workers.name)) < inf:
        heappush(state.timers, (from_s, "review", update.id))


def pressed_s(state: State, update: Update, worker_class: str) -> float:
    """When half of its slack is gone."""
    if update.due_s == inf:
        return inf
    return (update.requests[0].arrival_s + update.due_s - outlook.run_s(state, update, worker_class)) / 2


def overtakes(state: State, update: Update, worker_class: str) -> bool:
    """A less urgent gang is gathering in that class."""
    others = map(state.updates.__getitem__, state.gangs)
    rivals = (each for each in others if each.muster and each.muster.worker_class == worker_class)
    return any(_urgency_s(state, update, worker_class) < _urgency_s(state, each, worker_class) for each in rivals)


def _urgency_s(state: State, update: Update, worker_class: str) -> float:
    """Its bound. One that it cannot meet any more counts as none, or it would make those behind it late too."""
    run_s = outlook.run_s(state, update, worker_class)
    end_s = state.now_s + (run_s if run_s < inf else 0.0)
    bounds_s = (request.due_s for request in update.requests if request.due_s >= end_s)
    return min(*bounds_s, inf, update.requests[0].arrival_s + outlook.PATIENCE_S)


def gather(state: State, entry_id: str) -> list[Instruction]:
    """Hand the free workers to the gangs whose turn it is, and launch those that are complete."""
    todo: list[Instruction] = []
    gangs = [(update, update.muster) for update in map(state.updates.__getitem__, state.gangs) if update.muster]
    gangs.sort(key=lambda gang: _urgency_s(state, gang[0], gang[1].worker_class))
    taken: set[str] = set()
    for update, muster in gangs:
        if not any(mode[:2] == (muster.worker_class, muster.power_limit_w) for mode in outlook.modes(state, update)):
            updates.leave_queue(state, update)
            todo.append(Replan(update.id))
            continue
        if muster.workers and (muster.worker_class in taken or not _has_site(state, update, muster)):
            seating.unreserve(state, muster)
            todo.append(Replan(update.id))
        taken.add(muster.worker_class)
    taken = set()
    for update, muster in gangs:
        if update.muster and muster.worker_class not in taken:
            todo += _reserve(state, update, muster)
            if len(muster.workers) < update.workers:
                taken.add(muster.worker_class)
            else:
                todo += _launch(state, update, muster, state.next_attempt(entry_id))
    return todo


def members(
    state: State, workers: WorkerClass, names: Iterable[str], size: int, site: str | None = None
) -> list[Worker]:
    """Those of them that could be in one gang of this size: of one site, and from the fullest machine first."""
    free = [worker for worker in map(state.workers.__getitem__, names) if workers.sites[worker.info.site] >= size]
    by_site, by_process = Counter(each.info.site for each in free), Counter(each.info.session for each in free)
    if site is None and free:
        site = by_site.most_common(1)[0][0]
    kin = (worker for worker in free if worker.info.site == site)
    return sorted(kin, key=lambda worker: (-min(by_process[worker.info.session], size), worker.info.session))


def on_size_checked(state: State, request_id: str) -> list[Instruction]:
    update = state.updates.get(state.requests.get(request_id, ""))
    if update is None or update.sealed:
        return []
    obstacles = {name: outlook.obstacle(state, update, workers) for name, workers in state.classes.items()}
    small = [f"{name} {why}" for name, why in obstacles.items() if why and why.startswith(outlook.TOO_FEW)]
    if not small or None in obstacles.values():
        return []
    way_out = 'lower "workers", add workers, or give those on several hosts an "address"'
    reason = state.models[update.model].error = f"its gang is larger than the pool: {'; '.join(small)}; {way_out}"
    return updates.end(state, update, "rejected", reason=reason)


def _has_site(state: State, update: Update, muster: Muster) -> bool:
    return state.classes[muster.worker_class].sites[state.workers[muster.workers[0]].info.site] >= update.workers


def _best_site(state: State, update: Update, muster: Muster, free: list[str]) -> str | None:
    """The one where it would have the most workers now; of equals, the one whose worker is listed first."""
    sites = state.classes[muster.worker_class].sites
    counts = Counter(state.workers[name].info.site for name in (*muster.workers, *free))
    large = (site for site in counts if sites[site] >= update.workers)
    return max(large, key=lambda site: min(counts[site], update.workers), default=None)


def _reserve(state: State, update: Update, muster: Muster) -> list[Instruction]:
    """The legs that it finds there go on as guests until it starts."""
    workers, todo = state.classes[muster.worker_class], list[Instruction]()
    urgent = state.now_s >= pressed_s(state, update, workers.name)
    yielding = [
        name for name in workers.yielding if sharing.can_yield(state, state.workers[name], update, urgent=urgent)
    ]
    site = _best_site(state, update, muster, [*workers.idle, *workers.lent, *yielding])
    if muster.workers and state.workers[muster.workers[0]].info.site != site:
        seating.unreserve(state, muster)
    for group in (workers.idle, workers.lent, yielding):
        for worker in members(state, workers, group, update.workers, site)[: update.workers - len(muster.workers)]:
            if worker.attempt and (holder := state.update_of(worker.attempt)).attempt:
                seating.reseat(state, holder.attempt, borrowed=True)
                todo.append(Replan(holder.id))
            worker.reserved = update.id
            muster.workers.append(worker.info.id)
            seating.refile(state, worker)
            todo.append(Replan(update.id))
    return todo


def _launch(state: State, update: Update, muster: Muster, attempt_id: str) -> list[Instruction]:
    names = sorted(muster.workers)
    updates.leave_queue(state, update)
    todo = [each for name in names for each in sharing.clear(state, state.workers[name], update)]
    return [
        *todo,
        *legs.begin(state, update, attempt_id, names, update.epochs, muster.power_limit_w),
        Replan(update.id),
    ]
