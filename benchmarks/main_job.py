"""Feed the hourly bike rentals, month by month, to a running `tacl up`, and score each version on the month after.

Usage: python benchmarks/main_job.py BIKE_SHARING_HOUR_CSV
"""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path
from statistics import mean, median

import numpy as np

from tacl.client import Client
from tacl.serving import Follower

# Columns 0, 2 to 13: the row's number (a trend), the calendar and the weather. The last one is the rentals.
FEATURES = (0, *range(2, 14))
TRAINER = f"""
import os, pathlib, pickle
import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

files = pathlib.Path(os.environ["TACL_DATA"]).read_text().splitlines()
rows = np.vstack([np.loadtxt(file, delimiter=",", skiprows=1, usecols={(*FEATURES, 16)}) for file in files])
model = HistGradientBoostingRegressor(random_state=0).fit(rows[:, :-1], rows[:, -1])
pathlib.Path(os.environ["TACL_OUT"], "model").write_bytes(pickle.dumps(model))
"""
CONFIG = f"""
[models.rentals]
data = "data"
command = {json.dumps([sys.executable, "train.py"])}
train_on = "all"
trigger = {{ rows = 500 }}
within = "1m"
"""


def main(source: Path) -> None:
    header, *lines = source.read_text().splitlines(keepends=True)
    months = [list(rows) for _, rows in groupby(lines, lambda line: line.split(",")[1][:7])]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data").mkdir()
        (folder / "tacl.toml").write_text(CONFIG)
        (folder / "train.py").write_text(TRAINER)
        with subprocess.Popen([sys.executable, "-m", "tacl_ops", "up"], cwd=folder, stderr=subprocess.PIPE) as up:
            try:
                assert up.stderr and any(b"tacl is up" in line for line in up.stderr), "tacl up did not start"
                with Follower(folder / "models", "rentals", load, every_s=0.05) as served:
                    feed(folder, header, months, served)
            finally:
                up.terminate()
                up.communicate()


def load(version: Path) -> object:
    return pickle.loads((version / "model").read_bytes())


def feed(folder: Path, header: str, months: list[list[str]], served: Follower) -> None:
    first, errors, took_s = None, [], []
    for number, (month, following) in enumerate(zip(months, [*months[1:], None], strict=True), 1):
        (folder / "data" / f"month-{number:02}.csv").write_text(header + "".join(month))
        began_s = time.monotonic()
        while (live := served.get(wait_s=120)).version < number:
            time.sleep(0.05)
        took_s.append(time.monotonic() - began_s)
        first = first or live
        if following:
            rows = np.loadtxt(following, delimiter=",", usecols=(*FEATURES, 16))
            errors.append([np.abs(each.model.predict(rows[:, :-1]) - rows[:, -1]).mean() for each in (first, live)])
    time.sleep(1)
    tally = Client(folder / "tacl.toml").status().models["rentals"].requests.tally
    print(f"versions: {live.version}; bounds met: {tally.requests - tally.missed} of {tally.requests}")
    print(f"from file to served version: median {median(took_s):.1f} s, longest {max(took_s):.1f} s")
    print(f"energy: {tally.energy}")
    stale, updated = (mean(column) for column in zip(*errors, strict=True))
    print(f"next month's mean absolute error: first version {stale:.1f}, updated {updated:.1f} rentals an hour")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
