"""The demo's server. For each line "VERSION FILE" it waits until it has loaded that version, and scores it."""

import sys
import time

import joblib
import numpy as np

from tacl.serving import Follower

with Follower("models", "digits", lambda folder: joblib.load(folder / "network.joblib"), every_s=0.05) as follower:
    never_updated = None
    for line in sys.stdin:
        version, path = line.split()
        while (live := follower.get(wait_s=60)).version < int(version):
            time.sleep(0.02)
        never_updated = never_updated or live
        rows = np.loadtxt(path, delimiter=",", skiprows=1)
        scores = (each.model.score(rows[:, :-1], rows[:, -1]) for each in (never_updated, live))
        print(live.version, *scores, flush=True)
