"""The recipes that a search may try, and their scores. A recipe gives each tuned setting one of its values."""

import math
from collections.abc import Container, Iterator, Sequence
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from tacl_ops.tuner.evolution.population import Array

# For each setting, the index of its value.
Recipe = tuple[int, ...]


class Space:
    """Setting i has `levels[i]` values. Where it is `ordered`, values with close numbers are alike."""

    def __init__(self, levels: Sequence[int], ordered: Sequence[bool]) -> None:
        self.levels, self.ordered = np.array(levels, np.int64), np.array(ordered, np.bool_)
        self.size = math.prod(levels)

    @classmethod
    def of(cls, choices: Sequence[Sequence[object]]) -> "Space":
        """The space of these choices. A setting is ordered if its values are numbers in rising or falling order."""
        return cls([len(values) for values in choices], [_is_ordered(values) for values in choices])

    def all(self) -> Iterator[Recipe]:
        return product(*map(range, self.levels))

    def sample(self, count: int, rng: Generator) -> Array:
        return rng.integers(self.levels, size=(count, len(self.levels)))

    def untried(self, tried: Container[Recipe], rng: Generator) -> Recipe:
        """A uniformly drawn recipe that is not in `tried`. At least one must exist."""
        while (recipe := tuple(self.sample(1, rng)[0].tolist())) in tried:
            pass
        return recipe


class Score(NamedTuple):
    """`value` is maximised, among the recipes whose `margin` is not negative."""

    value: float
    margin: float = 0.0

    @property
    def merit(self) -> tuple[float, float]:
        """The key by which scores are ranked: first the shortfall of the margin, and then the value."""
        return min(self.margin, 0.0), self.value


FAILED = Score(-math.inf, -math.inf)
# Every recipe that was asked for, with its score once that is known.
Scores = dict[Recipe, Score | None]


class Strategy(Protocol):
    def propose(self, scores: Scores) -> Recipe | None:
        """A recipe that is not in `scores`, or None to wait for a score. At least one such recipe exists."""


def _is_ordered(values: Sequence[object]) -> bool:
    numbers = [value for value in values if isinstance(value, int | float) and not isinstance(value, bool)]
    return len(numbers) == len(values) and sorted(numbers) in (numbers, numbers[::-1])
