"""What a schedule is held against: two things people do today, and a floor under all schedules."""

from __future__ import annotations

from itertools import pairwise, product

import numpy as np
from scenario import Leg, Mode, Request, Scenario
from scipy.optimize import linprog
from scipy.sparse import coo_matrix


def _in_arrival_order(scenario: Scenario, careful: bool) -> list[Leg]:
    """Run each request whole, unmerged, at its class's highest power limit."""
    free = {name: np.zeros(c.count) for name, c in scenario.classes.items()}
    model_free: dict[str, float] = {}
    ledger = []
    for request in sorted(scenario.requests.values(), key=lambda r: r.arrival_s):
        ready = max(request.arrival_s, model_free.get(request.model, 0.0) if request.model else 0.0)
        uncapped = {
            m.worker_class: m for m in sorted(scenario.modes(request.profile), key=lambda m: m.power_limit_w or np.inf)
        }
        options = []
        for name, mode in uncapped.items():
            worker = int(free[name].argmin())
            start, takes = max(ready, free[name][worker]), request.epochs * mode.epoch_s(request.samples)
            if not careful:
                rank = (0, free[name][worker], 0.0)
            elif start + takes <= request.deadline_s:
                rank = (0, start, takes * scenario.extra_kw(mode))
            else:
                rank = (1, start + takes, 0.0)
            options.append((rank, name, worker, start, start + takes * request.slowdown))
        _, name, worker, start, end = min(options)
        free[name][worker] = model_free[request.model] = end
        ledger.append(Leg(request.id, f"{name}-{worker + 1}", uncapped[name].power_limit_w, start, end, request.epochs))
    return ledger


def queue(scenario: Scenario) -> list[Leg]:
    """A plain task queue: the worker idle for longest takes the oldest request."""
    return _in_arrival_order(scenario, careful=False)


def first_fit(scenario: Scenario) -> list[Leg]:
    """A careful script: of the workers that meet the bound, the first free, then the thriftiest."""
    return _in_arrival_order(scenario, careful=True)


def floor(scenario: Scenario) -> float | None:
    """An energy cost that no schedule meeting every bound can go below.

    None if there is no such schedule, or if wasting energy can pay (a negative price).
    """
    if min(scenario.tariff_prices) < 0:
        return None
    requests = sorted(scenario.requests.values(), key=lambda r: r.arrival_s)
    return (_merged_floor if any(r.model for r in requests) else _fluid_floor)(scenario, requests)


def _least_kwh(scenario: Scenario, group: list[Request]) -> float:
    """One merged update, alone in the cluster, split between the best two modes that meet its bounds."""
    window = min(r.deadline_s for r in group) - group[-1].arrival_s
    samples, epochs = sum(r.samples for r in group), max(r.epochs for r in group) * max(r.slowdown for r in group)
    runs = [(epochs * m.epoch_s(samples), scenario.extra_kw(m) / 3600) for m in scenario.modes(group[0].profile)]
    least = np.inf
    for (fast_s, fast_rate), (slow_s, slow_rate) in product(runs, runs):
        if fast_s <= window:
            slow = 1.0 if slow_s <= window else (window - fast_s) / (slow_s - fast_s)
            least = min(least, slow * slow_s * slow_rate + (1 - slow) * fast_s * fast_rate)
    return least


def _merged_floor(scenario: Scenario, requests: list[Request]) -> float | None:
    """Each model's best grouping of its requests, knowing the future, with workers to spare, at the lowest price."""
    models: dict[str, list[Request]] = {}
    for request in requests:
        models.setdefault(request.model or request.id, []).append(request)
    kwh = 0.0
    for own in models.values():
        best = [0.0]
        for end in range(1, len(own) + 1):
            best.append(min(best[start] + _least_kwh(scenario, own[start:end]) for start in range(end)))
        kwh += best[-1]
    return kwh * min(scenario.tariff_prices) if kwh < np.inf else None


def _fluid_floor(scenario: Scenario, requests: list[Request]) -> float | None:
    """A linear programme that knows the future, splits work freely and moves it at no charge."""
    bucket_s = float(np.median([r.bound_s for r in requests])) / 6
    horizon = max(r.deadline_s for r in requests) + bucket_s
    edges = np.union1d(np.arange(0, horizon, bucket_s), [s for s in scenario.tariff_starts if s < horizon])
    widths = np.diff(edges)
    price = np.array([scenario.priced_hours(a, b) for a, b in pairwise(edges)]) / widths
    names = list(scenario.classes)
    limits = [width * scenario.classes[name].count for name in names for width in widths]
    columns: list[tuple[float, int, int, int, float]] = []  # cost, class row, window row, request, epochs per second
    for index, request in enumerate(requests):
        window = np.minimum(edges[1:], request.deadline_s) - np.maximum(edges[:-1], request.arrival_s)
        modes: list[Mode] = scenario.modes(request.profile)
        for bucket in np.flatnonzero(window > 0):
            limits.append(window[bucket])
            for mode in modes:
                class_row = names.index(mode.worker_class) * len(widths) + bucket
                rate = 1 / (mode.epoch_s(request.samples) * request.slowdown)
                columns.append((scenario.extra_kw(mode) * price[bucket], class_row, len(limits) - 1, index, rate))
    cost, class_rows, window_rows, owners, rates = map(np.array, zip(*columns, strict=False))
    each = np.arange(len(columns))
    uses = coo_matrix(
        (np.ones(2 * len(each)), (np.r_[class_rows, window_rows], np.r_[each, each])), (len(limits), len(each))
    )
    work = coo_matrix((rates, (owners, each)), (len(requests), len(each)))
    result = linprog(cost * 3600, uses, limits, work, [r.epochs for r in requests])
    return result.fun / 3600 if result.status == 0 else None
