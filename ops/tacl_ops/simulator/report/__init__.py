"""Writes a simulated or planned run's results: its ledger, its figures, and a page that shows them."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from rich import box
from rich.table import Table
from rich.text import Text

from tacl.core.units import show_duration, show_energy
from tacl.views.charts import environment
from tacl.views.charts.axes import Axis, elapsed_axis
from tacl.views.charts.plots import Plot, colour
from tacl_ops.simulator.ledger import Figures, SimulationLedger, late_requests, measure, write_ledger
from tacl_ops.simulator.report import charts, timeline
from tacl_ops.simulator.scenario import RequestRow, Scenario

SUMMARY_FORMAT = 1
# The most late requests listed for a policy, and the most bars in the first policy's timeline (and in all others).
MOST_LISTED, MOST_BARS = 200, 6000

# Each column's title, and its value and text for a policy.
COLUMNS: dict[str, Callable[[Figures], tuple[float, str]]] = {
    "Bounds missed": lambda run: (run.late_share, "<0.1%" if 0 < run.late_share < 0.001 else f"{run.late_share:.1%}"),
    "Energy per request": lambda run: (run.wh_per_request, show_energy(3600 * run.wh_per_request)),
    "Bill": lambda run: (run.bill, _figure(run.bill)),
    "Mean latency": lambda run: (run.mean_latency_s, show_duration(run.mean_latency_s)),
    "On time per kWh": lambda run: (run.on_time_per_kwh or 0.0, _figure(run.on_time_per_kwh)),
    "Legs per update": lambda run: (run.legs_per_update, f"{run.legs_per_update:.2f}"),
}


def write(out: Path, scenario: Scenario, ledgers: dict[str, SimulationLedger], seed: int) -> dict[str, Figures]:
    """Write legs.csv for the first policy, and summary.json and report.html for all of them."""
    figures = {name: measure(scenario, ledger) for name, ledger in ledgers.items()}
    policy = next(iter(ledgers))
    summary = {"format": SUMMARY_FORMAT, "scenario": scenario.name, "policy": policy, "seed": seed, "policies": figures}
    out.mkdir(parents=True, exist_ok=True)
    write_ledger(out / "legs.csv", ledgers[policy])
    (out / "summary.json").write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
    (out / "report.html").write_text(_page(scenario, ledgers, figures, seed), encoding="utf-8")
    return figures


def terminal_table(figures: dict[str, Figures]) -> Table:
    table = Table("Policy", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.columns[0].no_wrap = True
    for title in COLUMNS:
        table.add_column("\n".join(textwrap.wrap(title, 8)), justify="right", overflow="fold")
    for name, run in figures.items():
        table.add_row(Text(name), *(column(run)[1] for column in COLUMNS.values()))
    return table


class _PolicyView(NamedTuple):
    """What the page shows of one policy. `late` has each late request with its lateness, the latest first."""

    late: list[tuple[RequestRow, float]]
    busy: Plot
    timeline: list[timeline.ClassTracks]


def _page(scenario: Scenario, ledgers: dict[str, SimulationLedger], figures: dict[str, Figures], seed: int) -> str:
    last_s = max(each.end_s for ledger in ledgers.values() for rows in (ledger, ledger.uptime) for each in rows)
    policy, clock = next(iter(ledgers)), elapsed_axis(0.0, last_s)
    others_bars = MOST_BARS // max(len(ledgers) - 1, 1)
    runs = {
        name: _policy_view(scenario, ledger, clock, MOST_BARS if name == policy else others_bars)
        for name, ledger in ledgers.items()
    }
    page = environment(__name__, ".").get_template("page.html")
    return page.render(
        scenario=scenario,
        policy=policy,
        seed=seed,
        figures=figures,
        columns={title: [column(run) for run in figures.values()] for title, column in COLUMNS.items()},
        power=charts.power(scenario, ledgers, clock),
        price=charts.price(scenario, clock),
        lateness=charts.lateness(scenario, ledgers),
        runs=runs,
        clock=clock,
        colour=colour,
        key=timeline.KEY,
        most_listed=MOST_LISTED,
    )


def _policy_view(scenario: Scenario, ledger: SimulationLedger, clock: Axis, most_bars: int) -> _PolicyView:
    late = sorted(late_requests(scenario, ledger), key=lambda each: -each[1])
    groups = timeline.timeline(scenario, ledger, {request.id for request, _ in late}, clock, most_bars)
    return _PolicyView(late, charts.busy(scenario, ledger, clock), groups)


def _figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
