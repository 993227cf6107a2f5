"""The demo's trainer: a small neural network that continues from its last version."""

import json
import os
from pathlib import Path

import joblib
import numpy as np
from sklearn.neural_network import MLPClassifier

import tacl

paths = Path(os.environ["TACL_DATA"]).read_text().splitlines()
rows = np.vstack([np.loadtxt(path, delimiter=",", skiprows=1) for path in paths])
pixels, digits = rows[:, :-1], rows[:, -1].astype(int)
network = MLPClassifier((100,), batch_size=32, learning_rate_init=0.003, random_state=0)


def save(folder: Path) -> None:
    joblib.dump(network, folder / "network.joblib")


def load(folder: Path) -> None:
    global network
    network = joblib.load(folder / "network.joblib")


if os.environ["TACL_BASE"]:
    load(Path(os.environ["TACL_BASE"]))
for _ in tacl.epochs(save=save, load=load):
    network.partial_fit(pixels, digits, classes=range(10))

out = Path(os.environ["TACL_OUT"])
save(out)
(out / "metrics.json").write_text(json.dumps({"training_accuracy": network.score(pixels, digits)}))
