"""The planner's plan for one update, in the form in which it is shown to people."""

from msgspec import Struct


class ForecastLeg(Struct, frozen=True):
    """Epochs that are planned for a class. The worker is picked when they start."""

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
    # It has room, and waits for company or for a spot worker. It starts by `start_s` at the latest.
    held: bool = False
