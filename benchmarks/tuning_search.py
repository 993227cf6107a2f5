"""Time to a top recipe with 16 simulated workers: tacl's algorithms, random search and Optuna's samplers.

    python benchmarks/tuning_search.py DATA results.jsonl

DATA holds tuning/nas_bench_macro.csv and zeus/. Each run is appended to the second file, and never repeated.
The method "optuna-gp" is Optuna's GPSampler. It needs PyTorch and is slow, so it runs only if --methods names it.
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from pathlib import Path
from statistics import geometric_mean, mean, median
from typing import NamedTuple

import optuna

from tacl.tables import read_table
from tacl_ops.tuner.search import Search
from tacl_ops.tuner.space import Recipe, Score, Space

WORKERS, MOST_TRIALS = 16, 600
OPTUNA_SAMPLERS = {"tpe": optuna.samplers.TPESampler, "optuna-gp": optuna.samplers.GPSampler}
# The metric that each of Zeus's workloads is trained to.
TARGETS = {
    "cifar100": 0.6,
    "imagenet": 0.65,
    "librispeech": 40,
    "movielens-1m": 0.41,
    "sentiment140": 0.84,
    "squad": 84,
}


class Task(NamedTuple):
    name: str
    space: Space
    # Each recipe's time, in units of the mean, and its score.
    trials: dict[Recipe, tuple[float, Score]]
    top: set[Recipe]


def rows_of(path: Path) -> list[dict[str, str]]:
    header, *rows = read_table(path).rows
    return [dict(zip(header.cells, row.cells, strict=True)) for row in rows]


def task(name: str, space: Space, trials: dict[Recipe, tuple[float, Score]], least: float) -> Task:
    unit = mean(took for took, _ in trials.values())
    top = {recipe for recipe, (_, score) in trials.items() if score.margin >= 0 and score.value >= least}
    return Task(name, space, {recipe: (took / unit, score) for recipe, (took, score) in trials.items()}, top)


def nas(data: Path) -> Task:
    """Top: the best 0.1% by accuracy. The layers are plain categories to every method."""
    rows = rows_of(data / "tuning/nas_bench_macro.csv")
    trials = {tuple(map(int, row["arch"])): (float(row["flops"]), Score(float(row["mean_test_acc"]))) for row in rows}
    least = sorted(score.value for _, score in trials.values())[-math.ceil(len(trials) / 1000)]
    return task("nas", Space([3] * 8, [False] * 8), trials, least)


def zeus(data: Path, gpu: str) -> Iterator[Task]:
    """Batch size and power limit. Top: within 1% of the least energy that reaches the target.

    A batch size that missed the target in most runs trains as long as the slowest that reached it, and falls short.
    """
    training, power = rows_of(data / "zeus/summary_train.csv"), rows_of(data / f"zeus/summary_power_{gpu}.csv")
    for dataset, target in TARGETS.items():
        runs = defaultdict(list)
        for row in training:
            if row["dataset"] == dataset and float(row["target_metric"]) == target:
                reached = float(row["target_epoch"] or "nan")
                runs[int(row["batch_size"]), row["optimizer"]].append(math.inf if math.isnan(reached) else reached)
        table = {
            (key[0], int(row["power_limit"])): (median(runs[key]), float(row["time_per_epoch"]), row["average_power"])
            for row in power
            if row["dataset"] == dataset and (key := (int(row["batch_size"]), row["optimizer"])) in runs
        }
        if not table:
            continue
        limits = sorted({limit for _, limit in table})
        batches = sorted({batch for batch, _ in table if all((batch, limit) in table for limit in limits)})
        longest = max(epochs for epochs, _, _ in table.values() if epochs < math.inf)
        space, trials = Space.of([batches, limits]), {}
        for recipe in space.all():
            epochs, epoch_s, watts = table[batches[recipe[0]], limits[recipe[1]]]
            took_s = min(epochs, longest) * epoch_s
            trials[recipe] = took_s, Score(-math.log(took_s * float(watts)), 0.0 if epochs < math.inf else -1.0)
        best = max(score.value for _, score in trials.values() if score.margin >= 0)
        yield task(f"{gpu} {dataset}", space, trials, best - math.log(1.01))


class OptunaSearch:
    """One of Optuna's samplers behind ask and tell. A recipe that it repeats costs no time and no worker."""

    def __init__(self, space: Space, method: str, seed: int, *, constrained: bool) -> None:
        self._study = optuna.create_study(direction="maximize", sampler=OPTUNA_SAMPLERS[method](seed=seed))
        # A penalty would distort a Gaussian process, so that sampler is given the margin as a constraint.
        self._constrained = constrained and method != "tpe"
        kinds = optuna.distributions
        self._space = {
            str(at): kinds.IntDistribution(0, levels - 1) if ordered else kinds.CategoricalDistribution(range(levels))
            for at, (levels, ordered) in enumerate(zip(space.levels.tolist(), space.ordered, strict=True))
        }
        self._open: dict[Recipe, optuna.Trial] = {}
        self._rest = Search(space, "random", seed=seed)

    def ask(self) -> Recipe | None:
        """After five repeats, which it is not told of, a random new recipe takes their place."""
        if self._rest.is_exhausted:
            return None
        for _ in range(5):
            trial = self._study.ask(self._space)
            if (recipe := tuple(trial.params.values())) not in self._rest.scores:
                break
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        else:
            recipe = self._rest.ask()
            self._study.enqueue_trial(dict(zip(self._space, recipe, strict=True)))
            trial = self._study.ask(self._space)
        self._rest.expect(recipe)
        self._open[recipe] = trial
        return recipe

    def tell(self, recipe: Recipe, score: Score) -> None:
        trial = self._open.pop(recipe)
        if self._constrained:
            trial.set_constraint("margin", -score.margin - 0.5)  # Margins are 0 or -1, so the limit lies between them.
        self._study.tell(trial, score.value + (0 if self._constrained else 100 * score.margin))


def time_to_top(task: Task, method: str, seed: int) -> float:
    """Infinite if it takes more than MOST_TRIALS trials."""
    if method in OPTUNA_SAMPLERS:
        constrained = any(score.margin for _, score in task.trials.values())
        search = OptunaSearch(task.space, method, seed, constrained=constrained)
    else:
        search = Search(task.space, method, seed=seed, workers=WORKERS)
    running, now, numbers = [], 0.0, count()
    for _ in range(task.space.size if method == "random" else MOST_TRIALS):
        while len(running) < WORKERS and (recipe := search.ask()):
            heappush(running, (now + task.trials[recipe][0], next(numbers), recipe))
        now, _, recipe = heappop(running)
        if recipe in task.top:
            return now
        search.tell(recipe, task.trials[recipe][1])
    return math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--methods", nargs="+", default=["gp", "tpe", "random", "gomea", "ga"])
    parser.add_argument("--gpus", nargs="*", default=["v100"])
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 30], metavar=("FROM", "TO"))
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tasks = [nas(options.data), *(each for gpu in options.gpus for each in zeus(options.data, gpu))]
    seeds, methods = range(*options.seeds), options.methods
    with options.results.open("a+", buffering=1) as results:
        results.seek(0)
        times = {tuple(key): took for *key, took in map(json.loads, results)}
        for method in methods:
            for each in tasks:
                for seed in seeds:
                    if (key := (each.name, method, seed)) not in times:
                        times[key] = time_to_top(each, method, seed)
                        print(json.dumps([*key, times[key]]), file=results)
    medians = {(each.name, m): median(times[each.name, m, seed] for seed in seeds) for each in tasks for m in methods}
    print(f"| Table | Recipes | Top | Floor | {' | '.join(methods)} |\n{'|---' * (4 + len(methods))}|")
    for each in tasks:
        floor = min(each.trials[recipe][0] for recipe in each.top)
        figures = " | ".join(f"{medians[each.name, method]:#.3g}" for method in methods)
        print(f"| {each.name} | {each.space.size} | {len(each.top)} | {floor:#.3g} | {figures} |")
    if tasks[1:]:
        means = (geometric_mean(medians[each.name, method] for each in tasks[1:]) for method in methods)
        print(f"| Zeus, geometric mean | | | | {' | '.join(f'{each:#.3g}' for each in means)} |")


if __name__ == "__main__":
    main()
