"""The page's line charts, in coordinates from 0 to 1. Their size does not grow with the ledger's."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tacl.core.units import show_duration
from tacl_ops.simulator.ledger import LedgerRow, ends_s, leg_watts
from tacl_ops.simulator.scenario import Scenario

Floats = NDArray[np.float64]
POINTS = 240
TIME_STEPS_S = (1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400, 2 * 86_400, 7 * 86_400)


class Axis(NamedTuple):
    low: float
    high: float
    # Each tick's place from 0 to 1, and its label.
    ticks: list[tuple[float, str]]

    def place(self, values: Floats) -> Floats:
        return (values - self.low) / (self.high - self.low)


class Chart(NamedTuple):
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[float, float]]]


def time_axis(end_s: float) -> Axis:
    end_s = end_s or 1.0
    step_s = next((step_s for step_s in TIME_STEPS_S if end_s / step_s <= 10), end_s / 8)
    ticks = [(n * step_s / end_s, show_duration(n * step_s) if n else "0") for n in range(int(end_s / step_s) + 1)]
    return Axis(0.0, end_s, ticks)


def power(scenario: Scenario, ledgers: dict[str, list[LedgerRow]], clock: Axis) -> Chart:
    kw = {
        name: _mean_over_time([(row.start_s, row.end_s, leg_watts(scenario, row) / 1000) for row in rows], clock)
        for name, rows in ledgers.items()
    }
    return _chart(clock, kw, "{:,g} kW".format)


def price(scenario: Scenario, clock: Axis) -> Chart | None:
    starts_s, prices = scenario.tariff.starts_s, scenario.tariff.prices
    spans = list(zip(starts_s, (*starts_s[1:], max(clock.high, starts_s[-1])), prices, strict=True))
    return _chart(clock, {"price": _mean_over_time(spans, clock)}, "{:,g}".format) if len(set(prices)) > 1 else None


def busy(scenario: Scenario, ledger: list[LedgerRow], clock: Axis) -> Chart:
    spans: dict[str, list[tuple[float, float, float]]] = {name: [] for name in scenario.classes}
    for row in ledger:
        name = scenario.workers[row.worker].hardware.name
        spans[name].append((row.start_s, row.end_s, 1 / scenario.classes[name].count))
    return _chart(clock, {name: _mean_over_time(own, clock) for name, own in spans.items()}, "{:.0%}".format)


def lateness(scenario: Scenario, ledgers: dict[str, list[LedgerRow]]) -> Chart:
    """The share of requests served within so much of their bound, up to twice the bound."""
    x, served = _axis(0.0, 2.0, "{:.0%}".format), {}
    for name, rows in ledgers.items():
        requests = [(scenario.requests[request], end_s) for request, end_s in ends_s(rows).items()]
        used = sorted((end_s - request.arrival_s) / max(request.bound_s, 1e-9) for request, end_s in requests)
        served[name] = np.searchsorted(used, np.linspace(x.low, x.high, POINTS + 1) + 1e-6) / len(used)
    return _chart(x, served, "{:.0%}".format)


def _mean_over_time(spans: list[tuple[float, float, float]], clock: Axis) -> Floats:
    """The sum of the (start, end, level) spans, averaged over each of the chart's intervals."""
    if not spans:
        return np.zeros(POINTS)
    starts_s, stops_s, levels = np.array(spans).T
    times_s = np.concatenate([starts_s, stops_s])
    order = np.argsort(times_s)
    level = np.cumsum(np.concatenate([levels, -levels])[order])
    area = np.append(0, np.cumsum(level[:-1] * np.diff(times_s[order])))
    edges_s = np.linspace(clock.low, clock.high, POINTS + 1)
    means: Floats = np.diff(np.interp(edges_s, times_s[order], area)) / np.diff(edges_s)
    return means.round(8)


def _chart(x: Axis, series: dict[str, Floats], label: Callable[[float], str]) -> Chart:
    every = np.concatenate(list(series.values()))
    y = _axis(min(every.min(), 0.0), max(every.max(), 0.0), label)
    lines = {
        name: list(zip(np.linspace(0, 1, len(values)).tolist(), y.place(values).tolist(), strict=True))
        for name, values in series.items()
    }
    return Chart(x, y, lines)


def _axis(low: float, high: float, label: Callable[[float], str]) -> Axis:
    high = high if high > low else low + 1
    decade = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(decade * factor for factor in (1, 2, 5, 10) if (high - low) / (decade * factor) <= 5.001)
    first, last = math.floor(low / step), math.ceil(high / step - 1e-3)
    return Axis(
        first * step, last * step, [((n - first) / (last - first), label(n * step)) for n in range(first, last + 1)]
    )
