"""One row of a timeline. Legs that overlap get sub-lanes, so that none is painted over another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from tacl.views.charts.axes import Axis

# In the order of painting: the time from a request to its bound, a planned leg, a leg that ran, and the bound.
Shape = Literal["span", "planned", "leg", "bound"]
_LAYERS = {"span": 0, "planned": 1, "leg": 2, "bound": 3}
# Bars of these styles are painted last within their layer, so that they stay visible.
_TROUBLES = ("broken", "missed", "late")
MOST_SUB_LANES = 64
# A shorter overlap between two legs is a rounding error, so they share a sub-lane.
ROUNDING_S = 0.01
NARROWEST = 0.3


class Bar(NamedTuple):
    """A span of time to draw. `style` is a CSS class from charts.css."""

    shape: Shape
    style: str
    start_s: float
    end_s: float
    title: str
    link: str = ""


class PlacedBar(NamedTuple):
    bar: Bar
    left: float
    width: float
    sub_lane: int


class Track(NamedTuple):
    """A timeline's row, with its bars (`marks`) in the order of painting."""

    marks: list[PlacedBar]
    sub_lanes: int


def track(bars: Iterable[Bar], axis: Axis, most: int) -> Track:
    """Lay out one row. With more than `most` bars, the closest neighbours of the same style are drawn as one."""
    rows: dict[tuple[int, bool, str, int], list[Bar]] = defaultdict(list)
    # When each sub-lane is free again.
    free_s: list[float] = []
    for bar in sorted((bar for bar in bars if axis.shows(bar.start_s, bar.end_s)), key=lambda bar: bar.start_s):
        lane = _take_sub_lane(free_s, bar) if bar.shape == "leg" else 0
        rows[_LAYERS[bar.shape], bar.style in _TROUBLES, bar.style, lane].append(bar)
    excess = sum(map(len, rows.values())) - most
    gaps = [
        (round(after.start_s - before.end_s, 3), _scatter(n), key, n)
        for key, row in (rows.items() if excess > 0 else ())
        for n, (before, after) in enumerate(pairwise(row), 1)
    ]
    joined = {(key, n) for _, _, key, n in sorted(gaps)[:excess]}
    marks = []
    for key in sorted(rows):
        for bar in _joined(rows[key], {n for n in range(len(rows[key])) if (key, n) in joined}):
            left = axis.place(bar.start_s)
            marks.append(PlacedBar(bar, left, max(round(axis.place(bar.end_s) - left, 2), NARROWEST), key[3]))
    return Track(marks, max(len(free_s), 1))


def busy_spans(spans: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """The union of the spans, as sorted spans that do not overlap."""
    merged: list[tuple[float, float]] = []
    for start_s, end_s in sorted(spans):
        if merged and start_s <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end_s)
        else:
            merged.append((start_s, end_s))
    return merged


def _take_sub_lane(free_s: list[float], bar: Bar) -> int:
    lane = next((lane for lane, at_s in enumerate(free_s) if at_s <= bar.start_s + ROUNDING_S), len(free_s))
    if lane == MOST_SUB_LANES:
        lane = free_s.index(min(free_s))
    elif lane == len(free_s):
        free_s.append(bar.end_s)
    free_s[lane] = max(free_s[lane], bar.end_s)
    return lane


def _scatter(number: int) -> float:
    """A tie-breaker between equal gaps, which spreads the joined bars evenly instead of joining only the earliest."""
    return number * 0.6180339887 % 1


def _joined(row: list[Bar], with_previous: set[int]) -> Iterator[Bar]:
    starts = [n for n in range(len(row)) if n not in with_previous]
    for first, after in pairwise([*starts, len(row)]):
        if after - first == 1:
            yield row[first]
        else:
            noun = "legs" if row[first].shape in ("leg", "planned") else "requests"
            end_s = max(bar.end_s for bar in row[first:after])
            yield row[first]._replace(end_s=end_s, title=f"{after - first:,} {noun}")
