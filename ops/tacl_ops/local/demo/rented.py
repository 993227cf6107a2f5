"""The second part of `tacl demo`: a simulated day on rented GPUs, under tacl and under an autoscaler."""

import math
from random import Random
from typing import NamedTuple

from tacl.core.domain import Tariff
from tacl_ops.simulator.ledger import SimulationLedger, measure
from tacl_ops.simulator.policies import run_policies
from tacl_ops.simulator.scenario import ClassRow, ProfileRow, RequestRow, Scenario, ScenarioSettings

UPDATES, EPOCHS, DAY_S, SECONDS_PER_SAMPLE = 300, 20, 86_400, 1e-4
# The price and the start-up time are assumptions.
H100 = ClassRow(name="h100", count=16, memory_gb=80, idle_watts=73, awake_watts=44, boot_s=180, hourly_price=3.0)
# Each network's watts, load and gigabytes when it trains alone, measured on a real H100.
NETWORKS = {"mlp": (139, 0.275, 2), "lstm": (144, 0.24, 3), "distilbert": (211, 0.3, 6), "resnet50": (395, 1.0, 12)}
POLICIES = {"fastest": "An autoscaler, one job a GPU", "tacl": "tacl"}


class Bill(NamedTuple):
    policy: str
    late: int
    gpu_hours: float
    most_on_one_gpu: int
    dollars: float


def bills() -> list[Bill]:
    day, found = _day(Random(0)), []
    for name, ledger in run_policies(day, POLICIES, seed=0).items():
        figures = measure(day, ledger)
        hours = sum(each.end_s - each.start_s for each in ledger.uptime) / 3600
        found.append(Bill(POLICIES[name], figures.late, hours, _most_on_one_worker(ledger), figures.bill))
    return found


def _day(rng: Random) -> Scenario:
    """Updates of about four minutes arrive at any time, and may wait for a quarter of an hour, one hour or four."""
    rows = [
        ProfileRow(
            profile=name,
            worker_class=H100.name,
            seconds_per_sample=SECONDS_PER_SAMPLE,
            watts=w,
            load=load,
            memory_gb=gb,
        )
        for name, (w, load, gb) in NETWORKS.items()
    ]
    requests = {}
    for number, arrival_s in enumerate(sorted(rng.randrange(DAY_S) for _ in range(UPDATES))):
        takes_s = rng.lognormvariate(math.log(240), 0.5)
        requests[f"r{number}"] = RequestRow(
            id=f"r{number}",
            profile=rng.choice(list(NETWORKS)),
            arrival_s=arrival_s,
            samples=takes_s / EPOCHS / SECONDS_PER_SAMPLE,
            epochs=EPOCHS,
            bound_s=2 * takes_s + rng.choice([900, 3600, 4 * 3600]),
        )
    profiles = {(row.profile, row.worker_class, row.power_limit_w): row for row in rows}
    settings = ScenarioSettings(handover_s=10, energy_price=0.0)
    return Scenario("rented", settings, {H100.name: H100}, profiles, requests, Tariff(prices=(0.0,)))


def _most_on_one_worker(ledger: SimulationLedger) -> int:
    return max(
        sum(other.worker == leg.worker and other.start_s <= leg.start_s < other.end_s for other in ledger)
        for leg in ledger
    )
