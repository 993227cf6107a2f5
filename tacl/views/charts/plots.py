"""Lines, stacked areas and dots between two axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tacl.views.charts.axes import Axis, value_axis

Floats = NDArray[np.float64]
POINTS, COLOURS, DASHES = 240, 8, 4
# Each of several lines has this many markers, at places where no other line has one.
MARKERS = 4


class Series(NamedTuple):
    """A line or an area. `style` holds CSS classes from charts.css, and `points` is in SVG's notation."""

    name: str
    style: str
    points: str


class Dot(NamedTuple):
    x: float
    y: float
    style: str
    title: str


class Rule(NamedTuple):
    """An upright line that marks an event."""

    x: float
    label: str


class Plot(NamedTuple):
    """Everything that a chart draws. Later items in a list are painted over earlier ones."""

    x: Axis
    y: Axis
    areas: Sequence[Series] = ()
    lines: Sequence[Series] = ()
    dots: Sequence[Dot] = ()
    rules: Sequence[Rule] = ()


def colour(number: int) -> str:
    return f"c{number % COLOURS}"


def line_plot(x: Axis, series: Mapping[str, Floats], label: Callable[[float], str]) -> Plot:
    """Each series has its values at even steps along `x`. Lines that coincide are told apart by dashes and markers."""
    every = np.concatenate(list(series.values()))
    y = value_axis(min(every.min(), 0.0), max(every.max(), 0.0), label)
    lines, dots = [], []
    for number, (name, values) in enumerate(series.items()):
        places = _places(values, y)
        dash = 1 + (number - 1) % (DASHES - 1) if number else 0
        lines.append(Series(name, f"{colour(number)} dash{dash}", points(places)))
        for marker in range(MARKERS * (len(series) > 1)):
            along = (marker + (number + 0.5) / len(series)) / MARKERS
            dots.append(Dot(*places[int(along * len(places))], colour(number), name))
    return Plot(x, y, lines=lines, dots=dots)


def stacked_plot(x: Axis, series: Sequence[tuple[str, str, Floats]], label: Callable[[float], str]) -> Plot:
    """Each series is a name, a style and values at even steps along `x`. The first lies lowest."""
    tops = np.cumsum([values for _, _, values in series], axis=0)
    y = value_axis(0.0, tops.max(), label, steps=3)
    areas = [
        Series(name, style, f"0,100 {points(_places(top, y))} 100,100")
        for (name, style, _), top in zip(series, tops, strict=True)
    ]
    return Plot(x, y, areas=areas[::-1])


def mean_over_time(spans: Sequence[tuple[float, float, float]], x: Axis) -> Floats:
    """The sum of the (start, end, level) spans, averaged over each of POINTS intervals of the axis."""
    if not spans:
        return np.zeros(POINTS)
    starts_s, ends_s, levels = np.array(spans).T
    times_s = np.concatenate([starts_s, ends_s]).clip(x.low, x.high) - x.low
    order = np.argsort(times_s)
    level = np.cumsum(np.concatenate([levels, -levels])[order])
    area = np.append(0, np.cumsum(level[:-1] * np.diff(times_s[order])))
    edges_s = np.linspace(0, x.high - x.low, POINTS + 1)
    means: Floats = np.diff(np.interp(edges_s, times_s[order], area)) / np.diff(edges_s)
    return means.round(8)


def points(places: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in places)


def height(value: float, y: Axis) -> float:
    """A value's y coordinate, from 0 at the top to 100 at the bottom, as in SVG."""
    return round(100 - y.place(value), 2)


def _places(values: Floats, y: Axis) -> list[tuple[float, float]]:
    return [(round(100 * n / (len(values) - 1), 2), height(value, y)) for n, value in enumerate(values.tolist())]
