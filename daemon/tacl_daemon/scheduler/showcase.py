"""The view behind `tacl status` and /metrics, renewed as often as it is cheap."""

import time
from collections.abc import Mapping

from tacl.bus import Bus
from tacl.data_view import DataView
from tacl.machine import State
from tacl.views import Forecast, survey
from tacl_daemon.metrics import Metrics
from tacl_daemon.scheduler.planning import Planning
from tacl_daemon.web import Site

SOONEST_S, LATEST_S = 0.1, 3.0
# It may take this share of the scheduler's thread.
TIME_SHARE = 0.03


class Showcase:
    def __init__(self, bus: Bus, planning: Planning, metrics: Metrics, site: Site) -> None:
        self._bus, self._planning, self._metrics, self._site = bus, planning, metrics, site
        self._shown_s, self._pause_s = 0.0, SOONEST_S
        self._forecasts: Mapping[str, Forecast] = {}
        self.changed = True
        self.watts: dict[str, float | None] = {}

    @property
    def due_s(self) -> float:
        """On the monotonic clock."""
        changed = self.changed or self._forecasts is not self._planning.forecasts
        return self._shown_s + (self._pause_s if changed else max(self._pause_s, LATEST_S))

    def renew(self, state: State, now_s: float) -> None:
        began_s = time.monotonic()
        self.changed, self._forecasts = False, self._planning.forecasts
        view = survey(state, now_s, self._forecasts, self.watts)
        view.url = self._site.url
        self._planning.watch([update.id for update in view.updates])
        self._bus.show({"scheduler": view})
        watched = self._bus.views([f"watcher:{name}" for name in state.models], DataView)
        self._metrics.show(view, {data.model: data for data in watched.values()})
        self._shown_s = time.monotonic()
        self._pause_s = min(max(SOONEST_S, (self._shown_s - began_s) / TIME_SHARE), LATEST_S)
