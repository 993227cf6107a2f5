"""What a search found, as figures and as text."""

import json
import math
import re

from msgspec import Struct

from tacl.config.model import ModelConfig
from tacl.core.domain import Energy, Params
from tacl.core.units import show_energy
from tacl_ops.tuner.journal import EPOCHS, Goal, SearchJournal, TrialRecord

PLOT_COLUMNS, PLOT_ROWS = 60, 14
MOST_ALTERNATIVES = 4


class SearchResult(Struct):
    """`best` has every tuned setting that has a value, and is None if no trial reached the goal."""

    model: str
    goal: Goal
    hardware: str | None
    best: Params | None
    winner: TrialRecord | None
    baseline: TrialRecord | None
    spent: Energy
    # None if the winner saves no energy, or the current recipe's is not known.
    pays_back_after_updates: int | None
    toml: str | None
    trials: list[TrialRecord]


def result_of(name: str, model: ModelConfig, journal: SearchJournal, goal: Goal) -> SearchResult:
    winner, baseline, best, updates, toml = goal.best(journal.trials), journal.baseline, None, None, None
    if winner:
        tuned = [*(model.tune.space if model.tune else ()), *winner.params]
        params = journal.subject.current | winner.params
        best = {key: params[key] for key in tuned if key in params}
        toml = _toml(name, model, winner.params)
        if baseline and baseline.metric is not None and baseline.joules > winner.joules:
            updates = math.ceil(journal.spent.total_j / (baseline.joules - winner.joules))
    return SearchResult(
        name, goal, journal.hardware, best, winner, baseline, journal.spent, updates, toml, journal.trials
    )


def progress(entry: TrialRecord, journal: SearchJournal, goal: Goal, of: int | None) -> str:
    done = sum(each.status != "open" for each in journal.counted())
    if entry.metric is None:
        ending = f"{entry.status}: {entry.reason} ({entry.request})"
    else:
        ending = _figures(entry, goal) + ("  <- best" if goal.best(journal.trials) is entry else "")
    return f"[{done}{f'/{of}' if of else ''}] {_pairs(entry.params) or 'the current recipe'}: {ending}"


def summary(result: SearchResult) -> str:
    goal, winner, baseline, spent = result.goal, result.winner, result.baseline, result.spent
    counts = [sum(entry.status == status for entry in result.trials) for status in ("finished", "failed")]
    known = "measured" if not spent.estimated_j else "partly estimated" if spent.measured_j else "estimated"
    lines = [*plot(result), ""]
    if sum(counts):
        energy = f"{show_energy(spent.total_j)} ({known})"
        lines.append(f"Trials on {result.hardware}: {counts[0]} finished and {counts[1]} failed, for {energy}.")
    if baseline and baseline.metric is not None:
        lines.append(f"Current: {_figures(baseline, goal)}")
    if winner is None:
        wanted = f"gave a finite {goal.metric}" if goal.target is None else f"reached {goal.metric} {goal.target:.6g}"
        return "\n".join([*lines, f"No trial {wanted}."]).strip("\n")
    if winner is baseline:
        return "\n".join([*lines, "No trial did better than the current recipe."])
    lines.append(f"Best:    {_figures(winner, goal)}")
    if baseline and result.pays_back_after_updates:
        saved, updates = 1 - winner.joules / baseline.joules, result.pays_back_after_updates
        after = f"{updates:,} update{'s' * (updates > 1)}"
        lines.append(f"It needs {saved:.0%} less energy, so the search has paid for itself after {after}.")
    elif baseline and baseline.metric is not None:
        lines.append("It needs no less energy, so the search pays in the metric alone.")
    if others := alternatives(result):
        lines += [
            "",
            "A better metric for more energy:" if goal.target is not None else "Less energy for a worse metric:",
        ]
        lines += [f"  {_figures(each, goal)}: {_pairs(each.params) or 'the current recipe'}" for each in others]
    return "\n".join([*lines, "", "To use it, set in tacl.toml:", "", result.toml or ""])


def alternatives(result: SearchResult) -> list[TrialRecord]:
    """The trials nearest to the winner on the Pareto front of metric and energy."""
    front, sign = list[TrialRecord](), result.goal.sign
    best = -math.inf
    scored = [(each.joules, -sign * each.metric, each) for each in result.trials if each.metric is not None]
    for _, loss, each in sorted(scored, key=lambda row: row[:2]):
        if -loss > best:
            front.append(each)
            best = -loss
    if result.winner not in front:
        return []
    at = front.index(result.winner)
    return (front[:at][::-1] if result.goal.target is None else front[at + 1 :])[:MOST_ALTERNATIVES]


def plot(result: SearchResult) -> list[str]:
    """Metric against energy. The worst tenth of the trials lie on the edge, so as not to flatten the rest."""
    goal = result.goal
    points = [
        (math.log(max(each.joules, 1e-3)), each.metric, each) for each in result.trials if each.metric is not None
    ]
    if not points:
        return []
    metrics = sorted((metric for _, metric, _ in points), reverse=goal.sign < 0)
    marked = [metric for _, metric, each in points if each is result.baseline or each is result.winner]
    shown = [*metrics[len(metrics) // 10 :], *marked, *([] if goal.target is None else [goal.target])]
    low, high, left, right = min(shown), max(shown), min(x for x, _, _ in points), max(x for x, _, _ in points)

    def place(value: float, start: float, end: float, cells: int) -> int:
        return round(min(max((value - start) / (end - start), 0), 1) * (cells - 1)) if start != end else cells // 2

    grid = [[" "] * PLOT_COLUMNS for _ in range(PLOT_ROWS)]
    if goal.target is not None:
        grid[place(goal.target, high, low, PLOT_ROWS)] = ["-"] * PLOT_COLUMNS
    marks = [(2 if each is result.winner else int(each is result.baseline), x, y) for x, y, each in points]
    for mark, x, y in sorted(marks):
        grid[place(y, high, low, PLOT_ROWS)][place(x, left, right, PLOT_COLUMNS)] = "oCB"[mark]
    labels = {0: f"{high:.4g}", PLOT_ROWS - 1: f"{low:.4g}"}
    least, most = show_energy(math.exp(left)), show_energy(math.exp(right))
    return [
        f"{goal.metric} (B: best, C: current{'' if goal.target is None else ', -: to reach'})",
        *(f"{labels.get(row, ''):>10} |{''.join(cells).rstrip()}" for row, cells in enumerate(grid)),
        f"{'':>10} +{'-' * PLOT_COLUMNS}",
        f"{'':>12}{least}{'energy of one run, logarithmic':^{PLOT_COLUMNS - len(least) - len(most)}}{most}",
    ]


def _figures(entry: TrialRecord, goal: Goal) -> str:
    return f"{goal.metric} {entry.metric:.6g} for {show_energy(entry.joules)}"


def _toml(name: str, model: ModelConfig, changes: Params) -> str:
    """The lines of tacl.toml that select a recipe. They repeat the model's other `params`, which they replace."""
    lines, params = [f"[models.{_key(name)}]"], model.params | changes
    if model.epochs and EPOCHS in changes:
        lines.append(f"{EPOCHS} = {changes[EPOCHS]}")
    return "\n".join([*lines, f"params = {_value(params)}"])


def _pairs(params: Params) -> str:
    return ", ".join(f"{_key(name)} = {_value(value)}" for name, value in params.items())


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {_pairs(value)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)
