"""A profile is the time, power and memory of a model's training on some hardware, learnt from its legs there."""

from math import inf, sqrt

from msgspec import Struct, field

# A leg's weight is multiplied by this with every later leg, so that a profile follows change within a few updates.
DECAY = 0.7
# The relative errors assumed until they are measured: of a profile, and of the pace that an update has shown.
FIRST_SCATTER, FIRST_DRIFT = 0.25, 0.1


class LinearFit(Struct):
    """A quantity that is a fixed amount plus an amount per sample. Neither part is ever negative."""

    per_sample: float = 0.0
    fixed: float = 0.0
    points: list[tuple[float, float]] = []

    def at(self, samples: float) -> float:
        return self.per_sample * samples + self.fixed

    def rescale(self, factor: float) -> None:
        self.per_sample, self.fixed = self.per_sample * factor, self.fixed * factor
        self.points = [(samples, value * factor) for samples, value in self.points]

    def most_samples(self, limit: float) -> float:
        """The most samples that keep the quantity within the limit. Negative if even none would exceed it."""
        if not self.per_sample:
            return inf if self.fixed <= limit else -1.0
        return (limit * (1 + 1e-12) - self.fixed) / self.per_sample

    def learn(self, samples: float, value: float, *, fixed_share: float) -> None:
        """Add a measurement, and fit the recent ones.

        While they all have about one size, the fixed part keeps its share of the total. For a first measurement, that
        is `fixed_share`.
        """
        if not self.points and self.at(samples) > 0:
            self.points = [(samples, self.at(samples))]
        self.points = [*self.points[-11:], (samples, value)]
        weighted = [(DECAY**age, x, y) for age, (x, y) in enumerate(reversed(self.points))]
        total = sum(w for w, _, _ in weighted)
        mean_x = sum(w * x for w, x, _ in weighted) / total
        mean_y = sum(w * y for w, _, y in weighted) / total
        if mean_x < 1e-9:
            self.per_sample, self.fixed = 0.0, mean_y
            return
        if self.at(mean_x) > 0:
            fixed_share = self.fixed / self.at(mean_x)
        # Ridge regression towards the assumed split: sizes that differ by a few per cent are mostly noise.
        ridge = (0.05 * mean_x) ** 2
        steepest = mean_y / mean_x
        spread = sum(w * (x - mean_x) ** 2 for w, x, _ in weighted)
        together = sum(w * (x - mean_x) * (y - mean_y) for w, x, y in weighted)
        slope = (together + ridge * (1 - fixed_share) * steepest) / (spread + ridge)
        self.per_sample = min(max(slope, 0.0), steepest)
        self.fixed = max(mean_y - self.per_sample * mean_x, 0.0)


class Profile(Struct):
    """One model on one kind of hardware at one power limit, as it runs alone. `watts` is one worker's, above idle."""

    power_limit_w: float | None
    epoch_s: LinearFit
    memory_gb: LinearFit
    watts: float = 0.0
    # The time of a first leg, and of a later one on another worker, that is not spent in epochs.
    startup_s: float = 0.0
    handover_s: float | None = None
    # The number of legs that it was learnt from. With 0, it rests on the first epochs of a leg that has not ended.
    legs: int = 0
    # One update has run with this profile and another, so their ratio was measured on the same data.
    linked: bool = False
    # The share of its worker that a leg keeps busy. While that is not known, the model's legs are not packed.
    load: float | None = None
    cores: float = 0.0
    host_memory_gb: float = 0.0
    # The time of recent packed legs, divided by what this profile and the loads on their workers predicted.
    packed_pace: float = 1.0
    # An epoch's energy as a throttled neighbour, divided by its energy alone. Each leg alone moves it towards 1.
    shared_energy: float = 1.0


class Timing(Struct):
    """An update's epoch times on one kind of hardware at one power limit, less the time lost to packing."""

    hardware: str
    power_limit_w: float | None
    epochs: int = 0
    total_s: float = 0.0
    squares: float = 0.0

    def add(self, epoch_s: float) -> None:
        self.epochs, self.total_s, self.squares = self.epochs + 1, self.total_s + epoch_s, self.squares + epoch_s**2

    @property
    def epoch_s(self) -> float:
        return self.total_s / max(self.epochs, 1)

    @property
    def unevenness(self) -> float:
        """The epochs' standard deviation over their mean."""
        variance = self.squares * self.epochs / self.total_s**2 - 1 if self.total_s**2 else 0.0
        return sqrt(variance) if variance > 1e-9 else 0.0


class Scatter(Struct):
    """How far predictions have been off: the running mean of the squared relative error."""

    # The error that is assumed at first. A few lucky predictions prove little, so it shrinks only as they add up.
    assumed: float
    mean_square: float = 0.0
    count: int = 0

    def relative(self, more_evidence: int = 0) -> float:
        return max(sqrt(self.mean_square), self.assumed / (1 + self.count + more_evidence))

    def learn(self, predicted_s: float, actual_s: float) -> None:
        if predicted_s > 0:
            self.count += 1
            error = min(abs(actual_s / predicted_s - 1), 1.0)
            self.mean_square += (error**2 - self.mean_square) / min(self.count, 20)


class Accuracy(Struct):
    """How well a model's times are predicted: before an update has run, and from the pace of its first epochs."""

    unpaced: Scatter = field(default_factory=lambda: Scatter(FIRST_SCATTER))
    paced: Scatter = field(default_factory=lambda: Scatter(FIRST_DRIFT))


def find(
    profiles: dict[str, dict[str, list[Profile]]], name: str, hardware: str, power_limit_w: float | None
) -> Profile | None:
    return next(
        (each for each in profiles.get(name, {}).get(hardware, ()) if each.power_limit_w == power_limit_w), None
    )


def moving_average(average: float | None, value: float) -> float:
    """The average after one more value. With no average yet, it is the value."""
    return value if average is None else DECAY * average + (1 - DECAY) * value
