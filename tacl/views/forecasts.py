"""The planner's plan for one update, in the form in which it is shown to people."""

from msgspec import Struct


class ForecastLeg(Struct, frozen=True):
    """A planned leg. It names only a class, since the worker is picked when the leg starts."""

    worker_class: str
    power_limit_w: float | None
    start_s: float
    end_s: float
    epochs: int


class Forecast(Struct, frozen=True):
    """The plan for an update's remaining work. `leader` is the first of the updates that will merge with it."""

    start_s: float
    end_s: float
    worker_class: str
    legs: tuple[ForecastLeg, ...] = ()
    leader: str | None = None
    # It could start now, but waits for updates to pack with or for a spot worker, until `start_s` at the latest.
    held: bool = False
