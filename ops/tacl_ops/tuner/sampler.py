"""The search algorithms as an Optuna sampler: `optuna.create_study(sampler=TaclSampler())`."""

import math
import threading
from typing import Any

from tacl.config.tune import MOST_SETTINGS, MOST_VALUES, Algorithm, Range
from tacl.errors import TaclError
from tacl.system import extras
from tacl_ops.tuner.search import Search
from tacl_ops.tuner.space import Recipe, Score, Space

try:
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.samplers import BaseSampler, RandomSampler
    from optuna.search_space import intersection_search_space
    from optuna.study import Study, StudyDirection
    from optuna.trial import FrozenTrial, TrialState
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(extras.missing("TaclSampler", "optuna")) from error


class TaclSampler(BaseSampler):
    """Searches the parameters that all completed trials share. Others, and the first trials, are drawn at random.

    A range is cut into `steps` values. Optuna cannot be told to wait, so at a barrier, or once every recipe has
    been tried, trials are random too. Failed and pruned trials count as failures.
    """

    def __init__(
        self, algorithm: Algorithm = "gp", *, seed: int | None = None, workers: int = 1, steps: int = MOST_VALUES
    ) -> None:
        if not 2 <= steps <= MOST_VALUES:
            raise TaclError(f"steps = {steps} must be from 2 to {MOST_VALUES}")
        self._algorithm, self._seed, self._workers, self._steps = algorithm, seed, workers, steps
        self._random, self._lock = RandomSampler(seed), threading.Lock()
        self._subject: tuple[str, dict[str, BaseDistribution]] | None = None
        self._values: dict[str, list[Any]] = {}
        self._search: Search | None = None
        # By trial number: the recipes handed out here, and the trials whose results the search has been told.
        self._asked: dict[int, Recipe] = {}
        self._told: set[int] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def reseed_rng(self) -> None:
        self._random.reseed_rng()

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        if len(study.directions) > 1:
            raise TaclError(f"TaclSampler takes one objective, and the study has {len(study.directions)}")
        shared = intersection_search_space(study.get_trials(deepcopy=False))
        fitting = [name for name, each in shared.items() if 1 < len(self._grid(each)) <= MOST_VALUES]
        return {name: shared[name] for name in fitting[:MOST_SETTINGS]}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        with self._lock:
            if self._search is None or self._subject != (study.study_name, search_space):
                self._subject, self._asked, self._told = (study.study_name, search_space), {}, set()
                self._values = {name: self._grid(each) for name, each in search_space.items()}
                space = Space.of(list(self._values.values()))
                self._search = Search(space, self._algorithm, seed=self._seed, workers=self._workers)
            self._catch_up(self._search, study, search_space)
            if (recipe := self._search.ask()) is None:
                return {}
            self._asked[trial.number] = recipe
            return {name: values[gene] for (name, values), gene in zip(self._values.items(), recipe, strict=True)}

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._random.sample_independent(study, trial, param_name, param_distribution)

    def _catch_up(self, search: Search, study: Study, space: dict[str, BaseDistribution]) -> None:
        """Tell the search of the study's trials, including those of other processes and of earlier runs."""
        sign = 1 if study.direction == StudyDirection.MAXIMIZE else -1
        for trial in study.get_trials(deepcopy=False):
            if trial.number in self._told:
                continue
            recipe = None
            if all(trial.distributions.get(name) == each for name, each in space.items()):
                recipe = tuple(_nearest(self._values[name], each, trial.params[name]) for name, each in space.items())
            if trial.state.is_finished():
                self._told.add(trial.number)
                # An enqueued trial may have run other values than it was handed.
                if (asked := self._asked.pop(trial.number, recipe)) and asked != recipe:
                    search.tell(asked, None)
                if recipe:
                    search.tell(recipe, Score(sign * trial.values[0]) if trial.state == TrialState.COMPLETE else None)
            elif recipe:
                search.expect(recipe)

    def _grid(self, each: BaseDistribution) -> list[Any]:
        if isinstance(each, CategoricalDistribution):
            return list(each.choices)
        assert isinstance(each, FloatDistribution | IntDistribution)
        if each.single():
            return [each.low]
        if each.step is None or each.log:
            return list(Range(low=each.low, high=each.high, log=each.log, steps=self._steps).values())
        counts = Range(low=0, high=round((each.high - each.low) / each.step), steps=self._steps).values()
        return [min(each.low + count * each.step, each.high) for count in counts]


def _nearest(values: list[Any], each: BaseDistribution, value: Any) -> int:
    if isinstance(each, CategoricalDistribution):
        return int(each.to_internal_repr(value))
    return min(range(len(values)), key=lambda gene: math.fabs(values[gene] - value))
