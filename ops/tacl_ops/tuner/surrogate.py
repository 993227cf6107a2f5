"""Bayesian optimisation: try the recipe that Gaussian processes expect to improve most on the best so far."""

import math

import numpy as np
from numpy.random import Generator
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize
from scipy.special import log_ndtr, ndtr, ndtri
from scipy.stats import rankdata

from tacl_ops.tuner.evolution.population import Array
from tacl_ops.tuner.space import FAILED, Recipe, Score, Scores, Space

# Until this many recipes have a score, each is the most novel of a few drawn at random.
FIRST_SCORES, FIRST_DRAWS = 2, 64
# A process learns from at most this many recipes: the best half, and a sample of the rest.
MOST_SCORES = 256
CANDIDATES, PARENTS = 1024, 8
# Length scales are fitted again when the scores have grown by this factor.
REFIT = 1.25
# The means and deviations of the priors on the logarithms of a setting's weight, the signal and the noise.
WEIGHT_PRIOR, SIGNAL_PRIOR, NOISE_PRIOR = (1.0, 1.5), (0.0, 1.0), (-4.0, 1.5)
# The additive kernel's share of the signal, and how many of its length scales an ordered setting spans.
ADDITIVE_SHARE, ADDITIVE_SPAN = 0.6, 3.0
ROOT_5 = math.sqrt(5)


class GaussianProcess:
    """A Gaussian process: Matérn 5/2 kernels on each setting alone, plus one on a weighted distance in all."""

    def __init__(self, space: Space) -> None:
        self._space, count = space, len(space.levels)
        weight = WEIGHT_PRIOR[0] - math.log(count), WEIGHT_PRIOR[1]
        self._prior, self._spread = np.array([weight] * count + [SIGNAL_PRIOR, NOISE_PRIOR]).T
        self._logs, self._fitted = self._prior, 0

    def predict(self, known: Array, values: Array, pending: Array, at: Array) -> tuple[Array, Array]:
        """The means and deviations at `at`. `pending` recipes count as scoring their means, which lowers deviations."""
        if len(values) >= REFIT * self._fitted:
            self._fit(known, values)
        rows, count = np.vstack([known, pending]), len(known)
        signal, noise = np.exp(self._logs[-2:])
        lower = np.linalg.cholesky(self._kernel(rows, rows) + noise * np.eye(len(rows)))
        solved = solve_triangular(lower, self._kernel(rows, at), lower=True, check_finite=False)
        mean = solved[:count].T @ solve_triangular(lower[:count, :count], values, lower=True)
        return mean, np.sqrt(np.maximum(signal - (solved**2).sum(axis=0), 1e-12))

    def _features(self, recipes: Array) -> tuple[Array, Array]:
        """Columns whose squared differences add up to at most 1 for a setting, and each column's setting."""
        columns = [
            genes[:, None] / max(levels - 1, 1) if ordered else (genes[:, None] == np.arange(levels)) / math.sqrt(2)
            for genes, levels, ordered in zip(recipes.T, self._space.levels, self._space.ordered, strict=True)
        ]
        return np.hstack(columns), np.repeat(np.arange(len(columns)), [each.shape[1] for each in columns])

    def _kernel(self, rows: Array, columns: Array) -> Array:
        (one, settings), (other, _) = self._features(rows), self._features(columns)
        weights = np.exp(self._logs[settings])
        squares = (one**2 @ weights)[:, None] + other**2 @ weights - 2 * (one * weights) @ other.T
        joint = (1 - ADDITIVE_SHARE) * _matern(np.sqrt(np.maximum(squares, 0)))
        return math.exp(self._logs[-2]) * (joint + self._additive(rows, columns))

    def _additive(self, rows: Array, columns: Array) -> Array:
        total = np.zeros((len(rows), len(columns)))
        for one, other, levels, ordered in zip(rows.T, columns.T, self._space.levels, self._space.ordered, strict=True):
            by_gap = _matern(np.linspace(0, ADDITIVE_SPAN, levels)) if ordered else np.arange(levels) == 0
            total += by_gap[np.abs(one[:, None] - other)]
        return ADDITIVE_SHARE / len(self._space.levels) * total

    def _fit(self, known: Array, values: Array) -> None:
        """Set the settings' weights, the signal and the noise to their most probable values."""
        space, count = self._space, len(values)
        gaps = known[:, None] - known
        squares = np.where(space.ordered, (gaps / np.maximum(space.levels - 1, 1)) ** 2, gaps != 0)
        additive = self._additive(known, known)

        def cost(logs: Array) -> tuple[float, Array]:
            weights, (signal, noise) = np.exp(logs[:-2]), np.exp(logs[-2:])
            distance = np.sqrt(squares @ weights)
            joint = (1 - ADDITIVE_SHARE) * signal
            kernel = joint * _matern(distance) + signal * additive
            factor = cho_factor(kernel + noise * np.eye(count), lower=True)
            inverse = cho_solve(factor, np.eye(count))
            solved, offsets = inverse @ values, (logs - self._prior) / self._spread
            slope = (inverse - np.outer(solved, solved)) / 2
            by_square = -5 / 6 * joint * (1 + ROOT_5 * distance) * np.exp(-ROOT_5 * distance)
            by_weight = np.tensordot(slope * by_square, squares, 2) * weights
            gradient = np.append(by_weight, [(slope * kernel).sum(), noise * np.trace(slope)])
            total = values @ solved / 2 + np.log(np.diag(factor[0])).sum() + offsets @ offsets / 2
            return total, gradient + offsets / self._spread

        bounds = [(-10, 7)] * len(self._logs)
        self._logs = minimize(cost, self._logs, jac=True, bounds=bounds, options={"maxiter": 20}).x
        self._fitted = count


class Surrogate:
    """One process models the value, and another whether a recipe reaches its margin or fails."""

    def __init__(self, space: Space, rng: Generator) -> None:
        self._space, self._rng = space, rng
        self._value, self._margin = GaussianProcess(space), GaussianProcess(space)

    def propose(self, scores: Scores) -> Recipe:
        ranked = sorted(((score.merit, recipe, score) for recipe, score in scores.items() if score), reverse=True)
        if len(ranked) < FIRST_SCORES or ranked[0][2] == FAILED:
            return self._novel(scores)
        if len(ranked) > MOST_SCORES:
            half = MOST_SCORES // 2
            ranked[half:] = [ranked[half + at] for at in self._rng.choice(len(ranked) - half, half, replace=False)]
        known = np.array([recipe for _, recipe, _ in ranked])
        under_way = [recipe for recipe, score in scores.items() if not score]
        pending = np.array(under_way[-MOST_SCORES:], int).reshape(-1, known.shape[1])
        candidates = self._candidates(known[:PARENTS], scores)
        acquisition = self._acquisition(known, [score for _, _, score in ranked], pending, candidates)
        return tuple(candidates[acquisition.argmax()].tolist())

    def _novel(self, scores: Scores) -> Recipe:
        """A random recipe that has few values equal or close to those of earlier recipes."""
        space, earlier = self._space, np.array(list(scores)[-MOST_SCORES:], int).reshape(-1, len(self._space.levels))
        drawn = [space.untried(scores, self._rng) for _ in range(FIRST_DRAWS)]
        gaps = np.abs(np.array(drawn)[:, None] - earlier)
        reach = np.where(space.ordered, np.maximum(space.levels / max(len(earlier), 1), 1), 1)
        return drawn[int((np.maximum(1 - gaps / reach, 0).sum(axis=2) ** 2).sum(axis=1).argmin())]

    def _acquisition(self, known: Array, scores: list[Score], pending: Array, candidates: Array) -> Array:
        """The logarithm of the expected improvement, times the chance of reaching the margin."""
        values, margins = np.array(scores).T
        acquisition, ran = np.zeros(len(candidates)), np.isfinite(values)
        if (margins < 0).any():
            normal = _normal(np.append(margins, -1e-300))
            mean, deviation = self._margin.predict(known, normal[:-1], pending, candidates)
            acquisition += log_ndtr((mean - normal[-1]) / deviation)
        if margins[0] >= 0:
            normal = _normal(values[ran])
            mean, deviation = self._value.predict(known[ran], normal, pending, candidates)
            lead = np.maximum((mean - normal[0]) / deviation, -30)
            acquisition += np.log(deviation * (lead * ndtr(lead) + np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi)))
        return acquisition

    def _candidates(self, parents: Array, scores: Scores) -> Array:
        """All untried recipes of a small space. In a large one, random recipes and mutants of the best."""
        space, rng = self._space, self._rng
        if space.size <= CANDIDATES:
            return rng.permutation(np.array([recipe for recipe in space.all() if recipe not in scores]))
        drawn = space.sample(CANDIDATES, rng)
        bases = parents[rng.integers(len(parents), size=CANDIDATES)]
        steps = np.rint(rng.normal(size=drawn.shape) * np.maximum(space.levels / 8, 1)).astype(int)
        near = np.where(space.ordered, np.clip(bases + steps, 0, space.levels - 1), drawn)
        rates = rng.choice([1.5, 3.0], (CANDIDATES, 1)) / len(space.levels)
        mutants = np.where(rng.random(drawn.shape) < rates, np.where(rng.random(drawn.shape) < 0.7, near, drawn), bases)
        recipes = dict.fromkeys(map(tuple, np.vstack([mutants, drawn[: CANDIDATES // 4]]).tolist()))
        return np.array([recipe for recipe in recipes if recipe not in scores] or [space.untried(scores, rng)])


def _matern(distance: Array) -> Array:
    scaled = ROOT_5 * distance
    kernel: Array = (1 + scaled + scaled**2 / 3) * np.exp(-scaled)
    return kernel


def _normal(values: Array) -> Array:
    """Ranks as a standard normal's quantiles, so that neither a metric's scale nor its outliers matter."""
    quantiles: Array = ndtri((rankdata(values) - 0.5) / len(values))
    return quantiles
