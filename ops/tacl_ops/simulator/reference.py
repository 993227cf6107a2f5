"""The built-in scenario: a day on 100 consumer GPUs of four kinds.

The seconds and watts are measurements on CIFAR-100 from the paper "Energy-Efficient and Timeliness-Aware Continual
Learning Management System". The arrivals and bounds are drawn here.
"""

import math
from random import Random

from tacl.core.domain import Tariff
from tacl_ops.simulator.scenario import ClassRow, ProfileRow, RequestRow, Scenario, ScenarioSettings

DAY_S, SAMPLES, EPOCHS, WORKERS_PER_CLASS = 86_400, 50_000, 200, 25
MEMORY_GB = {"rtx2060m": 6.0, "rtx2060": 6.0, "rtx3060": 12.0, "rtx3090": 24.0}
NETWORKS = ("vgg16", "mobilenet", "shufflenet", "attention56")
# By class: seconds per epoch and watts for each network.
MEASURED = {
    "rtx2060m": ((74.5, 43.0), (62.1, 41.0), (139.6, 39.0), (232.7, 47.0)),
    "rtx2060": ((39.5, 143.0), (31.1, 140.0), (86.2, 125.0), (129.5, 156.0)),
    "rtx3060": ((36.5, 131.0), (21.6, 133.0), (50.8, 132.0), (100.3, 146.0)),
    "rtx3090": ((20.09, 338.0), (16.06, 343.0), (43.5, 301.0), (83.9, 262.0)),
}
# How often each network is asked for.
LOADS = {"low": (4, 3, 2, 1), "mid": (1, 1, 1, 1), "high": (1, 2, 3, 4)}


def reference_day(load: str = "mid", count: int = 300, seed: int = 0) -> Scenario:
    """Arrivals are uniform over the day, and a bound is uniform between the fastest and the slowest whole run."""
    classes = {name: ClassRow(name=name, count=WORKERS_PER_CLASS, memory_gb=gb) for name, gb in MEMORY_GB.items()}
    rows = [
        ProfileRow(profile=network, worker_class=name, seconds_per_sample=epoch_s / SAMPLES, watts=watts, memory_gb=4.0)
        for name, measured in MEASURED.items()
        for network, (epoch_s, watts) in zip(NETWORKS, measured, strict=True)
    ]
    rng, requests = Random(seed), {}
    for number, arrival_s in enumerate(sorted(rng.randrange(DAY_S) for _ in range(count)), 1):
        [network] = rng.choices(NETWORKS, LOADS[load])
        runs_s = [EPOCHS * row.epoch_s(SAMPLES) for row in rows if row.profile == network]
        name, bound_s = f"r{number}", math.ceil(rng.uniform(min(runs_s), max(runs_s)))
        requests[name] = RequestRow(
            id=name, profile=network, arrival_s=arrival_s, samples=SAMPLES, epochs=EPOCHS, bound_s=bound_s
        )
    profiles = {(row.profile, row.worker_class, row.power_limit_w): row for row in rows}
    return Scenario(f"reference-{load}-{count}", ScenarioSettings(), classes, profiles, requests, Tariff())
