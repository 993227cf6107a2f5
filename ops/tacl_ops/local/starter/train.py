"""Learns to predict a CSV file's last column from its other numbers. Put your own training in its place."""

import csv
import json
import os
import random
from pathlib import Path

import tacl


def features(row: dict[str, str]) -> dict[str, float]:
    found = {"(constant)": 1.0}
    for name, text in row.items():
        try:
            found[name] = float(text)
        except ValueError:
            continue
    return found


# TACL_DATA lists the data files, one a line.
examples = []
for path in Path(os.environ["TACL_DATA"]).read_text().splitlines():
    with open(path, newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            target = float(row.popitem()[1])
            examples.append((features(row), target))

weights: dict[str, float] = {}


def save(folder: Path) -> None:
    (folder / "weights.json").write_text(json.dumps(weights))


def load(folder: Path) -> None:
    weights.update(json.loads((folder / "weights.json").read_text()))


def error(inputs: dict[str, float], target: float) -> float:
    return target - sum(weights.get(name, 0.0) * value for name, value in inputs.items())


# TACL_BASE is the live version's folder. It is empty the first time.
if os.environ["TACL_BASE"]:
    load(Path(os.environ["TACL_BASE"]))

# Each input's mean square scales its step, so that no column needs to be normalised.
squares: dict[str, float] = {}
for inputs, _ in examples:
    for name, value in inputs.items():
        squares[name] = squares.get(name, 1e-12) + value * value / len(examples)

# With a seed, "tacl reproduce" can make this version again, byte for byte.
random.seed(os.environ["TACL_UPDATE_ID"])

# A plain `range` would do. With this line, tacl can pause the training and move it to another worker.
for _ in tacl.epochs(save=save, load=load):
    for inputs, target in random.sample(examples, len(examples)):
        step = 0.1 * error(inputs, target) / sum(value * value / squares[name] for name, value in inputs.items())
        for name, value in inputs.items():
            weights[name] = weights.get(name, 0.0) + step * value / squares[name]

# Whatever is in TACL_OUT becomes the new version. metrics.json is optional.
out = Path(os.environ["TACL_OUT"])
save(out)
mean_error = sum(abs(error(*example)) for example in examples) / len(examples)
(out / "metrics.json").write_text(json.dumps({"mean_error": mean_error}))
