"""Run every built-in policy on the fifteen reference days, and print the table of docs/measurements.md.

The days are those of the benchmark kit, and its judge checks each ledger.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.progress import track

from tacl_ops.simulator.folder import read_scenario
from tacl_ops.simulator.ledger import Figures, measure, write_ledger
from tacl_ops.simulator.policies import BUILT_IN, run_policies
from tacl_ops.simulator.reference import LOADS

KIT = Path(__file__).with_name("kit")
DAYS = list(product(LOADS, (100, 200, 300, 400, 500)))


def run_day(day: tuple[str, int], seed: int) -> dict[str, Figures]:
    name = "reference-{}-{}".format(*day)
    with tempfile.TemporaryDirectory() as scratch:
        folder, legs = Path(scratch, name), Path(scratch, "legs.csv")
        subprocess.run([sys.executable, KIT / "make.py", scratch, name, "--seed", str(seed)], check=True)
        scenario = read_scenario(folder)
        figures = {}
        for policy, ledger in run_policies(scenario, BUILT_IN, seed).items():
            own = figures[policy] = measure(scenario, ledger)
            write_ledger(legs, ledger)
            verdict = subprocess.check_output([sys.executable, KIT / "judge.py", folder, legs, "--no-floor"])
            judged = json.loads(verdict)["ledger"]
            for key in ("late_share", "wh_per_request", "mean_latency_s"):
                if abs(judged[key] - getattr(own, key)) > 1e-6:
                    raise SystemExit(f"{name} under {policy}: the judge's {key} is {judged[key]}, but {own}")
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=None, help="default: one for each core")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs) as pool:
        results = pool.map(partial(run_day, seed=args.seed), DAYS)
        days = list(track(results, "Days", len(DAYS), console=Console(stderr=True), transient=True))
    print("| Load | Policy | Mean latency, s | Bounds missed | Wh per request | On time per kWh |")
    print("|---|---|--:|--:|--:|--:|")
    for load, policy in product(LOADS, BUILT_IN):
        runs = [figures[policy] for (own_load, _), figures in zip(DAYS, days, strict=True) if own_load == load]
        latency_s, late = fmean(run.mean_latency_s for run in runs), fmean(run.late_share for run in runs)
        wh, on_time = fmean(run.wh_per_request for run in runs), fmean(run.on_time_per_kwh or 0 for run in runs)
        print(f"| {load} | `{policy}` | {latency_s:,.0f} | {late:.1%} | {wh:.0f} | {on_time:.2f} |")


if __name__ == "__main__":
    main()
