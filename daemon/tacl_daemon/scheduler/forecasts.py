"""Reads the planned start and end of the updates that are shown or late. Call it on the planner's thread only."""

from collections.abc import Iterable

from tacl.planner import Planner
from tacl.views.forecasts import Forecast, ForecastLeg

MOST_LATE = 1000


def forecasts_of(planner: Planner, updates: Iterable[str]) -> dict[str, Forecast]:
    forecasts: dict[str, Forecast] = {}
    wanted = dict.fromkeys([*updates, *planner.late()[:MOST_LATE]])
    for name in wanted:
        if name not in forecasts and (found := planner.forecast(name)):
            (start_s, end_s, worker_class), planned = found, planner.legs_of(name)
            merged = planned[0].updates if planned else ()
            held_s = planner.deferred_until_s(merged[0] if merged else name)
            wait_s = 0.0 if held_s is None else max(held_s - start_s, 0.0)
            legs = tuple(
                ForecastLeg(leg.worker_class, leg.power_limit_w, leg.start_s + wait_s, leg.end_s + wait_s, leg.epochs)
                for leg in planned
            )
            leader = merged[0] if merged else None
            forecast = Forecast(start_s + wait_s, end_s + wait_s, worker_class, legs, leader, held_s is not None)
            forecasts |= dict.fromkeys(wanted.keys() & {name, *merged}, forecast)
    return forecasts
