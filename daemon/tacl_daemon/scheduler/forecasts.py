"""The plan for the updates that somebody is looking at, and for those in trouble. Only the planner's thread may ask."""

from collections.abc import Iterable

from tacl.planner import Planner
from tacl.views.scheduler import Forecast, Stretch

MOST_LATE = 1000


def forecasts_of(planner: Planner, updates: Iterable[str]) -> dict[str, Forecast]:
    forecasts: dict[str, Forecast] = {}
    wanted = dict.fromkeys([*updates, *planner.late()[:MOST_LATE]])
    for name in wanted:
        if name not in forecasts and (found := planner.forecast(name)):
            planned = planner.legs_of(name)
            legs = (Stretch(leg.worker_class, leg.power_limit_w, leg.start_s, leg.end_s, leg.epochs) for leg in planned)
            merged = planned[0].updates if planned else ()
            forecast = Forecast(*found, tuple(legs), merged[0] if merged else None)
            forecasts |= dict.fromkeys(wanted.keys() & {name, *merged}, forecast)
    return forecasts
