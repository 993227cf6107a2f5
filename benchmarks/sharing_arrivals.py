"""Recorded arrivals on a pool of V100s, simulated with and without sharing.

Usage: python benchmarks/sharing_arrivals.py DATA [--week N] [--seed N] [--out DIR] [TRACE:GPUS ...]

DATA holds arrivals/TRACE.csv (ElasticFlow's traces) and colocation/simulation_throughputs.json (Gavel's pair speeds).
"""

import argparse
import json
import random
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from tacl.core.domain import Tariff
from tacl.planner import AnnealingPolicy
from tacl.tables import read_table
from tacl_ops.simulator import pairs
from tacl_ops.simulator.engine import simulate
from tacl_ops.simulator.folder import write_scenario
from tacl_ops.simulator.ledger import LedgerRow, measure
from tacl_ops.simulator.scenario import ClassRow, PairRow, ProfileRow, RequestRow, Scenario, ScenarioSettings

WEEK_S, DAY_S = 7 * 86_400, 86_400
IDLE_W, FULL_W, EPOCH_S = 40.0, 300.0, 300.0


class Arrival(Struct):
    submission_time: float
    deadline: float
    num_gpu: int
    duration: float


def scenario_of(data: Path, trace: str, gpus: int, week: int, seed: int) -> Scenario:
    """Each job draws one of the measured workloads. Half get twice the trace's deadline, and half a day more."""
    speeds = json.loads((data / "colocation/simulation_throughputs.json").read_text())["v100"]
    names = {key: key.split("'")[1] for key in speeds if key.endswith(", 1)")}
    pair_rows = {
        ("v100", name, names[other]): PairRow(
            worker_class="v100", profile=name, neighbour=names[other], speed=speeds[key][other][0] / speeds[key]["null"]
        )
        for key, name in names.items()
        for other in names
    }
    classes = {"v100": ClassRow(name="v100", count=gpus, memory_gb=16, idle_watts=IDLE_W)}
    scenario = Scenario(trace, ScenarioSettings(), classes, {}, {}, Tariff(), pair_rows)
    for name in names.values():
        watts = IDLE_W + (FULL_W - IDLE_W) * pairs.utilisation(scenario, "v100", name)
        row = ProfileRow(profile=name, worker_class="v100", seconds_per_sample=1.0, watts=watts)
        scenario.profiles[name, "v100", None] = row
    draw = random.Random(seed)
    for line, job in read_table(data / "arrivals" / f"{trace}.csv").records(Arrival):
        if job.submission_time // WEEK_S == week:
            epochs = max(round(job.duration / EPOCH_S), 1)
            scenario.requests[f"j{line}"] = RequestRow(
                id=f"j{line}",
                profile=draw.choice(list(names.values())),
                arrival_s=job.submission_time - week * WEEK_S,
                samples=job.duration / epochs,
                epochs=epochs,
                bound_s=2 * (job.deadline - job.submission_time) + draw.choice([0, DAY_S]),
                workers=job.num_gpu,
            )
    return replace(scenario, requests=dict(sorted(scenario.requests.items(), key=lambda item: item[1].arrival_s)))


def utilisation(scenario: Scenario, ledger: list[LedgerRow]) -> tuple[float, float]:
    """The mean of the GPUs that have a leg, and of all GPUs until the last arrival."""
    last_s = max(request.arrival_s for request in scenario.requests.values())
    work_s = early_s = busy_s = 0.0
    free_s: dict[str, float] = {}
    for row in sorted(ledger, key=lambda row: row.start_s):
        use = row.speed * pairs.utilisation(scenario, "v100", scenario.requests[row.requests].profile)
        work_s += use * (row.end_s - row.start_s)
        early_s += use * max(min(row.end_s, last_s) - row.start_s, 0.0)
        busy_s += max(row.end_s - max(row.start_s, free_s.get(row.worker, 0.0)), 0.0)
        free_s[row.worker] = max(row.end_s, free_s.get(row.worker, 0.0))
    return work_s / busy_s, early_s / last_s / len(scenario.workers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("pools", nargs="*", default=["cluster08:64", "cluster09:32"])
    parser.add_argument("--week", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help='write each scenario here, for "tacl simulate", and run none')
    args = parser.parse_intermixed_args()
    print("| Arrivals | Sharing | Utilisation: busy GPUs | whole pool | Mean completion | Missed | kWh above idle |")
    print("|---|---|---|---|---|---|---|")
    for pool in args.pools:
        trace, _, gpus = pool.partition(":")
        shared = scenario_of(args.data, trace, int(gpus), args.week, args.seed)
        if args.out:
            write_scenario(shared, args.out / trace)
            continue
        for label, scenario in (("off", replace(shared, pairs={})), ("on", shared)):
            ledger = simulate(scenario, AnnealingPolicy(args.seed))
            figures, (busy, whole) = measure(scenario, ledger), utilisation(shared, ledger)
            cells = (
                f"{trace}, week {args.week}, {figures.requests:,} jobs, {gpus} GPUs",
                label,
                f"{busy:.1%}",
                f"{whole:.1%}",
            )
            more = f"{figures.mean_latency_s / 3600:.2f} h", str(figures.late), f"{figures.kwh:,.0f}"
            print("|", " | ".join((*cells, *more)), "|", flush=True)
