#!/usr/bin/env python3
"""The solver a user would reach for instead: OR-Tools CP-SAT, every request known, each run whole, at a flat price."""

from __future__ import annotations

import argparse
from math import ceil
from pathlib import Path

from ortools.sat.python import cp_model
from references import first_fit
from scenario import Leg, Mode, Scenario, load, write_legs

SCALE = 10_000  # CP-SAT's objective is in integers


def on_workers(scenario: Scenario, runs: list[tuple[int, str, Mode]]) -> list[Leg]:
    """Give each (start, request, mode) a worker of its class; the class's capacity guarantees a free one."""
    free = {name: [0.0] * c.count for name, c in scenario.classes.items()}
    ledger = []
    for start, id_, mode in sorted(runs, key=lambda run: run[0]):
        request, workers = scenario.requests[id_], free[mode.worker_class]
        worker = workers.index(min(workers))
        workers[worker] = end = start + request.epochs * mode.epoch_s(request.samples)
        ledger.append(Leg(id_, f"{mode.worker_class}-{worker + 1}", mode.power_limit_w, start, end, request.epochs))
    return ledger


def solve(scenario: Scenario, budget_s: float, threads: int) -> list[Leg]:
    """One cumulative constraint per class, started from the first-fit schedule, which is also the fallback."""
    start_from = {leg.requests: leg for leg in first_fit(scenario)}
    horizon = 2 * ceil(max(leg.end_s for leg in start_from.values()))
    model = cp_model.CpModel()
    intervals: dict[str, list[cp_model.IntervalVar]] = {name: [] for name in scenario.classes}
    hint_free: dict[str, int] = {}
    choices, costs = [], []
    for id_, hint in start_from.items():
        request = scenario.requests[id_]
        start = model.new_int_var(ceil(request.arrival_s), horizon, "")
        over, missed = model.new_int_var(0, horizon, ""), model.new_bool_var("")
        hint_start = max(ceil(request.arrival_s), hint_free.get(hint.worker, 0))
        chosen, seconds = [], []
        for mode in scenario.modes(request.profile):
            takes = request.epochs * mode.epoch_s(request.samples)
            chosen.append(model.new_bool_var(""))
            seconds.append(ceil(takes - 1e-6))
            intervals[mode.worker_class].append(
                model.new_optional_fixed_size_interval_var(start, seconds[-1], chosen[-1], "")
            )
            costs.append(round(SCALE * scenario.extra_kw(mode) * scenario.priced_hours(0, takes)) * chosen[-1])
            choices.append((start, id_, mode, chosen[-1]))
            hinted = (hint.worker.rpartition("-")[0], hint.power_limit_w) == (mode.worker_class, mode.power_limit_w)
            model.add_hint(chosen[-1], hinted)
            if hinted:
                hint_free[hint.worker] = hint_start + seconds[-1]
        model.add_exactly_one(chosen)
        model.add(start + cp_model.LinearExpr.weighted_sum(chosen, seconds) <= int(request.deadline_s) + over)
        model.add(over == 0).only_enforce_if(~missed)
        hint_over = max(0, hint_free[hint.worker] - int(request.deadline_s))
        for variable, value in ((start, hint_start), (over, hint_over), (missed, hint_over > 0)):
            model.add_hint(variable, value)
        costs.append(round(SCALE * request.weight * scenario.miss_cost) * missed)
        costs.append(round(SCALE * request.weight * scenario.late_cost_per_hour / 3600) * over)
    for name, runs in intervals.items():
        model.add_cumulative(runs, [1] * len(runs), scenario.classes[name].count)
    model.minimize(sum(costs))
    solver = cp_model.CpSolver()
    solver.parameters.max_time_in_seconds, solver.parameters.num_workers = budget_s, threads
    if solver.solve(model) not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        return list(start_from.values())
    return on_workers(
        scenario, [(solver.value(start), id_, mode) for start, id_, mode, on in choices if solver.value(on)]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenario", type=Path)
    parser.add_argument("legs", type=Path)
    parser.add_argument("--budget", type=float, default=30, help="seconds")
    parser.add_argument("--threads", type=int, default=8, help="its search portfolio needs 8, even on fewer cores")
    args = parser.parse_args()
    write_legs(args.legs, solve(load(args.scenario), args.budget, args.threads))
