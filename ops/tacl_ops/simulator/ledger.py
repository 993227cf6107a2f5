"""The ledger of a simulated run, which says which legs ran where, and the figures that follow from it."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from msgspec import Struct

from tacl.machine.state import BOUND_SLACK_S
from tacl_ops.simulator.folder import write_rows
from tacl_ops.simulator.scenario import RequestRow, Scenario

PLAIN_COLUMNS, ALL_COLUMNS = 6, 9


class LedgerRow(Struct):
    """An unbroken run on one worker at one power limit. `requests` is their ids, joined by "+"."""

    requests: str
    worker: str
    power_limit_w: float | None
    start_s: float
    end_s: float
    epochs: int
    # Only for legs that share a worker or form a gang: the seconds lost to sharing, its kind at its end, and its rank.
    held_s: float = 0.0
    guaranteed: bool = True
    rank: int = 0
    # The joules that packing saved it, since a worker draws its awake watts once for all its legs.
    spared_j: float = 0.0

    @property
    def speed(self) -> float:
        return 1 - self.held_s / (self.end_s - self.start_s) if self.held_s else 1.0


class Uptime(Struct):
    """One stretch for which a worker that is started and stopped was up, booting included."""

    worker: str
    start_s: float
    end_s: float


class SimulationLedger(list[LedgerRow]):
    """A run's legs, and its workers' uptime."""

    def __init__(self, rows: Iterable[LedgerRow] = ()) -> None:
        super().__init__(rows)
        self.uptime: list[Uptime] = []


class Figures(Struct, frozen=True):
    """A run's results. Energy is above idle, except on workers that are started and stopped.

    `bill` is `energy_cost` plus `rent`, and `cost` is that plus the weighted penalties.
    """

    requests: int
    updates: int
    late: int
    late_share: float
    worst_late_s: float
    mean_latency_s: float
    kwh: float
    wh_per_request: float
    # None where no energy was used.
    on_time_per_kwh: float | None
    energy_cost: float
    rent: float
    bill: float
    cost: float
    legs_per_update: float


def write_ledger(path: Path, ledger: SimulationLedger) -> None:
    """Write the legs to `path`, and any uptime to uptime.csv beside it."""
    plain = all(row.guaranteed and not (row.held_s or row.rank) for row in ledger)
    write_rows(path, LedgerRow, sorted(ledger, key=lambda row: row.start_s), PLAIN_COLUMNS if plain else ALL_COLUMNS)
    if ledger.uptime:
        write_rows(path.with_name("uptime.csv"), Uptime, ledger.uptime)
    else:
        path.with_name("uptime.csv").unlink(missing_ok=True)


def leg_watts(scenario: Scenario, row: LedgerRow) -> float:
    profile = scenario.requests[row.requests.partition("+")[0]].profile
    worker_class = scenario.workers[row.worker].hardware.name
    alone_w = scenario.watts_above_idle(scenario.profiles[profile, worker_class, row.power_limit_w])
    return row.speed * alone_w - (row.spared_j / (row.end_s - row.start_s) if row.spared_j else 0.0)


def draws(scenario: Scenario, ledger: SimulationLedger) -> list[tuple[float, float, float]]:
    """The start, end and kilowatts of each leg, and of the idle power of each worker that is started and stopped."""
    kinds = (scenario.classes[scenario.workers[each.worker].hardware.name] for each in ledger.uptime)
    idle = [(each.start_s, each.end_s, kind.idle_watts / 1000) for each, kind in zip(ledger.uptime, kinds, strict=True)]
    return [(row.start_s, row.end_s, leg_watts(scenario, row) / 1000) for row in ledger] + idle


def ends_s(ledger: list[LedgerRow]) -> dict[str, float]:
    """When each request was served."""
    last = {row.requests: row.end_s for row in sorted(ledger, key=lambda row: row.end_s)}
    return {request: end_s for names, end_s in last.items() for request in names.split("+")}


def late_requests(scenario: Scenario, ledger: list[LedgerRow]) -> list[tuple[RequestRow, float]]:
    """The requests that missed their bounds, each with its lateness in seconds."""
    served = ((scenario.requests[name], end_s) for name, end_s in ends_s(ledger).items())
    return [(request, end_s - request.due_s) for request, end_s in served if end_s > request.due_s + BOUND_SLACK_S]


def measure(scenario: Scenario, ledger: SimulationLedger) -> Figures:
    up = [(scenario.classes[scenario.workers[each.worker].hardware.name], each) for each in ledger.uptime]
    from_s, to_s, kw = np.array(draws(scenario, ledger)).T
    rent = sum((kind.hourly_price * (each.end_s - each.start_s) / 3600 for kind, each in up), 0.0)
    kwh = float(kw @ (to_s - from_s)) / 3600
    edges_s = np.array([*scenario.tariff.starts_s, max(scenario.tariff.starts_s[-1], to_s.max()) + 1])
    priced_s = np.append(0, np.cumsum(np.diff(edges_s) * scenario.tariff.prices))
    energy_cost = float(kw @ (np.interp(to_s, edges_s, priced_s) - np.interp(from_s, edges_s, priced_s))) / 3600
    served = [(scenario.requests[name], end_s) for name, end_s in ends_s(ledger).items()]
    late = late_requests(scenario, ledger)
    count, updates = len(served), len({row.requests for row in ledger})
    return Figures(
        requests=count,
        updates=updates,
        late=len(late),
        late_share=len(late) / count,
        worst_late_s=max((over_s for _, over_s in late), default=0.0),
        mean_latency_s=sum(end_s - request.arrival_s for request, end_s in served) / count,
        kwh=kwh,
        wh_per_request=1000 * kwh / count,
        on_time_per_kwh=(count - len(late)) / kwh if kwh else None,
        energy_cost=energy_cost,
        rent=rent,
        bill=energy_cost + rent,
        cost=energy_cost + rent + sum(request.weight * _penalty(scenario, request, over_s) for request, over_s in late),
        legs_per_update=sum(not row.rank for row in ledger) / updates,
    )


# What a miss under the indicator penalty adds to the reported cost, and where the exponential one stops growing.
PROHIBITIVE, LARGEST_EXPONENT = 1e6, 200.0


def _penalty(scenario: Scenario, request: RequestRow, over_s: float) -> float:
    penalty = scenario.penalty(request)
    match penalty.kind:
        case "default":
            return scenario.settings.miss_cost + scenario.settings.late_cost_per_hour * over_s / 3600
        case "indicator":
            return PROHIBITIVE
        case "linear":
            return penalty.eta * over_s / 3600
        case "exponential":
            return penalty.eta * math.expm1(min(over_s / penalty.scale_s, LARGEST_EXPONENT))
