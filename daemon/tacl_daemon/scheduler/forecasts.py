"""The plan for the updates that somebody is looking at. Only the planner's thread may ask."""

from collections.abc import Iterable

from tacl.planner import Planner
from tacl.views import Forecast


def forecasts_of(planner: Planner, updates: Iterable[str]) -> dict[str, Forecast]:
    return {name: Forecast(*found) for name in updates if (found := planner.forecast(name))}
