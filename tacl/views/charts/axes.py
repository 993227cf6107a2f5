"""Axes with round ticks."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tacl.core.units import show_duration

TIME_STEPS_S = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400, 604_800)
MOST_TIME_STEPS = 6
# A value beyond this is drawn at the edge.
LARGEST = 1e300


class Axis(NamedTuple):
    low: float
    high: float
    # Each tick's place, and its label.
    ticks: list[tuple[float, str]]
    # On a timeline, the current time.
    now: float | None = None

    def place(self, value: float) -> float:
        """A value's position along the axis, from 0 to 100."""
        return round(min(max((value - self.low) / (self.high - self.low), 0.0), 1.0) * 100, 2)

    def shows(self, start: float, end: float) -> bool:
        return end >= self.low and start <= self.high


def value_axis(low: float, high: float, label: Callable[[float], str], steps: int = 5) -> Axis:
    """An axis with evenly spaced round ticks: one at each end, and about `steps` intervals at most."""
    low, high = (min(max(value, -LARGEST), LARGEST) for value in (low, high))
    if high - low <= max(1e-9 * abs(high), 1 / LARGEST):
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(low) > 10 / LARGEST else (0.0, 1.0)
    decade = 10.0 ** math.floor(math.log10((high - low) / steps))
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (decade * factor) <= steps + 1e-3)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-3)
    ticks = [(round(100 * (n - first) / (last - first), 2), label(n * step)) for n in range(first, last + 1)]
    return Axis(first * step, last * step, ticks)


def elapsed_axis(from_s: float, to_s: float, *, origin: str = "0", margin: float = 0.0) -> Axis:
    """A time axis whose ticks count from `from_s`, labelled `origin`. `margin` is the fraction added at each end."""
    whole_s = max(to_s - from_s, 1.0)
    step_s = next((step_s for step_s in TIME_STEPS_S if whole_s / step_s <= MOST_TIME_STEPS), whole_s / 5)
    axis = Axis(from_s - margin * whole_s, from_s + (1 + margin) * whole_s, [])
    for n in range(int(whole_s / step_s) + 1):
        axis.ticks.append((axis.place(from_s + n * step_s), show_duration(n * step_s) if n else origin))
    return axis


def axis_around(now_s: float, back_s: float, thirds_ahead: int) -> Axis:
    """A time axis from `back_s` ago to `thirds_ahead` thirds of that into the future, with a tick at every third."""
    axis = Axis(now_s - back_s, now_s + back_s * thirds_ahead / 3, [], now_s)
    for n in range(-2, max(thirds_ahead, 1)):
        label = f"{'−+'[n > 0]}{show_duration(abs(n) * back_s / 3)}" if n else "now"
        axis.ticks.append((axis.place(now_s + n * back_s / 3), label))
    return axis
