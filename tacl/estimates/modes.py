"""A mode is one way to run an update: a class of workers and a power limit, with the time and power that it takes."""

from math import inf
from typing import NamedTuple


class Needs(NamedTuple):
    """What a leg takes of its worker. Only a leg that `packs` may run at full speed beside others."""

    packs: bool = False
    load: float = 1.0
    # None if the memory is not known. `sample_gb` is what one more sample adds.
    memory_gb: float | None = None
    sample_gb: float = 0.0
    cores: float = 0.0
    host_memory_gb: float = 0.0
    # Its epochs have taken about as little energy as a throttled neighbour as they do alone.
    shares_well: bool = True


class Mode(NamedTuple):
    """One way to run an update alone. `watts` is one worker's, above idle. `scatter` is the time's relative error."""

    worker_class: str
    power_limit_w: float | None
    epoch_s: float
    watts: float
    startup_s: float
    handover_s: float
    scatter: float
    # For merging: what one more sample adds to an epoch, and the most samples that fit in memory.
    sample_s: float = 0.0
    max_samples: float = inf
    # False if the model has no profile for this mode, so that its figures are guesses.
    tried: bool = True
    needs: Needs = Needs()
    # The time that is lost if the leg turns out too slow, and must move to another mode.
    risk_s: float = 0.0

    def run_s(self, epochs: int, *, resumed: bool) -> float:
        return (self.handover_s if resumed else self.startup_s) + epochs * self.epoch_s

    def safe_run_s(self, epochs: int, *, resumed: bool) -> float:
        return self.run_s(epochs, resumed=resumed) * (1 + self.scatter)


def packed_speed(load: float) -> float:
    """Each packed leg's speed, as a share of its speed alone, on a worker whose legs' loads add up to `load`."""
    return 1 / max(load, 1.0)
