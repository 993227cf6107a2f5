"""Run the seeded fault simulation of tests/faults over many seeds, or replay one with all that happens in it."""

import argparse
import os
import sys
import time
from collections import Counter
from contextlib import closing, nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from faults.sabotage import SAFEGUARDS
from faults.sweep import sweep


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--seed", type=int, help="replay this one, and print what happens")
    parser.add_argument(
        "--without", choices=SAFEGUARDS, nargs="+", help="take out each safeguard in turn, until a seed fails"
    )
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds) if options.seed is None else [options.seed]
    began_s, runs = time.process_time(), []
    for safeguard in options.without or [None]:
        results = sweep(seeds, verbose=options.seed is not None)
        with SAFEGUARDS[safeguard]() if safeguard else nullcontext(), closing(results):
            for run in results:
                runs.append(run)
                if run.failure and safeguard:
                    print(f"without {safeguard}, {run} --without {safeguard}", flush=True)
                    break
                if run.failure:
                    print(run, flush=True)
                elif len(runs) % 500 == 0:
                    print(f"{len(runs):,} seeds so far", file=sys.stderr)
    for fault, count in sum((run.counts for run in runs), Counter()).most_common():
        print(f"{count:9,}  {fault}")
    failed, hours = sum(bool(run.failure) for run in runs), sum(run.simulated_s for run in runs) / 3600
    print(
        f"{len(runs):,} seeds, {failed:,} failed: {sum(run.versions for run in runs):,} versions "
        f"in {hours:,.1f} simulated hours, and {time.process_time() - began_s:,.1f} s of one core."
    )
    return bool(failed)


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # The order of a set of names is part of a run.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
