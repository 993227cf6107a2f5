import math
import pickle
import random
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tacl.config.tune import Algorithm
from tacl_ops.tuner.search import Search
from tacl_ops.tuner.space import Score, Space

ALGORITHMS = get_args(Algorithm)


def bowl(recipe):
    return Score(-sum((gene - 7) ** 2 for gene in recipe))


def search_for(search, trials, score):
    for _ in range(trials):
        search.tell(recipe := search.ask(), score(recipe))
    return max(search.scores, key=lambda recipe: search.scores[recipe].merit)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=8)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 20), st.integers(0, 99))
def test_every_recipe_comes_exactly_once_whatever_the_order_and_the_scores(algorithm, levels, workers, seed):
    space, rng = Space(levels, [count % 2 for count in levels]), random.Random(seed)
    search = Search(
        space, algorithm, seed=seed, workers=workers, generational=seed % 2, groups=[None, []][seed % 3 > 1]
    )
    asked, running = [], []
    while not search.is_exhausted:
        while len(running) < workers and (recipe := search.ask()):
            asked.append(recipe)
            running.append(recipe)
        scores = [None, Score(math.nan), Score(0.0), Score(1e300), Score(rng.random(), rng.random() - 0.5)]
        search.tell(running.pop(rng.randrange(len(running))), rng.choice(scores))
    assert sorted(asked) == list(space.all()) and search.ask() is None


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if not name.endswith("sync")])
def test_an_asynchronous_search_fills_every_worker(algorithm):
    search = Search(Space([9] * 4, [True] * 4), algorithm, seed=0)
    assert len({search.ask() for _ in range(40)} - {None}) == 40


@pytest.mark.parametrize("algorithm", ["gp", "gomea", "ga"])
def test_a_resumed_search_repeats_nothing(algorithm):
    space = Space([5] * 3, [True] * 3)
    first, second = Search(space, algorithm, seed=1), Search(space, algorithm, seed=1)
    search_for(first, 20, bowl)
    for recipe, score in first.scores.items():
        second.tell(recipe, score)
    second.expect(under_way := first.ask())
    assert {second.ask() for _ in range(20)}.isdisjoint([*first.scores, under_way, None])


@pytest.mark.parametrize(("algorithm", "trials"), [("gp", 40), ("gomea", 700), ("ga", 700)])
def test_it_finds_the_best_of_160_000_recipes_nearly(algorithm, trials):
    search = Search(Space([20] * 4, [True] * 4), algorithm, seed=0, groups=[[3, 0], [1], [2]])
    assert bowl(search_for(search, trials, bowl)).value >= -2


def test_it_finds_the_cheapest_recipe_that_reaches_the_margin_beside_a_region_that_fails():
    def score(recipe):
        size, epochs, rate = recipe
        return None if rate > 12 else Score(-size - epochs, min(size - 9, epochs - 4) - abs(rate - 10) / 3)

    size, epochs, _ = search_for(Search(Space([20] * 3, [True] * 3), seed=0), 70, score)
    assert 13 <= size + epochs <= 16


def test_a_slow_optimum_is_found_although_quick_recipes_report_first():
    search, running, now_s = Search(Space([30] * 2, [True] * 2), seed=0), {}, 0.0
    while search.scores.get((29, 29)) is None:
        while len(running) < 8:
            running[recipe] = now_s + 1.1 ** sum(recipe := search.ask())
        now_s = running.pop(recipe := min(running, key=running.get))
        search.tell(recipe, Score(sum(recipe)))
    assert len(search.scores) < 60


def test_only_sorted_numbers_are_ordered():
    assert Space.of([[1, 2.5], [9, 3, 1], [1, 3, 2], ["a", "b"], [False, True]]).ordered.tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("algorithm", ["gp", "gomea"])
def test_as_an_optuna_sampler(algorithm):
    optuna = pytest.importorskip("optuna")
    from tacl_ops.tuner.sampler import TaclSampler

    def objective(trial):
        rate, depth = trial.suggest_float("rate", 1e-5, 1, log=True), trial.suggest_int("depth", 2, 20, step=3)
        share, kind = (
            trial.suggest_float("share", 0, 0.3, step=0.1),
            trial.suggest_categorical("kind", ["a", "b", None]),
        )
        if kind == "a":
            raise optuna.TrialPruned
        extra = trial.suggest_float("extra", 0, 0.01) if kind == "b" else 0
        return (math.log10(rate) + 3) ** 2 + abs(depth - 11) / 3 + share + extra + trial.suggest_int("fixed", 0, 0)

    study = optuna.create_study(sampler=TaclSampler(algorithm, seed=0))
    study.optimize(objective, 20)
    study.sampler = pickle.loads(pickle.dumps(study.sampler))
    study.enqueue_trial({"rate": 0.123456, "depth": 2, "share": 0.0, "kind": None})
    study.optimize(objective, 30 if algorithm == "gp" else 150, n_jobs=1)
    assert study.best_value < 0.2
    assert len({str(trial.params) for trial in study.trials}) == len(study.trials)
