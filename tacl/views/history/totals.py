"""Energy, cost, rent, carbon and bounds, added up. What is not known stays None."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import isnan
from typing import NamedTuple

from msgspec import Struct, field

from tacl.core.domain import CARBON, SCORING_PREFIX, Energy, Tariff
from tacl.core.tariff import mean_price
from tacl.views.history.records import SERVED, LegRecord, RentalRecord, RequestRecord

J_PER_KWH = 3.6e6


class Rates(NamedTuple):
    """Prices that override the tariff that a leg ran under. Without `cost`, only legs priced in `currency` count."""

    cost: Tariff | None = None
    carbon: Tariff | None = None
    currency: str | None = None


class Priced(Struct):
    """An amount of money or carbon, and how much energy had a known price and so is included in it."""

    amount: float | None = None
    covered_j: float = 0.0

    def add(self, price: float | None, joules: float) -> None:
        if price is not None and joules:
            self.amount = (self.amount or 0.0) + price * joules / J_PER_KWH
            self.covered_j += joules

    def merge(self, other: "Priced") -> None:
        if other.amount is not None:
            self.add(other.amount * J_PER_KWH / other.covered_j, other.covered_j)


class Totals(Struct):
    """Sums for one period and model. A request counts when it ends, but an open, late one counts as a missed bound."""

    requests: int = 0
    published: int = 0
    # Failed or rejected.
    failed: int = 0
    bounds: int = 0
    bounds_met: int = 0
    busy_s: float = 0.0
    # The part of `busy_s` in legs that were packed with others.
    packed_s: float = 0.0
    measured_j: float = 0.0
    estimated_j: float = 0.0
    # The part of the energy that went into tuning trials, which are not counted as requests.
    tuning_j: float = 0.0
    # The part of the energy that went into scoring versions on new data.
    scoring_j: float = 0.0
    # Legs that were lost or stopped, and whose last joules were never reported.
    cut_short: int = 0
    cost: Priced = field(default_factory=Priced)
    carbon: Priced = field(default_factory=Priced)
    saved_j: float | None = None
    rent: float = 0.0
    # The rent that no leg was charged for, and the part of `estimated_j` that is the idle draw of pools' workers.
    idle_rent: float = 0.0
    idle_j: float = 0.0

    @property
    def energy(self) -> Energy | None:
        """The total energy, or None if legs ran and none of them reported any."""
        return (
            Energy(self.measured_j, self.estimated_j)
            if self.measured_j or self.estimated_j or not self.busy_s
            else None
        )

    def coverage(self, priced: Priced) -> float:
        total_j = self.measured_j + self.estimated_j
        return min(priced.covered_j / total_j, 1.0) if total_j else 0.0

    def add_request(self, request: RequestRecord) -> None:
        served = request.status in SERVED
        self.requests += request.end_s is not None
        self.published += request.status == "published"
        self.failed += request.status in ("failed", "rejected")
        if request.late or (request.due_s is not None and request.end_s is not None and request.status != "cancelled"):
            self.bounds += 1
            self.bounds_met += served and not request.late

    def add_leg(self, leg: LegRecord, share: float, cost: float | None, carbon: float | None) -> None:
        self.busy_s += share * (leg.end_s - leg.start_s)
        self.packed_s += share * (leg.end_s - leg.start_s) * leg.packed
        self.measured_j += share * leg.energy.measured_j
        self.estimated_j += share * leg.energy.estimated_j
        is_scoring = leg.update.startswith(SCORING_PREFIX)
        self.tuning_j += share * leg.energy.total_j * (leg.trial and not is_scoring)
        self.scoring_j += share * leg.energy.total_j * is_scoring
        self.cost.add(cost, share * leg.energy.total_j)
        self.carbon.add(carbon, share * leg.energy.total_j)
        if leg.saved_j is not None:
            self.saved_j = (self.saved_j or 0.0) + share * leg.saved_j
        self.rent += share * leg.rent

    def add_rental(self, rental: RentalRecord, share: float, cost: float | None, carbon: float | None) -> None:
        joules = share * rental.idle_watts * (rental.end_s - rental.start_s)
        self.estimated_j += joules
        self.idle_j += joules
        self.cost.add(cost, joules)
        self.carbon.add(carbon, joules)
        self.rent += share * rental.idle_rent
        self.idle_rent += share * rental.idle_rent


def add_up(
    legs: Iterable[LegRecord],
    requests: Iterable[RequestRecord],
    rates: Rates,
    edges_s: Sequence[float],
    rentals: Iterable[RentalRecord] = (),
) -> dict[tuple[int, str], Totals]:
    """Totals by period number and model.

    Period n runs from edge n to the next, and a leg is divided among periods by time.
    A pool's idle rent and idle energy appear under the name "(pool NAME)", which no model can have.
    """
    totals: defaultdict[tuple[int, str], Totals] = defaultdict(Totals)
    periods = len(edges_s) - 1
    for request in requests:
        at_s = request.end_s if request.end_s is not None else request.due_s if request.late else None
        if at_s is not None and not request.trial and 0 <= (period := bisect_right(edges_s, at_s) - 1) < periods:
            totals[period, request.model].add_request(request)
    for leg in legs:
        for period, span_s, share, is_last in _shared_out(leg, edges_s):
            total = totals[period, leg.model]
            total.add_leg(leg, share, *_prices(leg, span_s, rates))
            total.cut_short += is_last and leg.result in ("lost", "stopped") and not leg.reported_later
    for rental in rentals:
        for period, span_s, share, _ in _shared_out(rental, edges_s):
            totals[period, f"(pool {rental.pool})"].add_rental(rental, share, *_prices(rental, span_s, rates))
    return dict(totals)


def _shared_out(
    record: LegRecord | RentalRecord, edges_s: Sequence[float]
) -> Iterator[tuple[int, tuple[float, float], float, bool]]:
    """For each period that the record overlaps: its number, the overlap, that as a fraction, and if it is the last."""
    first = bisect_right(edges_s, record.start_s) - 1
    last = max(bisect_left(edges_s, record.end_s) - 1, first)
    for period in range(max(first, 0), min(last + 1, len(edges_s) - 1)):
        span_s = max(record.start_s, edges_s[period]), min(record.end_s, edges_s[period + 1])
        share = (span_s[1] - span_s[0]) / (record.end_s - record.start_s) if first < last else 1.0
        yield period, span_s, share, period == last


def summed(parts: Iterable[Totals]) -> Totals:
    whole = Totals()
    for part in parts:
        for name in Totals.__struct_fields__:
            own, other = getattr(whole, name), getattr(part, name)
            if isinstance(own, Priced):
                own.merge(other)
            elif other is not None:
                setattr(whole, name, (own or 0) + other)
    return whole


def _prices(
    record: LegRecord | RentalRecord, span_s: tuple[float, float], rates: Rates
) -> tuple[float | None, float | None]:
    """The mean price of a kWh during the span, in money and in carbon. None where that is not known."""

    def price(given: Tariff | None, unit: str | None) -> float | None:
        if given is None:
            return record.price if record.unit == unit else None
        return None if isnan(mean := mean_price(given, *span_s)) else mean

    return price(rates.cost, rates.currency), price(rates.carbon, CARBON)
