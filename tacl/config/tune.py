"""The `[models.NAME.tune]` tables."""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tacl.config.section import Section

# The evolutionary algorithms keep the index of a setting, and the index of its value, in one byte each.
MOST_VALUES, MOST_SETTINGS = 255, 64

Algorithm = Literal["gp", "gomea", "gomea-ae", "gomea-sync", "ecga", "ecga-sync", "ga", "ga-sync", "random"]
Choice = bool | int | float | str


class Range(Section, frozen=True, kw_only=True):
    """Up to `steps` values from `low` to `high`, evenly or with `log` geometrically. Whole if both ends are."""

    low: int | float
    high: int | float
    log: bool = False
    steps: Annotated[int, Meta(ge=2, le=MOST_VALUES)] = 33

    def __post_init__(self) -> None:
        if not -1e15 <= self.low < self.high <= 1e15:
            raise ValueError(f"low = {self.low} must be less than high = {self.high}, and both within ±1e15")
        if self.log and self.low <= 0:
            raise ValueError(f"low = {self.low} must be more than 0 on a logarithmic scale")

    def values(self) -> tuple[int | float, ...]:
        whole = isinstance(self.low, int) and isinstance(self.high, int)
        if whole and self.high - self.low < self.steps:
            return tuple(range(int(self.low), int(self.high) + 1))
        low, high = map(math.log if self.log else float, (self.low, self.high))
        gap = (high - low) / (self.steps - 1)
        inner = []
        for step in range(1, self.steps - 1):
            value = math.exp(low + step * gap) if self.log else low + step * gap
            # No more digits than tell it well from its neighbours.
            digits = 1 - math.floor(math.log10(max(gap * value if self.log else gap, 1e-300)))
            inner.append(round(value) if whole else round(value, digits) + 0.0)
        ends = (self.low, self.high) if whole else (float(self.low), float(self.high))
        return tuple(sorted({*ends, *(value for value in inner if self.low < value < self.high)}))


class TuneConfig(Section, frozen=True, kw_only=True):
    maximize: str | None = None
    minimize: str | None = None
    # With it, the goal is the least energy that reaches this metric. "current": what today's recipe reaches.
    reach: float | Literal["current"] | None = None
    # Each setting's choices or range. Checked by `values`, whose errors can name the setting.
    space: dict[str, Any]
    algorithm: Algorithm = "gp"
    # For the evolutionary algorithms: the size of the first population, and how the GA and ECGA breed and select.
    population: Annotated[int, Meta(ge=4, le=256)] | None = None
    crossover: Literal["uniform", "two-point"] | tuple[tuple[str, ...], ...] = "uniform"
    selection: Literal["steady-state", "generational"] = "steady-state"

    def __post_init__(self) -> None:
        if (self.maximize is None) == (self.minimize is None):
            raise ValueError('name one metric of the trainer\'s metrics.json, in either "maximize" or "minimize"')
        if isinstance(self.reach, float) and not math.isfinite(self.reach):
            raise ValueError(f'reach = {self.reach} must be a finite number, or "current"')
        if not 0 < len(self.space) <= MOST_SETTINGS:
            raise ValueError(f'"space" takes 1 to {MOST_SETTINGS} settings, not {len(self.space)}')
        self.values()
        grouped = [] if isinstance(self.crossover, str) else [name for group in self.crossover for name in group]
        if not isinstance(self.crossover, str) and sorted(grouped) != sorted(self.space):
            raise ValueError(f'the groups of "crossover" must name each of {", ".join(self.space)} once')

    @property
    def metric(self) -> str:
        return self.maximize or self.minimize or ""

    def values(self) -> dict[str, tuple[Choice, ...]]:
        return {name: _values(name, given) for name, given in self.space.items()}


def _values(name: str, given: object) -> tuple[Choice, ...]:
    if isinstance(given, dict):
        try:
            return msgspec.convert(given, Range).values()
        except msgspec.ValidationError as error:
            raise ValueError(f"space.{name}: {error}; a range is {{ low = 1, high = 100, log = true }}") from None
    if not isinstance(given, list | tuple) or not 0 < len(given) <= MOST_VALUES or not all(map(_is_choice, given)):
        wanted = f"a range with low and high, or a list of 1 to {MOST_VALUES} finite numbers, texts or truth values"
        raise ValueError(f"space.{name} = {str(given)[:200]} must be {wanted}")
    # To a trainer, 1 is neither 1.0 nor true.
    return tuple({(type(value), value): value for value in given}.values())


def _is_choice(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**63)
