"""The ask/tell core: it hands out each recipe at most once, and takes scores in any order."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from tacl.config.tune import Algorithm
from tacl_ops.tuner.space import FAILED, Recipe, Score, Scores, Space, Strategy


class Search:
    """Equal seeds and calls give equal recipes. To resume a search, tell a new one what is known.

    The evolutionary algorithms start with `population` members, by default one for each of the `workers`.
    `groups` of positions are what the GA's crossover swaps: by default each alone, and with none it is two-point.
    """

    def __init__(
        self,
        space: Space,
        algorithm: Algorithm = "gp",
        *,
        seed: int | None = None,
        workers: int = 1,
        population: int | None = None,
        generational: bool = False,
        groups: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.space = space
        self.scores: Scores = {}
        rng = np.random.default_rng(seed)
        self._strategy: Strategy
        if algorithm == "random":
            self._strategy = _Random(space, rng)
        elif algorithm == "gp":
            from tacl_ops.tuner.surrogate import Surrogate

            self._strategy = Surrogate(space, rng)
        else:
            from tacl_ops.tuner.restarts import Restarts

            self._strategy = Restarts(space, rng, algorithm, population or workers, generational, groups)

    @property
    def is_exhausted(self) -> bool:
        return len(self.scores) >= self.space.size

    def ask(self) -> Recipe | None:
        """None if the space is exhausted, or the algorithm first needs a score that is outstanding."""
        recipe = None if self.is_exhausted else self._strategy.propose(self.scores)
        if recipe is not None:
            self.scores[recipe] = None
        return recipe

    def expect(self, recipe: Recipe) -> None:
        """Record that a recipe is being tried, although it did not come from `ask`."""
        self.scores.setdefault(recipe, None)

    def tell(self, recipe: Recipe, score: Score | None) -> None:
        """Record a recipe's score. None, or a score that is not finite, is a failure."""
        self.scores[recipe] = score if score and np.isfinite(score).all() else FAILED


class _Random:
    def __init__(self, space: Space, rng: Generator) -> None:
        self._space, self._rng = space, rng

    def propose(self, scores: Scores) -> Recipe:
        return self._space.untried(scores, self._rng)
