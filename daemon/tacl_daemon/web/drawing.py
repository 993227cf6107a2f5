"""Turns requests, legs, plans and metrics into the bars, areas and dots of the page's charts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import isfinite
from statistics import median
from urllib.parse import urlencode

from tacl.core.domain import Reading
from tacl.core.units import show_duration, show_power
from tacl.views.alternatives import label
from tacl.views.charts.axes import Axis, axis_around, value_axis
from tacl.views.charts.plots import Dot, Plot, Rule, Series, colour, height, mean_over_time, points, stacked_plot
from tacl.views.charts.tracks import Bar
from tacl.views.forecasts import ForecastLeg
from tacl.views.history.records import LegRecord, RequestRecord
from tacl.worth.journal import ScoreJournal
from tacl_daemon.web.versions import VersionEntry

# How far back a timeline reaches.
SPANS_S = {"90s": 90, "6m": 360, "45m": 2700, "3h": 3 * 3600, "12h": 12 * 3600, "3d": 3 * 86_400}
# The share of a plot's width, from 0 to 100, that a rule's label needs.
LABEL_ROOM = 16
BROKEN = ("failed", "out_of_memory", "checkpoint_missing", "over_budget", "lost")


def link(page: str, /, **query: str) -> str:
    """The address of a page. It is relative, so that a proxy may put the pages under any path."""
    return f"./{page}?{urlencode(query, errors='replace')}"


def request_bars(request: RequestRecord, axis: Axis, now_s: float, *, will_be_late: bool) -> Iterator[Bar]:
    until_s = request.due_s if request.due_s is not None else request.end_s or now_s
    if not axis.shows(request.arrival_s, until_s):
        return
    style = "missed" * (request.late or will_be_late or request.status == "failed")
    bound = f"bound of {show_duration(until_s - request.arrival_s)}" if request.due_s is not None else "no bound"
    title = f"request {request.id}, {bound}: {request.status}" + ", late" * request.late
    title += ", planned to be late" * (will_be_late and not request.late)
    yield Bar("span", style, request.arrival_s, until_s, title, target := link("update", id=request.update))
    if request.due_s is not None:
        yield Bar("bound", style, until_s, until_s, title, target)


def leg_bars(legs: Iterable[LegRecord], axis: Axis, colours: Mapping[str, str]) -> Iterator[Bar]:
    for leg in legs:
        if axis.shows(leg.start_s, leg.end_s):
            epochs = f", {leg.last_epoch - leg.first_epoch} epochs" if leg.epochs else ""
            where = f"{leg.model} on {', '.join(leg.workers)} ({label(leg.hardware, leg.power_limit_w)})"
            title = f"{where}: {leg.result.replace('_', ' ')}, {show_duration(leg.end_s - leg.start_s)}{epochs}"
            style = "broken" if leg.result in BROKEN else colours[leg.hardware]
            yield Bar("leg", style, leg.start_s, leg.end_s, title, link("update", id=leg.update))


def plan_bar(leg: ForecastLeg, update: str, colours: Mapping[str, str]) -> Bar:
    title = f"planned: {show_duration(leg.end_s - leg.start_s)} on {label(leg.worker_class, leg.power_limit_w)}"
    return Bar("planned", colours.get(leg.worker_class, "c0"), leg.start_s, leg.end_s, title, link("update", id=update))


def fitting_span(requests: Sequence[RequestRecord], now_s: float) -> str:
    """The name of the shortest time span that shows the latest requests and has room for a usual bound."""
    latest = requests[-200:]
    if not latest:
        return "45m"
    bounds_s = [(each.due_s or each.end_s or now_s) - each.arrival_s for each in latest]
    needs_s = max(1.5 * median(bounds_s), now_s - max(each.end_s or now_s for each in latest))
    return next((name for name, span_s in SPANS_S.items() if span_s >= needs_s), "3d")


def colours_of(hardware: Iterable[str], classes: Mapping[str, str]) -> dict[str, str]:
    """The CSS class of each kind of hardware. A class of workers gets that of its hardware."""
    colours = {name: colour(n) for n, name in enumerate(sorted({*hardware, *classes.values()}))}
    return colours | {name: colours[own] for name, own in classes.items()}


def power(
    legs: Iterable[LegRecord], readings: Mapping[str, Reading], axis: Axis, colours: Mapping[str, str]
) -> Plot | None:
    """The chart of power over time. An ended leg counts at its mean power, and a running one at its last reading."""
    spans = defaultdict(list)
    # A worker's reading covers all its legs, so it goes to the first.
    watts = {name: reading.watts for name, reading in readings.items() if reading.watts}
    for leg in legs:
        if leg.end_s <= max(axis.low, leg.start_s):
            continue
        mean_w = leg.energy.total_j / (leg.end_s - leg.start_s)
        if leg.result == "running" and (read := [name for name in leg.workers if name in watts]):
            mean_w = sum(watts[name] for name in read)
            watts |= dict.fromkeys(read, 0.0)
        if mean_w > 0:
            spans[colours[leg.hardware]].append((leg.start_s, leg.end_s, mean_w))
    series = []
    for style in sorted(spans):
        names = ", ".join(name for name, own in colours.items() if own == style and "#" not in name)
        series.append((names, style, mean_over_time(spans[style], axis)))
    return stacked_plot(axis, series, show_power) if series else None


def quality(journal: ScoreJournal, now_s: float) -> Plot | None:
    """The live version's scores on new data over time, with a vertical line wherever another version went live."""
    if not (scores := journal.scores):
        return None
    x = axis_around(now_s, max(now_s - scores[0].at_s, 1.0) * 1.05, thirds_ahead=0)
    y = value_axis(min(each.value for each in scores), max(each.value for each in scores), "{:.6g}".format, steps=3)
    dots = [
        Dot(x.place(each.at_s), height(each.value, y), "c0", f"v{each.version}: {each.value:.6g}") for each in scores
    ]
    rules, labelled = list[Rule](), 200.0
    for change in reversed([each for each in journal.changes if each.at_s >= x.low]):
        place, name = x.place(change.at_s), f"{'back to ' * (change.kind == 'back')}v{change.version}"
        has_room = labelled - place >= LABEL_ROOM
        rules.append(Rule(place, name * has_room))
        labelled = place if has_room else labelled
    return Plot(x, y, lines=[Series("score", "c0", points([dot[:2] for dot in dots]))], dots=dots, rules=rules)


def curve(metric: str, entries: Sequence[VersionEntry]) -> Plot | None:
    """The chart of one metric, from entries that are oldest first. Its line follows whichever version was live."""
    values = [(entry, entry.metrics.get(metric)) for entry in entries]
    known = [value for _, value in values if value is not None and isfinite(value)]
    if not known:
        return None
    y = value_axis(min(known), max(known), "{:.6g}".format, steps=2)
    line, dots, rules = [], [], []
    last_live = max((n for n, entry in enumerate(entries) if entry.is_live), default=None)
    last_rollback = max((n for n, entry in enumerate(entries) if entry.kind == "rollback"), default=None)
    places = [round(100 * n / (len(entries) - 1), 2) if len(entries) > 1 else 50.0 for n in range(len(entries))]
    for n, (x, (entry, value)) in enumerate(zip(places, values, strict=True)):
        if entry.kind == "rollback":
            rules.append(Rule(x, entry.name * (n == last_rollback)))
        if value is None or not isfinite(value):
            continue
        style = (
            "broken"
            if "rejected" in (entry.kind, entry.state)
            else "undone"
            if entry.is_undone or not entry.went_live
            else "c0" + " live" * (n == last_live)
        )
        dots.append(Dot(x, height(value, y), style, f"{entry.name}: {value:.6g}"))
        line += [(x, height(value, y))] * entry.went_live
    numbered = [
        (x, f"v{entry.version}") for x, entry in zip(places, entries, strict=True) if entry.version and entry.metrics
    ]
    ticks = numbered if len(numbered) <= 5 else [numbered[0], numbered[len(numbered) // 2], numbered[-1]]
    return Plot(Axis(0.0, 100.0, ticks), y, lines=[Series(metric, "c0", points(line))], dots=dots, rules=rules)
