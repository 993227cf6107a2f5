"""Builds tariffs from daily schedules and from price series with gaps, and slices, joins and averages them."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from datetime import datetime, time, timedelta, tzinfo
from itertools import pairwise
from math import inf, nan
from statistics import fmean

from tacl.core.domain import Tariff

HOUR_S, WEEK_S = 3600.0, 7 * 86_400.0


def from_schedule(schedule: list[tuple[time, float]], zone: tzinfo, from_s: float, to_s: float) -> Tariff:
    """Repeat a daily schedule of local times and prices, from the day before `from_s` until `to_s`."""
    first = datetime.fromtimestamp(from_s, zone).date() - timedelta(1)
    steps: list[tuple[float, float]] = []
    for day in range(int((to_s - from_s) / 86_400) + 3):
        for clock, price in schedule:
            start_s = datetime.combine(first + timedelta(day), clock, zone).timestamp()
            # A time that daylight saving skips falls an hour later, where the schedule's next entry must win.
            while steps and steps[-1][0] >= start_s:
                steps.pop()
            steps.append((start_s, price))
    return _tariff(steps)


def from_series(series: dict[float, float | None], *, guess: bool = True) -> Tariff:
    """Turn prices by start time into a tariff that covers all time. The series needs at least one known price.

    A None, a missing row, and the time before and after the series are gaps. A gap costs the mean of the positive
    prices in the last known week before it, so that it never looks free. Without `guess`, a gap costs NaN.
    """
    starts_s = sorted(series)
    known = [(start_s, price) for start_s in starts_s if (price := series[start_s]) is not None]
    positive = [(start_s, price) for start_s, price in known if price > 0] or [(0.0, 1.0)]

    def gap(start_s: float) -> tuple[float, float]:
        if not guess:
            return start_s, nan
        end = bisect_right(positive, (start_s,)) or bisect_right(positive, (positive[0][0] + WEEK_S,))
        begin = bisect_right(positive, (positive[end - 1][0] - WEEK_S + 1,))
        return start_s, fmean(price for _, price in positive[begin:end])

    step_s = _step_s([b - a for a, b in pairwise(starts_s)])
    steps = [gap(known[0][0] - step_s)]
    for start_s, next_s in pairwise([*starts_s, float("inf")]):
        price = series[start_s]
        if price is not None:
            steps.append((start_s, price))
            end_s = min(start_s + step_s, next_s)
            if end_s < next_s or series[next_s] is None:
                steps.append(gap(end_s))
    return _tariff(steps)


def between(tariff: Tariff, from_s: float, to_s: float) -> Tariff:
    """The steps of the tariff that apply between these times."""
    first = max(bisect_right(tariff.starts_s, from_s) - 1, 0)
    last = max(bisect_left(tariff.starts_s, to_s), first + 1)
    return Tariff(tariff.starts_s[first:last], tariff.prices[first:last], tariff.unit)


def splice(old: Tariff, new: Tariff, at_s: float) -> Tariff:
    """A tariff with the old prices before `at_s` and the new ones after. If the unit has changed, only the new ones."""
    if old.unit != new.unit or old == new or at_s <= old.starts_s[0]:
        return new
    kept, later = bisect_left(old.starts_s, at_s), between(new, at_s, inf)
    spliced = _tariff(
        zip((*old.starts_s[:kept], at_s, *later.starts_s[1:]), old.prices[:kept] + later.prices, strict=True)
    )
    return Tariff(spliced.starts_s, spliced.prices, new.unit)


def mean_price(tariff: Tariff, from_s: float, to_s: float) -> float:
    part = between(tariff, from_s, to_s)
    if len(part.prices) == 1:
        return part.prices[0]
    spans = pairwise((from_s, *part.starts_s[1:], to_s))
    return sum(price * (end_s - start_s) for price, (start_s, end_s) in zip(part.prices, spans, strict=True)) / (
        to_s - from_s
    )


def _step_s(distances_s: list[float]) -> float:
    """The longest time for which one row's price applies, given the distances between the rows.

    Market prices come at least hourly, so a longer distance between them is a gap. In a sparser series, each price
    applies until the next row.
    """
    short = Counter(distance_s for distance_s in distances_s if distance_s <= HOUR_S)
    if 2 * short.total() < len(distances_s):
        return max(distances_s)
    # A market may change its resolution within one file.
    usual = [distance_s for distance_s, times in short.items() if times >= min(24, max(short.values()))]
    return max(usual, default=HOUR_S)


def _tariff(steps: Iterable[tuple[float, float]]) -> Tariff:
    changes: list[tuple[float, float]] = []
    for start_s, price in steps:
        if not changes or changes[-1][1] != price:
            changes.append((start_s, price))
    return Tariff(tuple(start_s for start_s, _ in changes), tuple(price for _, price in changes))
