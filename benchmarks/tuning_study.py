"""The least population size of each algorithm as evaluation times vary, beside the published medians.

    python benchmarks/tuning_study.py DATA/tuning/min_population.csv results.jsonl

Each bisection is appended to the second file, so a run that was stopped goes on where it was.
"""

import argparse
import json
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import population_study as study
from population_study import Cell
from tacl.tables import read_table

RATIOS = ("100:1", "1:1", "1:100")
SUITABLE = {
    ("trap", "GOMEA", ""),
    ("nk", "GOMEA", ""),
    ("trap", "GA", "SFX"),
    ("nk", "GA", "TPX"),
    ("trap", "ECGA", ""),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--bisections", type=int, default=30, help="0 only prints what is there")
    parser.add_argument("--algorithms", nargs="+", default=["GOMEA", "GA", "ECGA"])
    options = parser.parse_args()
    _, *rows = read_table(options.reference).rows
    published = {Cell(*row.cells[:6]): float(row.cells[9]) for row in rows}
    cells = [cell for cell in published if cell[:3] in SUITABLE and cell.ratio in RATIOS]
    problems = {"trap": study.trap(), "nk": study.nk()}
    found: dict[Cell, dict[int, float]] = defaultdict(dict)
    cpu_s = 0.0
    with options.results.open("a+", buffering=1) as results:
        results.seek(0)
        for cell, seed, size, took_s in map(json.loads, results):
            found[Cell(*cell)][seed] = size
            cpu_s += took_s
        for algorithm in options.algorithms:
            for seed in range(options.bisections):
                for cell in cells:
                    if cell.algorithm == algorithm and seed not in found[cell]:
                        began_s = time.process_time()
                        size = study.least_population(partial(study.run, cell, problems[cell.problem], seed=seed))
                        found[cell][seed], took_s = size, time.process_time() - began_s
                        cpu_s += took_s
                        print(json.dumps([cell, seed, size, round(took_s, 3)]), file=results)
    medians = {cell: median(sizes.values()) for cell, sizes in found.items() if sizes}
    print(f"| Problem | Algorithm | Mode | {' | '.join(RATIOS)} | Bisections |\n{'|---' * 7}|")
    for row in dict.fromkeys(cell[:5] for cell in medians):
        three = [cell for ratio in RATIOS if (cell := Cell(*row, ratio)) in medians]
        figures = " | ".join(f"{medians[cell]:.0f} ({published[cell]:.0f})" for cell in three)
        name, fewest = " ".join(filter(None, row[1:4])), min(len(found[cell]) for cell in three)
        print(f"| {row[0]} | {name} | {row[4]} | {figures} | {fewest} |")
    factors = [max(size / published[cell], published[cell] / size) for cell, size in medians.items()]
    within = sum(factor <= 1.5 for factor in factors)
    print(
        f"\n{within} of {len(cells)} medians within 1.5; the worst factor is {max(factors):.2f}; {cpu_s:.0f} s of CPU"
    )


if __name__ == "__main__":
    main()
