"""Runs seeds, and names each one that fails."""

import gc
import os
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from faults.kernel import START_S, Broken, kernel
from faults.shipped import staged
from faults.world import World
from tacl_daemon import engines


class Run(NamedTuple):
    """`failure` starts with the promise that was broken. `counts` has the faults, by kind."""

    seed: int
    failure: str | None
    counts: Counter
    versions: int
    simulated_s: float
    steps: int

    def __str__(self):
        return f"seed {self.seed}: {self.failure}\n  replay it with: python benchmarks/faults.py --seed {self.seed}"


def sweep(seeds, *, verbose=False):
    with staged() as stage, patch.object(engines, "engine_of", lambda *pool: stage.world.cluster.engine(*pool)):
        gc.freeze()
        gc.set_threshold(50_000)
        for seed in seeds:
            with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
                world = stage.world = World(seed, Path(folder), verbose=verbose)
                failure = None
                try:
                    world.run()
                except (Broken, Exception) as error:
                    failure = str(error) if isinstance(error, Broken) else f"no internal error: {error!r}"
                    if verbose:
                        traceback.print_exc()
            versions = sum(map(len, world.promises.versions.values()))
            yield Run(seed, failure, world.faults, versions, kernel.now_s - START_S, kernel.steps)
