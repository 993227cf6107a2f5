"""The view behind `tacl status`, the status page and /metrics, renewed as often as it is cheap."""

import time
from contextlib import suppress

import structlog

from tacl.bus import Bus
from tacl.bus.messages import NewerFormat, Undecodable
from tacl.views.data import DataView
from tacl.views.scheduler import NO_FIT, Question, UpdateView, survey
from tacl_daemon.metrics import Metrics
from tacl_daemon.scheduler.planning import Planning
from tacl_daemon.web.scene import WANTED_S, Scene

SOONEST_S, LATEST_S = 0.1, 3.0
# It may take this share of the scheduler's thread.
TIME_SHARE = 0.03

log = structlog.get_logger()


class Showcase:
    def __init__(self, bus: Bus, planning: Planning, metrics: Metrics, scene: Scene, url: str | None) -> None:
        self._bus, self._planning, self._metrics, self._scene, self._url = bus, planning, metrics, scene, url
        self._shown_s, self._pause_s = 0.0, SOONEST_S
        self._stuck: dict[str, str] = {}
        self.changed = True

    @property
    def due_s(self) -> float:
        """On the monotonic clock."""
        changed = self.changed or self._scene.forecasts is not self._planning.forecasts
        return self._shown_s + (self._pause_s if changed else max(self._pause_s, LATEST_S))

    def renew(self) -> None:
        began_s, scene = time.monotonic(), self._scene
        self.changed, scene.forecasts, now_s = False, self._planning.forecasts, scene.now_s()
        view = survey(scene.state, now_s, scene.forecasts, scene.readings, self._asked(now_s))
        view.url, view.store = self._url, scene.config.store if scene.config else None
        self._tell_of_stuck(view.updates)
        self._planning.watch([*(update.id for update in view.updates), *scene.wanted()])
        self._bus.show({"scheduler": view})
        watched = self._bus.views([f"watcher:{name}" for name in scene.state.models], DataView)
        data = {each.model: each for each in watched.values()}
        scene.view, scene.data = view, data
        self._metrics.show(view, data)
        self._shown_s = time.monotonic()
        self._pause_s = min(max(SOONEST_S, (self._shown_s - began_s) / TIME_SHARE), LATEST_S)

    def _tell_of_stuck(self, updates: list[UpdateView]) -> None:
        """Such an update leads to no decision, so nothing else would be logged of it."""
        stuck = {update.model: update.why for update in updates if update.why.startswith(NO_FIT)}
        for model in sorted(stuck.keys() - self._stuck.keys()):
            log.warning("needs attention", model=model, what=f"an update waits, as {stuck[model]}")
        self._stuck = stuck

    def _asked(self, now_s: float) -> list[str]:
        with suppress(Undecodable, NewerFormat):
            question = self._bus.views(["question"], Question).get("question")
            if question and now_s - question.at_s < WANTED_S:
                return question.updates
        return []
