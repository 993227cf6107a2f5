"""Feed the hourly bike rentals, month by month, to a running `tacl up`, and score each version on the month after.

Usage: python benchmarks/main_job.py BIKE_SHARING_HOUR_CSV [--months N]

Six models learn from each month: of casual riders, registered riders and both, from all or the last six months.
Two pools get each month in turn: one has default settings, and one has `most_legs = 1` and so trains one at a time.
"""

import argparse
import json
import pickle
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from statistics import mean, median

import numpy as np
from live import tacl_up

from tacl.core.domain import Energy
from tacl.serving import Follower

# Columns 0, 2 to 13: the row's number (a trend), the calendar and the weather.
FEATURES = (0, *range(2, 14))
# By model: the column that it predicts, and how many of the latest months it learns from, or 0 for all.
MODELS = {
    f"{riders}{suffix}": (column, months)
    for riders, column in (("casual", 14), ("registered", 15), ("rentals", 16))
    for suffix, months in (("", 0), ("-lately", 6))
}
TRAINER = f"""
import os, pathlib, pickle, sys
import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

column, months = map(int, sys.argv[1:])
files = sorted(pathlib.Path(os.environ["TACL_DATA"]).read_text().splitlines(), key=os.path.basename)[-months:]
rows = np.vstack([np.loadtxt(file, delimiter=",", skiprows=1, usecols=(*{FEATURES}, column)) for file in files])
model = HistGradientBoostingRegressor(random_state=0).fit(rows[:, :-1], rows[:, -1])
pathlib.Path(os.environ["TACL_OUT"], "model").write_bytes(pickle.dumps(model))
"""
# Packed legs get this wait policy anyway. Legs that run alone get it too, so that only the packing differs.
MODEL = """
[models.{name}]
data = "data"
command = {command}
train_on = "all"
trigger = {{ rows = 500 }}
within = "1m"
env.OMP_WAIT_POLICY = "PASSIVE"
"""


def load(version: Path) -> object:
    return pickle.loads((version / "model").read_bytes())


class Pool:
    def __init__(self, settings: str, stack: ExitStack) -> None:
        self._folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        text = f'scheduler.listen = ""\n{settings}\n'
        for name, arguments in MODELS.items():
            text += MODEL.format(name=name, command=json.dumps([sys.executable, "train.py", *map(str, arguments)]))
        (folder / "data").mkdir()
        (folder / "tacl.toml").write_text(text)
        (folder / "train.py").write_text(TRAINER)
        self._client = stack.enter_context(tacl_up(folder))
        self._served = {
            name: stack.enter_context(Follower(folder / "models", name, load, every_s=0.05)) for name in MODELS
        }
        # For each month: the seconds from its file to all its versions being served, and its model of all rentals.
        self._took_s, self._versions = [], []

    def feed(self, text: str) -> None:
        number = len(self._versions) + 1
        (self._folder / "data" / f"month-{number:02}.csv").write_text(text)
        began_s = time.monotonic()
        while any(follower.get(wait_s=120).version < number for follower in self._served.values()):
            time.sleep(0.05)
        self._took_s.append(time.monotonic() - began_s)
        self._versions.append(self._served["rentals"].get().model)

    def report(self, months: list[list[str]]) -> None:
        tallies = [model.requests.tally for model in self._client.status().models.values()]
        requests, missed = sum(tally.requests for tally in tallies), sum(tally.missed for tally in tallies)
        print(f"  versions: {len(months) * len(MODELS)}; bounds met: {requests - missed} of {requests}")
        # In the first month nothing is known of the models, so none is packed.
        later_s = self._took_s[1:]
        print(f"  from file to all served, from month 2: median {median(later_s):.1f} s, {sum(later_s):.0f} s in all")
        print(f"  energy: {sum((tally.energy for tally in tallies), Energy())}")
        first, errors = self._versions[0], []
        for live, following in zip(self._versions, months[1:], strict=False):
            rows = np.loadtxt(following, delimiter=",", usecols=(*FEATURES, 16))
            errors.append([np.abs(model.predict(rows[:, :-1]) - rows[:, -1]).mean() for model in (first, live)])
        stale, updated = (mean(column) for column in zip(*errors, strict=True))
        print(f"  next month's mean absolute error: first version {stale:.1f}, updated {updated:.1f} rentals an hour")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--months", type=int, default=24)
    options = parser.parse_args()
    header, *lines = options.source.read_text().splitlines(keepends=True)
    months = [list(rows) for _, rows in groupby(lines, lambda line: line.split(",")[1][:7])][: options.months]
    with ExitStack() as stack:
        pools = {"packed": Pool("", stack), "one at a time": Pool("worker.most_legs = 1", stack)}
        for month in months:
            for pool in pools.values():
                pool.feed(header + "".join(month))
        time.sleep(1)  # The status follows the log.
        for name, pool in pools.items():
            print(f"{name}:")
            pool.report(months)


if __name__ == "__main__":
    main()
