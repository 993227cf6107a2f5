"""A model's `score` table: how the quality of its versions is measured."""

from math import isfinite
from typing import Annotated, Literal

from msgspec import Meta

from tacl.config.section import Section


class Scoring(Section, frozen=True, kw_only=True):
    """Either a `command` such as a gate's, which a worker runs on new data, or the `metric` that servers report."""

    command: Annotated[str, Meta(min_length=1)] | Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    metric: str | None = None
    better: Literal["higher", "lower"] = "higher"
    # The score of a perfect model. None: 1 where higher is better, and else 0.
    best: float | None = None

    def __post_init__(self) -> None:
        if (self.command is None) == (self.metric is None):
            raise ValueError('give either a "command" that prints a score, or the "metric" that servers report')
        if self.best is not None and not isfinite(self.best):
            raise ValueError('"best" must be a finite number')

    def loss(self, score: float) -> float:
        """How far a score is from the best possible one. It is negative if `best` is set wrongly."""
        if self.better == "higher":
            return (1.0 if self.best is None else self.best) - score
        return score - (self.best or 0.0)
