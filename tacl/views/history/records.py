"""The records of history. None refers to another, so the histories of consecutive periods can simply be joined."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from tacl.core.domain import Energy, Hardware, Params, Penalty, Tariff
from tacl.core.events import LegEnd
from tacl.core.tariff import splice

# The result that the worker reported, or: lost with its worker, stopped by the scheduler, or still running.
LegResult = Literal[LegEnd, "lost", "stopped", "running"]
SERVED = ("published", "candidate", "finished")
UNSERVED = ("failed", "rejected", "cancelled")


class LegRecord(Struct, omit_defaults=True, gc=False):
    """One leg. `request` is its update's first request, whose id stays the same when a restart changes the update's."""

    attempt: str
    update: str
    request: str
    model: str
    workers: tuple[str, ...]
    hardware: str
    start_s: float
    end_s: float
    result: LegResult
    # The epochs done before the leg, the epochs kept after it, and the update's total (None for a plain trainer).
    first_epoch: int
    last_epoch: int
    epochs: int | None
    samples: float
    energy: Energy
    why: str
    power_limit_w: float | None = None
    # The mean price of a kWh while the leg ran, and its unit. See `Tariff.unit`.
    price: float | None = None
    unit: str | None = None
    # The estimated saving against running each request separately on the fastest class. None without a profile.
    saved_j: float | None = None
    error: str = ""
    trial: bool = False
    # Whether the leg was guaranteed when it ended.
    guaranteed: bool = True
    # It ran at full speed beside another leg at some time.
    packed: bool = False
    # It was stopped or lost, and its worker's last report came afterwards.
    reported_later: bool = False
    # Its share of the rent of a pool's workers.
    rent: float = 0.0

    @property
    def key(self) -> object:
        return self.attempt, self.start_s


class RequestRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """One request. While it is open, `status` is its update's phase and `end_s` is None."""

    id: str
    model: str
    update: str
    status: str
    arrival_s: float
    due_s: float | None
    end_s: float | None
    late: bool
    cause: str = ""
    version: int | None = None
    reason: str = ""
    profile: str = ""
    samples: float = 0.0
    old_samples: float = 0.0
    epochs: int | None = None
    weight: float = 1.0
    penalty: Penalty = Penalty()
    alone: bool = False
    trial: bool = False
    workers: int = 1
    # Kept only for a request that failed, was rejected or was cancelled, so that `tacl retry` can repeat it.
    params: Params = {}

    @property
    def key(self) -> object:
        """A unique key. The id alone is not unique, since it may be used again a week after its request ended."""
        return self.id, self.arrival_s


class RentalRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """A pool's worker, from the request for it until its end, or until now."""

    id: str
    pool: str
    worker: str
    start_s: float
    end_s: float
    rent: float
    # The part of its rent that no leg has paid.
    idle_rent: float
    idle_watts: float
    # The mean price of a kWh during the rental, and its unit.
    price: float | None = None
    unit: str | None = None


class PeakWorkers(Struct, frozen=True):
    """The most standing workers of one hardware that were there at once."""

    hardware: Hardware
    workers: int


class Digest(Struct):
    """The records of all that ended in one part of the log, in order. `tariff` applies from `from_s` on."""

    from_s: float = 0.0
    legs: list[LegRecord] = []
    requests: list[RequestRecord] = []
    pool: dict[str, PeakWorkers] = {}
    tariff: Tariff = Tariff()
    rentals: list[RentalRecord] = []


def joined(digests: Iterable[Digest]) -> Digest:
    """Join digests, given oldest first. A record that a crash left in two of them is kept once."""
    legs: dict[object, LegRecord] = {}
    requests: dict[object, RequestRecord] = {}
    rentals: dict[str, RentalRecord] = {}
    whole: Digest | None = None
    for digest in digests:
        legs |= {leg.key: leg for leg in digest.legs}
        requests |= {request.key: request for request in digest.requests}
        rentals |= {rental.id: rental for rental in digest.rentals}
        whole = whole or Digest(digest.from_s, tariff=digest.tariff)
        whole.tariff = splice(whole.tariff, digest.tariff, digest.from_s)
        for name, peak in digest.pool.items():
            whole.pool[name] = max(peak, whole.pool.get(name, peak), key=lambda each: each.workers)
    whole = whole or Digest()
    whole.legs, whole.requests, whole.rentals = list(legs.values()), list(requests.values()), list(rentals.values())
    return whole
