"""The workers that tacl starts from pools, from the planner's proposal until they are gone."""

from heapq import heappush

from msgspec.structs import replace

from tacl.core.domain import LARGEST, Hardware, WorkerInfo
from tacl.core.events import PoolLimited, RentalEnded, RentProposed, ReturnProposed, WorkerJoined, WorkerLeft
from tacl.core.instructions import Instruction, Notice, Replan, StartWorker, StopWorker
from tacl.core.pools import PoolPolicy
from tacl.estimates.profiles import follow
from tacl.machine import applier
from tacl.machine import pool as members
from tacl.machine.state import Pool, Rental, State

# After a start has failed, the pool starts no further worker for so long. It doubles with each failure in a row.
FIRST_PAUSE_S, LONGEST_PAUSE_S = 5.0, 600.0


def configure(state: State, policies: dict[str, PoolPolicy]) -> list[Instruction]:
    """A pool that is taken out of the config stops its workers."""
    todo: list[Instruction] = []
    for name in sorted(state.pools.keys() - policies.keys()):
        for worker in [worker for worker, rental in state.rentals.items() if rental.pool == name]:
            todo += _end(state, worker, lost=False)
        del state.classes[members.class_of_pool(state, name).name], state.pools[name]
    for name, policy in policies.items():
        # Until one of its workers has joined, nothing rules the pool out for being too small.
        guess = policy.example or WorkerInfo(name, name, Hardware(name, policy.device, LARGEST), policy.models)
        if name not in state.pools:
            state.pools[name] = Pool(policy)
            members.open_class(state, name, guess, drained=False, pool=name)
        elif state.pools[name].policy != policy:
            state.pools[name].policy, workers = policy, members.class_of_pool(state, name)
            if not workers.count:
                same_device = workers.hardware.device == policy.device
                workers.example = replace(workers.example, models=policy.models) if same_device else guess
    return todo


def on_rent_proposed(state: State, event: RentProposed, *, rental: str) -> list[Instruction]:
    if (known := state.rentals.get(event.worker)) and known.id == rental:
        return []
    if event.pool not in state.pools or event.worker in state.rentals or event.worker in state.workers:
        return applier.refuse(state, None, "no such pool or worker")
    if state.pools[event.pool].rented >= state.pools[event.pool].capacity(state.now_s):
        return applier.refuse(state, None, "pool is full")
    state.rentals[event.worker] = Rental(rental, event.pool, state.now_s)
    state.pools[event.pool].rented += 1
    return [StartWorker(event.pool, event.worker, rental), Replan(None)]


def on_return_proposed(state: State, event: ReturnProposed) -> list[Instruction]:
    worker = state.workers.get(event.worker)
    if event.worker not in state.rentals or (worker and worker.attempts):
        return applier.refuse(state, None, "not idle")
    return _end(state, event.worker, lost=False)


def on_worker_joined(state: State, event: WorkerJoined) -> list[Instruction]:
    info, rental = event.worker, state.rentals.get(event.worker.id)
    if info.rental != (rental.id if rental else ""):
        # Its rental is over or was lost with Redis; or it stands alone, and has the name of a pool's worker.
        return [StopWorker(info.id, info.rental)] if info.rental else []
    if rental and info.id not in state.workers:
        pool = state.pools[rental.pool]
        pool.boot_s = follow(pool.boot_s, state.now_s - rental.started_s)
        pool.failures, pool.error = 0, ""
    return members.join(state, info)


def on_worker_left(state: State, event: WorkerLeft) -> list[Instruction]:
    worker = state.workers.get(event.worker)
    if worker is None or worker.info.session != event.session:
        return []
    if rental := state.rentals.get(event.worker):
        return _end(state, event.worker, lost=event.lost and not state.pools[rental.pool].policy.spot)
    return [*members.remove(state, worker, lost=event.lost), Replan(None)]


def on_rental_ended(state: State, event: RentalEnded) -> list[Instruction]:
    rental = state.rentals.get(event.worker)
    if rental is None or rental.id != event.rental:
        return []
    todo: list[Instruction] = []
    if event.worker not in state.workers and not event.preempted:
        pool = state.pools[rental.pool]
        pool.error = event.error or "its worker ended before it had joined"
        if pool.retry_s <= state.now_s:  # Starts that fail together count as one failure.
            pool.retry_s = state.now_s + min(FIRST_PAUSE_S * 2.0 ** min(pool.failures, 20), LONGEST_PAUSE_S)
            pool.failures += 1
            heappush(state.timers, (pool.retry_s, "pool", rental.pool))
            todo.append(Notice("worker cannot start", "", rental.pool, pool.error))
    return todo + _end(state, event.worker, lost=not event.preempted)


def on_pool_limited(state: State, event: PoolLimited) -> list[Instruction]:
    pool = state.pools.get(event.pool)
    if pool is None or pool.limit == event.workers:
        return []
    before, pool.limit = pool.capacity(state.now_s), event.workers
    if pool.capacity(state.now_s) > before:
        pool.grown_s = state.now_s
    return [Replan(None)]


def _end(state: State, name: str, *, lost: bool) -> list[Instruction]:
    todo = members.remove(state, state.workers[name], lost=lost) if name in state.workers else []
    rental = state.rentals.pop(name)
    pool, up_s = state.pools[rental.pool], state.now_s - rental.started_s
    pool.rented -= 1
    pool.up_s += up_s
    pool.rent += pool.policy.hourly_price * up_s / 3600
    return [*todo, StopWorker(name, rental.id), Replan(None)]
