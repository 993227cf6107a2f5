"""Runs an evolutionary algorithm on real trials, with no recipe tried twice and no population size to choose."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.random import Generator

from tacl_ops.tuner.evolution.ecga import Ecga
from tacl_ops.tuner.evolution.ga import Ga
from tacl_ops.tuner.evolution.gomea import Gomea
from tacl_ops.tuner.evolution.population import WAIT, Population
from tacl_ops.tuner.space import FAILED, Recipe, Score, Scores, Space

SMALLEST, LARGEST = 8, 256
# A population has converged once it offers this many known recipes in a row for each member.
PATIENCE = 10


class _PopulationRun:
    """One population, and the recipes that its slots wait for."""

    def __init__(self, population: Population, genes_of: Sequence[int]) -> None:
        self._population, self._genes_of = population, genes_of
        self.waiting: dict[int, Recipe] = {}

    def propose(self, scores: Scores) -> Recipe | None:
        population = self._population
        for slot, recipe in list(self.waiting.items()):
            if score := scores[recipe]:
                population.tell(slot, _fitness(score))
                del self.waiting[slot]
        for _ in range(PATIENCE * population.size):
            if (slot := population.ask()) == WAIT:
                break
            recipe = tuple(population.offered[slot, self._genes_of].tolist())
            if score := scores.get(recipe):
                population.tell(slot, _fitness(score))
                continue
            self.waiting[slot] = recipe
            if recipe not in scores:
                return recipe
        return None


class Restarts:
    """When no population offers a new recipe, one of twice the size is added. Synchronous algorithms wait instead."""

    def __init__(
        self,
        space: Space,
        rng: Generator,
        algorithm: str,
        size: int,
        generational: bool,
        groups: Sequence[Sequence[int]] | None,
    ) -> None:
        self._space, self._rng, self._generational = space, rng, generational
        self._family, _, self._mode = algorithm.partition("-")
        self._size = min(max(size, SMALLEST), LARGEST)
        singles = [[position] for position in range(len(space.levels))]
        # The genes of a group lie side by side.
        self._order = [position for group in groups or singles for position in group]
        ends = accumulate(map(len, singles if groups is None else groups), initial=0)
        self._blocks = np.array(list(pairwise(ends)), np.int64).reshape(-1, 2)
        self._runs: list[_PopulationRun] = []

    def propose(self, scores: Scores) -> Recipe | None:
        for run in list(self._runs):
            if recipe := run.propose(scores):
                return recipe
            if not run.waiting:
                self._runs.remove(run)
        if self._runs and self._mode == "sync":
            return None
        self._runs.append(_PopulationRun(self._populate(), np.argsort(self._order).tolist()))
        self._size = min(2 * self._size, LARGEST)
        return self._runs[-1].propose(scores) or self._space.untried(scores, self._rng)

    def _populate(self) -> Population:
        common = self._space.levels[self._order], self._size, self._rng, self._mode == "sync"
        if self._family == "gomea":
            return Gomea(*common, immediate=not self._mode)
        if self._family == "ecga":
            return Ecga(*common, self._generational)
        return Ga(*common, self._generational, self._blocks)


def _fitness(score: Score) -> float:
    """A score as one number that ranks as `Score.merit` does, for values of any size."""
    if score == FAILED:
        return -1e9
    return math.asinh(score.value) if score.margin >= 0 else math.asinh(score.margin) - 1000
