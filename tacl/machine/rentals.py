"""The workers that tacl starts from pools, from the planner's proposal until they are gone."""

from heapq import heappush

from msgspec.structs import replace

from tacl.core import recipes
from tacl.core.backoff import backoff_s
from tacl.core.domain import LARGEST, NEVER, Hardware, WorkerInfo
from tacl.core.events import (
    PoolLimited,
    RentalEnded,
    RentProposed,
    ReturnProposed,
    StartDelayed,
    WorkerJoined,
    WorkerLeft,
)
from tacl.core.instructions import Instruction, Notice, Replan, StartWorker, StopWorker
from tacl.core.pools import PoolPolicy
from tacl.estimates import predictions
from tacl.estimates.profiles import moving_average
from tacl.machine import applier, billing, membership
from tacl.machine.state import Pool, Rental, State

# The backoff after a failed start, during which the pool starts no further worker.
FIRST_PAUSE_S, LONGEST_PAUSE_S = 5.0, 600.0
# Each worker notices an edit in its own time, so one is replaced only after it has lagged behind for this long.
RELOAD_S = 10.0


def configure(state: State, policies: dict[str, PoolPolicy]) -> list[Instruction]:
    """Apply the config's pools. A pool that has been removed from the config stops its workers."""
    todo: list[Instruction] = []
    for name in sorted(state.pools.keys() - policies.keys()):
        for worker in [worker for worker, rental in state.rentals.items() if rental.pool == name]:
            todo += _end(state, worker, lost=False)
        del state.classes[membership.class_of_pool(state, name).name], state.pools[name]
    changed = {name for name, pool in state.pools.items() if pool.policy != policies[name]}
    for worker, rental in state.rentals.items():
        if rental.pool in changed:
            billing.bill(state, worker)
    for name, policy in policies.items():
        # Until a worker has joined, assume unlimited memory, so that no update rules the pool out.
        guess = policy.example or WorkerInfo(name, name, Hardware(name, policy.device, LARGEST), policy.models)
        if name not in state.pools:
            state.pools[name] = Pool(policy)
            membership.open_class(state, name, guess, drained=False, pool=name)
        pool, workers = state.pools[name], membership.class_of_pool(state, name)
        if name in changed:
            pool.policy, pool.failures, pool.retry_s = policy, 0, 0.0
        if not workers.count:
            workers.recipes = {}
        if name in changed and not workers.count:
            workers.example = guess
        elif name in changed or not workers.count:
            workers.example = replace(workers.example, models=policy.models)
        _replace_outdated_workers(state, name)
    return todo


def on_timer(state: State, name: str) -> list[Instruction]:
    """Reconsider a pool after a backoff, during an overdue start, or once it has been empty for a while."""
    if (pool := state.pools.get(name)) is None:
        return []
    if not (workers := membership.class_of_pool(state, name)).count:
        # Its next worker may have commands that its last one lacked, or newer recipes.
        workers.example, workers.recipes = replace(workers.example, models=pool.policy.models), {}
    if pool.delayed:
        _review_delay(state, name)
    _replace_outdated_workers(state, name)
    return [Replan(None)]


def on_rent_proposed(state: State, event: RentProposed, *, rental: str) -> list[Instruction]:
    if (known := state.rentals.get(event.worker)) and known.id == rental:
        return []
    if event.pool not in state.pools or event.worker in state.rentals or event.worker in state.workers:
        return applier.refuse(state, None, "no such pool or worker")
    if state.pools[event.pool].rented >= state.pools[event.pool].capacity(state.now_s):
        return applier.refuse(state, None, "pool is full")
    state.rentals[event.worker] = Rental(rental, event.pool, state.now_s, billed_s=state.now_s)
    state.pools[event.pool].rented += 1
    return [StartWorker(event.pool, event.worker, rental), Replan(None)]


def on_return_proposed(state: State, event: ReturnProposed) -> list[Instruction]:
    worker = state.workers.get(event.worker)
    if event.worker not in state.rentals or (worker and worker.attempts):
        return applier.refuse(state, None, "not idle")
    name = state.rentals[event.worker].pool
    given_up = _fail(state, name, state.pools[name].waits_for) if state.pools[name].delayed == event.worker else []
    return given_up + _end(state, event.worker, lost=False)


def on_worker_joined(state: State, event: WorkerJoined) -> list[Instruction]:
    info, rental = event.worker, state.rentals.get(event.worker.id)
    if info.rental != (rental.id if rental else ""):
        # Either its rental has ended or was lost with Redis, or it is a standing worker that uses a rented worker's
        # name.
        return [StopWorker(info.id, info.rental)] if info.rental else []
    is_first = rental is not None and not membership.class_of_pool(state, rental.pool).count
    if rental and info.id not in state.workers:
        pool = state.pools[rental.pool]
        pool.boot_s = moving_average(pool.boot_s, state.now_s - rental.started_s)
        pool.failures, pool.error, pool.starts = 0, "", pool.starts + 1
        if pool.delayed == info.id:
            pool.delayed = pool.waits_for = ""
    todo = membership.join(state, info)
    if rental:
        _replace_outdated_workers(state, rental.pool)
    for update in state.updates.values() if is_first else ():
        # An update that ran out of memory may have waited for this pool, which turns out to be no larger.
        if update.too_small_gb and not predictions.modes(state, update):
            update.too_small_gb = 0.0
    return todo


def on_worker_left(state: State, event: WorkerLeft) -> list[Instruction]:
    worker = state.workers.get(event.worker)
    if worker is None or worker.info.session != event.session:
        return []
    if rental := state.rentals.get(event.worker):
        pool = state.pools[rental.pool]
        lost = event.lost and not pool.policy.spot
        pool.preemptions += not lost and event.worker not in state.drained
        return _end(state, event.worker, lost=lost)
    return [*membership.remove(state, worker, lost=event.lost), Replan(None)]


def on_rental_ended(state: State, event: RentalEnded) -> list[Instruction]:
    rental = state.rentals.get(event.worker)
    if rental is None or rental.id != event.rental:
        return []
    todo, pool = list[Instruction](), state.pools[rental.pool]
    pool.preemptions += event.preempted and event.worker in state.workers
    if event.worker not in state.workers and not event.preempted:
        todo = _fail(state, rental.pool, event.error or "its worker ended before it had joined")
    return todo + _end(state, event.worker, lost=not (event.preempted or pool.policy.spot))


def on_start_delayed(state: State, event: StartDelayed) -> list[Instruction]:
    rental = state.rentals.get(event.worker)
    if rental is None or rental.id != event.rental or event.worker in state.workers:
        return []
    pool = state.pools[rental.pool]
    if (pool.delayed, pool.waits_for) == (event.worker, event.reason):
        return []
    is_news, pool.delayed, pool.waits_for = not pool.delayed, event.worker, event.reason
    if is_news:
        _review_delay(state, rental.pool)
    return [*[Notice("worker is slow to start", "", event.worker, event.reason)] * is_news, Replan(None)]


def on_pool_limited(state: State, event: PoolLimited) -> list[Instruction]:
    pool = state.pools.get(event.pool)
    if pool is None or pool.limit == event.workers:
        return []
    before, pool.limit = pool.capacity(state.now_s), event.workers
    if pool.capacity(state.now_s) > before:
        pool.grown_s = state.now_s
    return [Replan(None)]


def _fail(state: State, name: str, error: str) -> list[Instruction]:
    """Record that a worker of the pool could not start, and back off."""
    pool = state.pools[name]
    pool.error, pool.failed_starts = error, pool.failed_starts + 1
    if pool.retry_s > state.now_s:
        return []  # Starts that fail together count as one failure.
    # Back off for long enough that another pool can start a worker for the waiting work.
    elsewhere_s = max((each.expected_boot_s for each in state.pools.values() if each is not pool), default=0.0)
    pause_s = backoff_s(pool.failures + 1, max(FIRST_PAUSE_S, 2 * elsewhere_s), LONGEST_PAUSE_S)
    pool.retry_s, pool.failures = state.now_s + pause_s, pool.failures + 1
    heappush(state.timers, (pool.retry_s, "pool", name))
    return [Notice("worker cannot start", "", name, error)]


def _replace_outdated_workers(state: State, name: str) -> None:
    """Retire the workers whose old recipe keeps a model from the pool, once that has lasted.

    If all workers differ, their image is probably old too. They are then replaced seldom, and only for a model that
    has an update which can run nowhere.
    """
    pool, workers = state.pools[name], membership.class_of_pool(state, name)
    is_due, pause_s, old = pool.replace_s is not None and state.now_s >= pool.replace_s, NEVER, set[tuple[str, str]]()
    for model, counts in workers.recipes.items() if workers.count else ():
        if model not in state.models or model not in (pool.policy.models or (model,)):
            continue
        if differing := [each for each in counts if recipes.difference(each, state.models[model].policy.recipe)]:
            others_match = len(differing) < len(counts)
            pause_s = min(pause_s, RELOAD_S if others_match else LONGEST_PAUSE_S)
            if is_due and (others_match or _is_stuck(state, model)):
                old.update((model, each) for each in differing)
    for worker in [each for each in state.workers.values() if each.worker_class == workers.name] if old else ():
        if not old.isdisjoint(zip(worker.info.models or (), worker.info.recipes, strict=False)):
            membership.retire(state, worker)
    if pause_s == NEVER:
        pool.replace_s = None
    elif is_due or pool.replace_s is None or state.now_s + pause_s < pool.replace_s:
        pool.replace_s = state.now_s + pause_s
        heappush(state.timers, (pool.replace_s, "pool", name))


def _is_stuck(state: State, model: str) -> bool:
    """Whether the model's next update waits, and no class can run it."""
    updates = (state.updates[each] for each in state.models[model].lane[:1] if not state.models[model].paused)
    return any(update.phase == "waiting" and not predictions.modes(state, update) for update in updates)


def _review_delay(state: State, name: str) -> None:
    """Set a timer to replan during an overdue start, because the waiting updates' slack runs out without any event."""
    waited_s = state.now_s - state.rentals[state.pools[name].delayed].started_s
    heappush(state.timers, (state.now_s + min(max(waited_s / 10, 1.0), 30.0), "pool", name))


def _end(state: State, name: str, *, lost: bool) -> list[Instruction]:
    """End the rental of the worker `name`, whether or not it has joined."""
    rental, todo = state.rentals[name], list[Instruction]()
    pool = state.pools[rental.pool]
    if name in state.workers:
        billing.bill(state, name)
        todo = membership.remove(state, state.workers[name], lost=lost)
        workers = membership.class_of_pool(state, rental.pool)
        own, served = workers.example.models, state.models if pool.policy.models is None else pool.policy.models
        differs = not workers.count and any(state.recipe_difference(workers, model) for model in workers.recipes)
        if not workers.count and (differs or (own is not None and not set(own).issuperset(served))):
            heappush(state.timers, (state.now_s + LONGEST_PAUSE_S, "pool", rental.pool))
    elif (waited_s := state.now_s - rental.started_s) > pool.expected_boot_s and pool.delayed:
        pool.boot_s = moving_average(pool.boot_s, waited_s)  # It would have taken at least that long.
    if pool.delayed == name:
        pool.delayed = pool.waits_for = ""
    del state.rentals[name]
    pool.rented -= 1
    return [*todo, StopWorker(name, rental.id), Replan(None)]
