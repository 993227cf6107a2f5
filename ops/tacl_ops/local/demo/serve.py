"""The demo's server. For each version number that it reads, it waits until it has loaded that version of every model.

It then prints the models' mean accuracy on unseen pictures: of their first versions, and of those just loaded.
"""

import sys
import time
from contextlib import ExitStack
from pathlib import Path

import joblib
import numpy as np
from sklearn.neural_network import MLPClassifier

from tacl.serving import Follower


def load(folder: Path) -> MLPClassifier:
    return joblib.load(folder / "network.joblib")


with ExitStack() as stack:
    followers = {name: stack.enter_context(Follower("models", name, load, every_s=0.05)) for name in sys.argv[1:]}
    first: dict[str, MLPClassifier] = {}
    for line in sys.stdin:
        scores = []
        for name, follower in followers.items():
            while (live := follower.get(wait_s=60)).version < int(line):
                time.sleep(0.02)
            rows = np.loadtxt(f"unseen-{name}.csv", delimiter=",", skiprows=1)
            networks = first.setdefault(name, live.model), live.model
            scores.append([network.score(rows[:, :-1], rows[:, -1]) for network in networks])
        print(*np.mean(scores, axis=0), flush=True)
