"""Timelines and charts as places from 0 to 100. Their size does not grow with the history's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from tacl.core.domain import Reading
from tacl.core.units import show_duration, show_power
from tacl.views.alternatives import label
from tacl.views.history.records import LegRecord, RequestRecord
from tacl.views.scheduler import Stretch

# How far back a timeline reaches. It looks two thirds as far ahead, with a tick at every third.
SPANS_S = {"90s": 90, "6m": 360, "45m": 2700, "3h": 3 * 3600, "12h": 12 * 3600, "3d": 3 * 86_400}
COLOURS, BINS = 8, 144
# A row has at most one mark of a kind in each of so many places.
PLACES = 300
BROKEN = ("failed", "out_of_memory", "lost")


class Window(NamedTuple):
    from_s: float
    to_s: float
    now_s: float
    ticks: list[tuple[float, str]]

    @classmethod
    def around(cls, now_s: float, span_s: float) -> "Window":
        ticks = [(20.0 * (3 + n), f"{'−+'[n > 0]}{show_duration(abs(n) * span_s / 3)}") for n in (-2, -1, 1)]
        return cls(now_s - span_s, now_s + span_s * 2 / 3, now_s, [*ticks, (60.0, "now")])

    @classmethod
    def covering(cls, from_s: float, to_s: float, now_s: float) -> "Window":
        """Its ticks count from `from_s`."""
        whole_s = max(to_s - from_s, 1.0)
        steps_s = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 21_600, 43_200, 86_400)
        step_s = next((step_s for step_s in steps_s if whole_s / step_s < 8), whole_s / 5)
        window = cls(from_s - whole_s / 30, from_s + whole_s * 31 / 30, now_s, [])
        for n in range(int(whole_s / step_s) + 1):
            window.ticks.append(
                (window.place(from_s + n * step_s), f"+{show_duration(n * step_s)}" if n else "request")
            )
        return window

    def place(self, at_s: float) -> float:
        return round(min(max(100 * (at_s - self.from_s) / (self.to_s - self.from_s), 0.0), 100.0), 2)

    def shows(self, from_s: float, to_s: float) -> bool:
        return to_s >= self.from_s and from_s <= self.to_s


class Mark(NamedTuple):
    """`shape` is span, leg, planned or bound, and `style` is a colour's class or a trouble's."""

    shape: str
    style: str
    left: float
    width: float
    title: str
    update: str


class Row:
    def __init__(self, window: Window, colours: Mapping[str, str]) -> None:
        self._window, self._colours = window, colours
        self._marks: dict[tuple[int, str, int], Mark] = {}

    @property
    def marks(self) -> list[Mark]:
        """In the order of painting."""
        return [self._marks[key] for key in sorted(self._marks)]

    def add_request(self, request: RequestRecord, *, doomed: bool) -> None:
        until_s = request.due_s if request.due_s is not None else request.end_s or self._window.now_s
        if not self._window.shows(request.arrival_s, until_s):
            return
        missed = request.late or doomed or request.status in ("failed", "rejected")
        bound = f"bound of {show_duration(until_s - request.arrival_s)}" if request.due_s is not None else "no bound"
        title = f"request {request.id}, {bound}: {request.status}" + ", late" * request.late
        title += ", planned to be late" * (doomed and not request.late)
        self._add(0, "span", "missed" * missed, request.arrival_s, until_s, title, request.update)
        if request.due_s is not None and until_s <= self._window.to_s:
            self._add(3, "bound", "missed" * missed, until_s, until_s, title, request.update)

    def add_leg(self, leg: LegRecord) -> None:
        if self._window.shows(leg.start_s, leg.end_s):
            epochs = f", {leg.last_epoch - leg.first_epoch} epochs" if leg.epochs else ""
            where = f"{', '.join(leg.workers)} ({label(leg.hardware, leg.power_limit_w)})"
            title = f"{where}: {leg.result.replace('_', ' ')}, {show_duration(leg.end_s - leg.start_s)}{epochs}"
            style = "broken" if leg.result in BROKEN else self._colours[leg.hardware]
            self._add(2, "leg", style, leg.start_s, leg.end_s, title, leg.update)

    def add_plan(self, leg: Stretch, update: str) -> None:
        if self._window.shows(leg.start_s, leg.end_s):
            title = f"planned: {show_duration(leg.end_s - leg.start_s)} on {label(leg.worker_class, leg.power_limit_w)}"
            self._add(1, "planned", self._colours.get(leg.worker_class, "c0"), leg.start_s, leg.end_s, title, update)

    def _add(self, layer: int, shape: str, style: str, from_s: float, to_s: float, title: str, update: str) -> None:
        left, right = self._window.place(from_s), self._window.place(to_s)
        mark, key = Mark(shape, style, left, max(round(right - left, 2), 0.3), title, update), int(left * PLACES / 100)
        if (known := self._marks.get((layer, style, key))) is None or known.width <= mark.width:
            self._marks[layer, style, key] = mark


def fitting_span(requests: Sequence[RequestRecord], now_s: float) -> str:
    """The shortest that has the latest requests in it, and room for a usual bound."""
    latest = requests[-200:]
    if not latest:
        return "45m"
    bounds_s = [(each.due_s or each.end_s or now_s) - each.arrival_s for each in latest]
    needs_s = max(1.5 * median(bounds_s), now_s - max(each.end_s or now_s for each in latest))
    return next((name for name, span_s in SPANS_S.items() if span_s >= needs_s), "3d")


def colours_of(hardware: Iterable[str], classes: Mapping[str, str]) -> dict[str, str]:
    """A style for each hardware's name, and the same for its classes."""
    colours = {name: f"c{n % COLOURS}" for n, name in enumerate(sorted({*hardware, *classes.values()}))}
    return colours | {name: colours[own] for name, own in classes.items()}


class Area(NamedTuple):
    name: str
    style: str
    points: str


class Stack(NamedTuple):
    """Areas in the order of painting, with a label for the top and for half of it."""

    areas: list[Area]
    labels: tuple[str, str]


def power(
    legs: Iterable[LegRecord], readings: Mapping[str, Reading], from_s: float, to_s: float, colours: Mapping[str, str]
) -> Stack | None:
    """Each leg at its mean power, and a running one that has reported no energy at its workers' last reading."""
    per_bin = BINS / (to_s - from_s)
    # Watts change by these amounts from bin to bin.
    changes: dict[str, list[float]] = {}
    # A worker's reading covers all its legs, so it goes to the first.
    watts = {name: reading.watts for name, reading in readings.items() if reading.watts}
    for leg in legs:
        if leg.end_s <= max(from_s, leg.start_s):
            continue
        mean_w = leg.energy.total_j / (leg.end_s - leg.start_s)
        if leg.result == "running" and (read := [name for name in leg.workers if name in watts]):
            mean_w = sum(watts[name] for name in read)
            watts |= dict.fromkeys(read, 0.0)
        steps = changes.setdefault(colours[leg.hardware], [0.0] * (BINS + 2))
        for at_s, change_w in ((max(leg.start_s, from_s), mean_w), (min(leg.end_s, to_s), -mean_w)):
            whole, part = divmod((at_s - from_s) * per_bin, 1)
            steps[int(whole)] += change_w * (1 - part)
            steps[int(whole) + 1] += change_w * part
    tops, below = {}, [0.0] * BINS
    for style in sorted(changes):
        below = tops[style] = [low + max(own, 0.0) for low, own in zip(below, accumulate(changes[style]), strict=False)]
    if max(below) <= 0:
        return None
    most_w = _round_up(max(below))
    areas = []
    for style, top in reversed(tops.items()):
        heights = [round(100 - 100 * each / most_w, 1) for each in top]
        points = (f"{100 * (n + 0.5) / BINS:.2f},{y}" for n, y in enumerate(heights))
        names = ", ".join(name for name, own in colours.items() if own == style and "#" not in name)
        areas.append(Area(names, style, f"0,100 0,{heights[0]} {' '.join(points)} 100,{heights[-1]} 100,100"))
    return Stack(areas, (show_power(most_w), show_power(most_w / 2)))


class Dot(NamedTuple):
    x: float
    y: float
    title: str
    rejected: bool


class Curve(NamedTuple):
    name: str
    dots: list[Dot]
    latest: str
    # The labels of the ends of its axes.
    low: str
    high: str
    first: str
    last: str


def curve(name: str, values: Sequence[tuple[int | None, float]]) -> Curve:
    """A metric over versions. A version of None is a candidate that was rejected."""
    low, high = min(value for _, value in values), max(value for _, value in values)
    names, dots = [f"v{version}" if version else "rejected" for version, _ in values], []
    for n, (version, value) in enumerate(values):
        x = 100 * n / (len(values) - 1) if len(values) > 1 else 50.0
        y = 100 - 100 * ((value / 2 - low / 2) / (high / 2 - low / 2)) if high / 2 > low / 2 else 50.0
        dots.append(Dot(round(x, 2), round(y, 2), f"{names[n]}: {value:.6g}", version is None))
    latest = next((f"{value:.4g}" for version, value in reversed(values) if version), "")
    return Curve(name, dots, latest, f"{low:.4g}", f"{high:.4g}", names[0], names[-1])


def _round_up(value: float) -> float:
    power_of_ten = 10.0 ** math.floor(math.log10(value))
    return next(step * power_of_ten for step in (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10, 12) if step * power_of_ten >= value)
