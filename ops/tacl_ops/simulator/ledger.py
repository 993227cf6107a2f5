"""The ledger of a run: which legs ran where, and what they came to."""

import math
from pathlib import Path

import numpy as np
from msgspec import Struct

from tacl.machine.state import BOUND_SLACK_S
from tacl_ops.simulator.folder import write_rows
from tacl_ops.simulator.scenario import RequestRow, Scenario

PLAIN_COLUMNS = 6


class LedgerRow(Struct):
    """An unbroken run on one worker at one power limit. `requests` is their ids, joined by "+"."""

    requests: str
    worker: str
    power_limit_w: float | None
    start_s: float
    end_s: float
    epochs: int
    # Only with pairs or gangs: the seconds of it that went to its neighbours, its kind at its end, and its rank.
    held_s: float = 0.0
    guaranteed: bool = True
    rank: int = 0

    @property
    def speed(self) -> float:
        return 1 - self.held_s / (self.end_s - self.start_s) if self.held_s else 1.0


class Figures(Struct, frozen=True):
    """Energy is above idle. `cost` is `energy_cost` plus the weighted penalties."""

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
    cost: float
    legs_per_update: float


def write_ledger(path: Path, ledger: list[LedgerRow]) -> None:
    plain = all(row.guaranteed and not (row.held_s or row.rank) for row in ledger)
    write_rows(path, LedgerRow, sorted(ledger, key=lambda row: row.start_s), PLAIN_COLUMNS if plain else None)


def leg_watts(scenario: Scenario, row: LedgerRow) -> float:
    profile = scenario.requests[row.requests.partition("+")[0]].profile
    worker_class = scenario.workers[row.worker].hardware.name
    return row.speed * scenario.watts_above_idle(scenario.profiles[profile, worker_class, row.power_limit_w])


def ends_s(ledger: list[LedgerRow]) -> dict[str, float]:
    """When each request was served."""
    last = {row.requests: row.end_s for row in sorted(ledger, key=lambda row: row.end_s)}
    return {request: end_s for names, end_s in last.items() for request in names.split("+")}


def late_s(request: RequestRow, end_s: float) -> float:
    return end_s - request.due_s if end_s > request.due_s + BOUND_SLACK_S else 0.0


def measure(scenario: Scenario, ledger: list[LedgerRow]) -> Figures:
    kw, from_s, to_s = np.array([(leg_watts(scenario, row) / 1000, row.start_s, row.end_s) for row in ledger]).T
    kwh = float(kw @ (to_s - from_s)) / 3600
    edges_s = np.array([*scenario.tariff.starts_s, max(scenario.tariff.starts_s[-1], to_s.max()) + 1])
    priced_s = np.append(0, np.cumsum(np.diff(edges_s) * scenario.tariff.prices))
    energy_cost = float(kw @ (np.interp(to_s, edges_s, priced_s) - np.interp(from_s, edges_s, priced_s))) / 3600
    served = [(scenario.requests[name], end_s) for name, end_s in ends_s(ledger).items()]
    late = [(request, over_s) for request, end_s in served if (over_s := late_s(request, end_s))]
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
        cost=energy_cost + sum(request.weight * _penalty(scenario, request, over_s) for request, over_s in late),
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
