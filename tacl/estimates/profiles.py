"""How long, how hungry and how large a model's training is on some hardware, learnt from the legs that ran there."""

from math import inf

from msgspec import Struct

# Each leg counts this much less with every later one, so that a profile follows change within a few updates.
MEMORY = 0.7
# The relative error assumed of a learnt profile that has not been put to the test yet.
FIRST_SCATTER = 0.25


class Line(Struct):
    """A quantity that is so much per sample, plus a fixed amount. Neither part is ever negative."""

    per_sample: float = 0.0
    fixed: float = 0.0
    points: list[tuple[float, float]] = []

    def at(self, samples: float) -> float:
        return self.per_sample * samples + self.fixed

    def most_samples(self, limit: float) -> float:
        """How many samples keep it within the limit, give or take rounding. Negative if none do."""
        if not self.per_sample:
            return inf if self.fixed <= limit else -1.0
        return (limit * (1 + 1e-12) - self.fixed) / self.per_sample

    def learn(self, samples: float, value: float, *, fixed_share: float) -> None:
        """Fit the recent points. While they all have about one size, `fixed_share` of the value is taken as fixed."""
        self.points = [*self.points[-11:], (samples, value)]
        weighted = [(MEMORY**age, x, y) for age, (x, y) in enumerate(reversed(self.points))]
        total = sum(w for w, _, _ in weighted)
        mean_x = sum(w * x for w, x, _ in weighted) / total
        mean_y = sum(w * y for w, _, y in weighted) / total
        if mean_x < 1e-9:
            self.per_sample, self.fixed = 0.0, mean_y
            return
        # Ridge regression towards the assumed split: sizes that differ by a few per cent are mostly noise.
        ridge = (0.05 * mean_x) ** 2
        steepest = mean_y / mean_x
        spread = sum(w * (x - mean_x) ** 2 for w, x, _ in weighted)
        together = sum(w * (x - mean_x) * (y - mean_y) for w, x, y in weighted)
        slope = (together + ridge * (1 - fixed_share) * steepest) / (spread + ridge)
        self.per_sample = min(max(slope, 0.0), steepest)
        self.fixed = max(mean_y - self.per_sample * mean_x, 0.0)


class Profile(Struct):
    """One model on one kind of hardware at one power limit. `watts` is above idle."""

    power_limit_w: float | None
    epoch_s: Line
    memory_gb: Line
    watts: float = 0.0
    # The time of a first leg, and of a later one, that is not spent in epochs.
    startup_s: float = 0.0
    handover_s: float | None = None
    given: bool = False
    legs: int = 0
    # An epoch's energy as a throttled guest, over that alone. It fades with each leg alone, so sharing is tried again.
    shared_energy: float = 1.0

    def learn_leg(self, *, samples: float, epoch_s: float, around_s: float, resumed: bool, watts: float) -> None:
        self.epoch_s.learn(samples, epoch_s, fixed_share=0.2)
        self.watts = follow(self.watts if self.legs else None, watts)
        if resumed:
            self.handover_s = follow(self.handover_s, around_s)
        if not resumed or not self.legs:
            self.startup_s = follow(self.startup_s if self.legs else None, around_s)
        self.legs += 1
        self.shared_energy += (1 - self.shared_energy) / 10


class Scatter(Struct):
    """How far a profile's predictions have been off: the running mean of the squared relative error."""

    mean_square: float = 0.0
    count: int = 0

    @property
    def relative(self) -> float:
        return float(self.mean_square**0.5)

    def learn(self, predicted_s: float, actual_s: float) -> None:
        if predicted_s > 0:
            self.count += 1
            error = min(abs(actual_s / predicted_s - 1), 1.0)
            self.mean_square += (error**2 - self.mean_square) / min(self.count, 20)


def follow(average: float | None, value: float) -> float:
    return value if average is None else MEMORY * average + (1 - MEMORY) * value
