"""The report's line charts."""

from collections import defaultdict

import numpy as np

from tacl.views.charts.axes import Axis, value_axis
from tacl.views.charts.plots import POINTS, Plot, Rule, line_plot, mean_over_time
from tacl.views.charts.tracks import busy_spans
from tacl_ops.simulator.ledger import SimulationLedger, draws, ends_s
from tacl_ops.simulator.scenario import Scenario


def power(scenario: Scenario, ledgers: dict[str, SimulationLedger], clock: Axis) -> Plot:
    kw = {name: mean_over_time(draws(scenario, ledger), clock) for name, ledger in ledgers.items()}
    return line_plot(clock, kw, "{:,g} kW".format)


def price(scenario: Scenario, clock: Axis) -> Plot | None:
    starts_s, prices = scenario.tariff.starts_s, scenario.tariff.prices
    spans = list(zip(starts_s, (*starts_s[1:], max(clock.high, starts_s[-1])), prices, strict=True))
    return line_plot(clock, {"price": mean_over_time(spans, clock)}, "{:,g}".format) if len(set(prices)) > 1 else None


def busy(scenario: Scenario, ledger: SimulationLedger, clock: Axis) -> Plot:
    """The share of each class's workers that have a leg. A worker counts once, however many it has."""
    on_worker = defaultdict(list)
    for row in ledger:
        on_worker[row.worker].append((row.start_s, row.end_s))
    spans: dict[str, list[tuple[float, float, float]]] = {name: [] for name in scenario.classes}
    for worker, legs in on_worker.items():
        name = scenario.workers[worker].hardware.name
        spans[name] += [(*span, 1 / scenario.classes[name].count) for span in busy_spans(legs)]
    return line_plot(clock, {name: mean_over_time(own, clock) for name, own in spans.items()}, "{:.0%}".format)


def lateness(scenario: Scenario, ledgers: dict[str, SimulationLedger]) -> Plot:
    """The share of requests served, against their latency as a share of their bound, up to twice the bound."""
    x, served = value_axis(0.0, 2.0, "{:.0%}".format), {}
    for name, rows in ledgers.items():
        requests = [(scenario.requests[request], end_s) for request, end_s in ends_s(rows).items()]
        used = sorted((end_s - request.arrival_s) / max(request.bound_s, 1e-9) for request, end_s in requests)
        served[name] = np.searchsorted(used, np.linspace(x.low, x.high, POINTS + 1) + 1e-6) / len(used)
    return line_plot(x, served, "{:.0%}".format)._replace(rules=[Rule(x.place(1.0), "the bound")])
