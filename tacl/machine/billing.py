"""Accounts for the rent of pools' workers, and divides it among the legs that ran on them.

Rent runs from the request for a worker until its end, and is shared equally among the legs on the worker. The first leg
also pays for the worker's start-up, unless the pool keeps workers up anyway. The rest is idle time. A worker that never
joins is not billed, since most of those only waited in a queue.
"""

from tacl.machine.state import Attempt, State


def unbilled_s(state: State, worker: str, now_s: float) -> float:
    """The seconds since a rented worker was last billed, or 0 if it has not joined."""
    return max(now_s - state.rentals[worker].billed_s, 0.0) if worker in state.workers else 0.0


def bill(state: State, worker: str) -> None:
    """Charge a rented worker's rent up to now. Call this before its legs or its price change."""
    if (rental := state.rentals.get(worker)) is None or worker not in state.workers:
        return
    pool, up_s = state.pools[rental.pool], unbilled_s(state, worker, state.now_s)
    amount, attempts = pool.policy.hourly_price * up_s / 3600, state.attempts_on(state.workers[worker])
    rental.billed_s = state.now_s
    pool.up_s += up_s
    pool.rent += amount
    pool.idle_j += pool.policy.idle_watts * up_s
    rental.rent += amount
    rental.idle_rent += 0.0 if attempts else amount
    for attempt in attempts:
        _charge(state, attempt, amount / len(attempts))


def admit(state: State, worker: str, attempt: Attempt) -> None:
    """Call this before an attempt starts on a worker. A rental's first attempt is charged for the start-up."""
    bill(state, worker)
    if (rental := state.rentals.get(worker)) and not rental.used:
        rental.used = True
        if not state.pools[rental.pool].policy.least:
            _charge(state, attempt, rental.idle_rent)
            rental.idle_rent = 0.0


def _charge(state: State, attempt: Attempt, amount: float) -> None:
    attempt.rent += amount
    state.tally_of(state.updates[attempt.leg.update]).rent += amount


def rent_of(state: State, attempt: Attempt, now_s: float) -> float:
    """The attempt's share of rent so far, including the time that has not been billed yet."""
    rent = attempt.rent
    for name in attempt.leg.workers:
        if name in state.rentals and (worker := state.workers.get(name)) and attempt.leg.attempt in worker.attempts:
            price = state.pools[state.rentals[name].pool].policy.hourly_price
            rent += price * unbilled_s(state, name, now_s) / 3600 / len(worker.attempts)
    return rent
