"""Measure the planner on the benchmark kit's scenarios, and print the tables of docs/measurements.md.

Every ledger passes the kit's judge, and every figure but the times is the judge's.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from tacl.planner import warm_up
from tacl_ops.simulator.folder import read_scenario, write_scenario

REFERENCE = [f"reference-{load}-{count}" for load, count in product(("low", "mid", "high"), range(100, 501, 100))]
KIT = Path(__file__).with_name("kit")
# The scenarios and tables that are made from public data, and the folders of it that they need.
NEEDS = {
    "capped": ("zeus", "arrivals"),
    "carbon": ("zeus", "arrivals", "grid"),
    "spot": ("spot",),
    "tardiness": ("tardiness",),
}
Verdict = dict[str, Any]


class Kit:
    def __init__(self, data: Path, scratch: Path, seeds: list[int], every: int) -> None:
        self.data, self.scratch, self.seeds, self.every = data, scratch, seeds, every

    def at_hand(self, *names: str) -> list[str]:
        """Those whose public data is there. The others are named as skipped."""
        missing = {name: [each for each in NEEDS.get(name, ()) if not (self.data / each).is_dir()] for name in names}
        for name in filter(missing.get, names):
            print(f"Skipped {name}: {self.data} has no folder {' or '.join(missing[name])}.", file=sys.stderr)
        return [name for name in names if not missing[name]]

    def script(self, name: str, *arguments: object) -> str:
        command = [sys.executable, "-B", KIT / name, *map(str, arguments)]
        return subprocess.check_output(command, text=True, env=os.environ | {"TACL_BENCH_DATA": str(self.data)})

    def scenario(self, name: str, seed: int) -> Path:
        self.script("make.py", self.scratch / str(seed), name, "--seed", seed)
        return self.scratch / str(seed) / name

    def judge(self, folder: Path, legs: Path, *, floor: bool = False) -> Verdict:
        report = json.loads(self.script("judge.py", folder, legs, *([] if floor else ["--no-floor"])))
        return report["ledger"] | report | {"floor": report.get("floor_bill") or report.get("floor_energy_cost")}

    def tacl(self, command: str, folder: Path, *options: object, floor: bool = False) -> Verdict:
        """Run the command as a user would, and add its CPU time and peak memory to the judge's figures."""
        out = self.scratch / "out"
        line = [sys.executable, "-m", "tacl_ops", command, folder, "--out", out, *map(str, options)]
        with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
            _, status, used = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"tacl {command} failed on {folder.name}")
        peak_mb = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        usage = {"cpu_s": used.ru_utime + used.ru_stime, "peak_mb": peak_mb}
        return self.judge(folder, out / "legs.csv", floor=floor) | usage

    def simulate(self, name: str, seed: int, *, floor: bool = True, learning: bool = False) -> Verdict:
        """With `learning`, the scheduler is given no profile."""
        folder = self.scenario(name, seed)
        if learning and "profiles_known" not in (settings := (folder / "scenario.toml").read_text()):
            (folder / "scenario.toml").write_text(f"{settings}profiles_known = false\n")
        return self.tacl("simulate", folder, "--compare", "none", floor=floor)


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def header(*titles: str) -> str:
    return row(*titles) + "\n|---|" + "--:|" * (len(titles) - 1)


def over_floor(run: Verdict, cost: float) -> str:
    return f"{cost / run['floor']:.3f}" if run["floor"] else "no floor"


def reference(kit: Kit) -> Iterator[str]:
    yield header("Seed", "Late", "Mean × floor", "Worst × floor", "Legs", "Most legs", "First-fit: late", "× floor")
    for seed in kit.seeds:
        runs = [kit.simulate(name, seed) for name in REFERENCE]
        ratios = [run["energy_cost"] / run["floor"] for run in runs if run["floor"]]
        legs = [run["legs_per_update"] for run in runs]
        yield row(
            seed,
            f"{fmean(run['late_share'] for run in runs):.2%} (worst {max(run['late_share'] for run in runs):.2%})",
            *(f"{ratio:.3f}" for ratio in (fmean(ratios), max(ratios))),
            *(f"{count:.2f}" for count in (fmean(legs), max(legs))),
            f"{fmean(run['first_fit']['late_share'] for run in runs):.1%}",
            f"{fmean(run['first_fit']['energy_cost'] / run['floor'] for run in runs if run['floor']):.3f}",
        )


def days(kit: Kit) -> Iterator[str]:
    yield header("Scenario", "Seed", "Late", "× floor", "Legs", "CPU, s", "First-fit: late", "× floor")
    for name, seed in product(kit.at_hand("noisy", "capped", "carbon", "streams"), kit.seeds):
        run = kit.simulate(name, seed)
        own = (f"{run['late_share']:.2%}", over_floor(run, run["energy_cost"]), f"{run['legs_per_update']:.2f}")
        other = (f"{run['first_fit']['late_share']:.1%}", over_floor(run, run["first_fit"]["energy_cost"]))
        yield row(f"`{name}`", seed, *own, f"{run['cpu_s']:.0f}", *other)


def learning(kit: Kit) -> Iterator[str]:
    yield header("Scenario", "Seed", "Late", "× floor", "Legs", "Peer: late", "× floor")
    for name, seed in product(kit.at_hand("cold", "cold-models", "packed", "carbon", "overload"), kit.seeds):
        run = kit.simulate(name, seed, learning=True)
        peer = run.get("first_fit") or run["one_per_gpu"]
        own = (f"{run['late_share']:.2%}", over_floor(run, run["bill"]), f"{run['legs_per_update']:.2f}")
        yield row(f"`{name}`", seed, *own, f"{peer['late_share']:.1%}", over_floor(run, peer["bill"]))


def shared(kit: Kit) -> Iterator[str]:
    yield header("Scenario", "Seed", "Late", "Bill × floor", "Legs", "One job a GPU: × floor", "Exact shares: × floor")
    for name, seed in product(("packed", "asleep", "rented"), kit.seeds):
        run = kit.simulate(name, seed)
        own = (f"{run['late_share']:.2%}", over_floor(run, run["bill"]), f"{run['legs_per_update']:.2f}")
        yield row(
            f"`{name}`", seed, *own, *(over_floor(run, run[peer]["bill"]) for peer in ("one_per_gpu", "fractions"))
        )


def spot(kit: Kit) -> Iterator[str]:
    yield header("Seed", "Late", "Bill × Uniform Progress", "× spot until the bound presses", "× floor")
    for seed in kit.seeds:
        run = kit.simulate("spot", seed)
        ratios = (f"{run['bill'] / run[peer]['bill']:.3f}" for peer in ("uniform_progress", "greedy"))
        yield row(seed, f"{run['late_share']:.2%}", *ratios, over_floor(run, run["bill"]))


def overload(kit: Kit) -> Iterator[str]:
    yield header("Seed", "Late", "Worst, hours", "Cost", "Legs", "Has a floor", "First-fit: late", "Cost")
    for seed in kit.seeds:
        run = kit.simulate("overload", seed)
        own = (f"{run['late_share']:.1%}", f"{run['worst_late_h']:.1f}", f"{run['cost']:,.0f}")
        other = (f"{run['first_fit']['late_share']:.1%}", f"{run['first_fit']['cost']:,.0f}")
        yield row(seed, *own, f"{run['legs_per_update']:.2f}", "yes" if run["floor"] else "no", *other)


def scale(kit: Kit) -> Iterator[str]:
    yield header("`reference-mid-300`", "Seed", "Late", "× floor", "Legs", "CPU, s")
    for seed in kit.seeds:
        folder, quick = kit.scenario("reference-mid-300", seed), kit.scratch / f"quick-{seed}"
        day = read_scenario(folder)
        for name, each in day.requests.items():
            times = {"arrival_s": each.arrival_s / 100, "bound_s": each.bound_s / 100, "samples": each.samples / 100}
            day.requests[name] = replace(each, **times)
        write_scenario(day, quick)
        settings = (folder / "scenario.toml").read_text()
        (quick / "scenario.toml").write_text(settings.replace("handover_s = 30", "handover_s = 0.3"))
        for title, scenario in (("As it is", folder), ("All times ÷ 100", quick)):
            run = kit.tacl("simulate", scenario, "--compare", "none", floor=True)
            figures = (f"{run['late_share']:.2%}", over_floor(run, run["energy_cost"]), f"{run['legs_per_update']:.2f}")
            yield row(title, seed, *figures, f"{run['cpu_s']:.1f}")


def fleet(kit: Kit) -> Iterator[str]:
    yield header("Seed", "Late", "× first-fit", "Legs", "Peak memory, MB", "CPU, s", "× `reference-mid-400`")
    for seed in kit.seeds:
        run, day = (kit.simulate(name, seed, floor=False) for name in ("fleet", "reference-mid-400"))
        ratio = run["energy_cost"] / run["first_fit"]["energy_cost"]
        usage = (f"{value:.0f}" for value in (run["peak_mb"], run["cpu_s"], run["cpu_s"] / day["cpu_s"]))
        yield row(seed, f"{run['late_share']:.2%}", f"{ratio:.3f}", f"{run['legs_per_update']:.2f}", *usage)


def batch(kit: Kit) -> Iterator[str]:
    yield header("Scenario", "Seed", "First-fit", "CP-SAT, 30 s", "`--whole`, 0.3 s", "With legs, 3 s")
    for count, seed in product((60, 300, 3000), kit.seeds):
        folder, legs, solved = kit.scenario(f"batch-{count}", seed), kit.scratch / "cpsat.csv", []
        for threads in (2, 8):
            kit.script("cpsat.py", folder, legs, "--threads", threads)
            solved.append(kit.judge(folder, legs))
        runs = [solved[0]["first_fit"], min(solved, key=lambda run: run["cost"])]
        runs += [kit.tacl("plan", folder, "--whole", "--budget", 0.3), kit.tacl("plan", folder, "--budget", 3)]
        yield row(
            f"`{folder.name}`", seed, *(f"{r['cost']:,.0f} ({round(r['late_share'] * count)} late)" for r in runs)
        )


def tardiness(kit: Kit) -> Iterator[str]:
    data = kit.data / "tardiness"
    with (data / "parallel_best_known.csv").open() as file:
        best = {each["instance"]: float(each["best_known"]) for each in csv.DictReader(file)}
    single = (data / "wtbest100b.txt").read_text().split()
    best |= {f"wt100-1m-{number}": float(single[number - 1]) for number in range(1, 126, 5)}
    yield header("Set", "Instances", "Summed cost over best known", "Best known reached", "Worst instance")
    for family in ("wt40-2m", "wt40-4m", "wt50-2m", "wt50-4m", "wt100-1m"):
        names = [name for name in best if name.startswith(family)][:: kit.every]
        found = {name: kit.tacl("plan", kit.scenario(name, 0), "--budget", 2)["cost"] for name in names}
        gap = sum(found.values()) / sum(best[name] for name in names) - 1
        worst = max(found[name] / best[name] - 1 for name in names if best[name])
        reached = sum(found[name] < best[name] + 0.01 for name in names)
        yield row(f"`{family}`", len(names), f"{gap:+.2%}", reached, f"{worst:+.1%}")


def main() -> None:
    every_table = learning, shared, spot, reference, overload, days, scale, fleet, batch, tardiness
    tables = {table.__name__: table for table in every_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of public data sets")
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 21, 22], help="the scenarios' seeds")
    parser.add_argument("--every", type=int, default=1, help="take only every so-manyth tardiness instance")
    args = parser.parse_args()
    warm_up()
    with tempfile.TemporaryDirectory() as scratch:
        kit = Kit(args.data.resolve(), Path(scratch), args.seeds, args.every)
        for name in kit.at_hand(*args.tables):
            print(f"\n## {name}\n")
            for line in tables[name](kit):
                print(line, flush=True)


if __name__ == "__main__":
    main()
