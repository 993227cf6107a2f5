"""Eight real trainers that each use a quarter of a core: python benchmarks/packing.py [--rounds N] [--seconds S]

Each round starts all eight as a shell would, and then has one `tacl up` with default settings update all eight. In its
first round tacl knows nothing of them, and runs them one at a time. Half of them are hooked. It needs redis-server.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from live import start_all, tacl_up, update_all

EPOCHS, STEP_S = 4, 0.04
# It fits a linear model for a quarter of each step, and waits for the rest as if for its next batch.
TRAINER = f"""
import os, pathlib, random, sys, time, tacl
rows, weights = [[random.random() for _ in range(20)] for _ in range(200)], [0.0] * 20
def save(folder): (folder / "weights").write_text(" ".join(map(str, weights)))
def load(folder): weights[:] = map(float, (folder / "weights").read_text().split())
for epoch in tacl.epochs({EPOCHS}, save=save, load=load):
    for _ in range(int(sys.argv[1])):
        until_s = time.process_time() + {STEP_S / 4}
        while time.process_time() < until_s:
            row = random.choice(rows)
            error = sum(row) - sum(weight * value for weight, value in zip(weights, row))
            weights[:] = [weight + 0.01 * error * value for weight, value in zip(weights, row)]
        time.sleep({STEP_S * 3 / 4})
save(pathlib.Path(os.environ.get("TACL_OUT", ".")))
"""


def timed(work: Callable[[], None]) -> float:
    began_s = time.monotonic()
    work()
    return time.monotonic() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="after the first")
    parser.add_argument("--seconds", type=float, default=8, help="that a trainer takes alone")
    options = parser.parse_args()
    command = [sys.executable, "train.py", str(round(options.seconds / EPOCHS / STEP_S))]
    models, ratios = [f"m{number}" for number in range(8)], []
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(TRAINER)
        text = 'scheduler.listen = ""\n'
        for number, model in enumerate(models):
            hooked = f", epochs = {EPOCHS}" * (number % 2)
            text += f'models.{model} = {{ command = {json.dumps(command)}, within = "30m"{hooked} }}\n'
        (folder / "tacl.toml").write_text(text)
        with tacl_up(folder) as client:
            print(f"round 1: tacl {timed(lambda: update_all(client, models)):.1f} s", flush=True)
            for number in range(options.rounds):
                shell_s = timed(lambda: start_all(folder, [command] * len(models)))
                tacl_s = timed(lambda: update_all(client, models))
                ratios.append(tacl_s / shell_s)
                print(f"round {number + 2}: tacl {tacl_s:.1f} s, shell {shell_s:.1f} s", flush=True)
    print(f"tacl takes {median(ratios):.2f} times the shell's time ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
