"""The status of each pool: how many workers are up, what it has cost, and why a worker cannot start."""

from collections import defaultdict

from msgspec import Struct

from tacl.core.domain import CARBON
from tacl.machine.billing import unbilled_s
from tacl.machine.state import State


class PoolView(Struct):
    """The totals are since the log began, idle time included. `idle_j` is estimated from the pool's `idle_watts`."""

    name: str
    up: int
    starting: int
    most: int
    hourly_price: float
    # How long its recent starts took, once one has been timed.
    boot_s: float | None
    up_s: float
    rent: float
    idle_j: float
    starts: int
    failed_starts: int
    preemptions: int
    # Why the pool cannot supply a worker, worded to follow its name, and when it will try again.
    trouble: str = ""
    retry_s: float | None = None
    currency: str | None = None


def currency_of(state: State) -> str | None:
    """The currency of rent, which is the tariff's unless the tariff counts carbon."""
    return None if state.tariff.unit == CARBON else state.tariff.unit


def pool_views(state: State, now_s: float) -> list[PoolView]:
    up, open_s = defaultdict[str, int](int), defaultdict[str, float](float)
    for worker, rental in state.rentals.items():
        up[rental.pool] += worker in state.workers
        open_s[rental.pool] += unbilled_s(state, worker, now_s)
    return [
        PoolView(
            name=name,
            up=up[name],
            starting=pool.rented - up[name],
            most=pool.policy.most,
            hourly_price=pool.policy.hourly_price,
            boot_s=pool.boot_s,
            up_s=pool.up_s + open_s[name],
            rent=pool.rent + pool.policy.hourly_price * open_s[name] / 3600,
            idle_j=pool.idle_j + pool.policy.idle_watts * open_s[name],
            starts=pool.starts,
            failed_starts=pool.failed_starts,
            preemptions=pool.preemptions,
            trouble=pool.trouble,
            retry_s=pool.retry_s if pool.retry_s > now_s else None,
            currency=currency_of(state),
        )
        for name, pool in state.pools.items()
    ]
