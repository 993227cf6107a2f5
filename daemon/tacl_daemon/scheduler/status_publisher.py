"""Publishes the scheduler's status for `tacl status`, the page and /metrics, as often as TIME_SHARE allows."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from tacl.bus import Bus
from tacl.bus.messages import NewerFormat, Undecodable
from tacl.config import Config
from tacl.views.data import DataView
from tacl.views.recipes import DifferingWorkers, recipe_ids
from tacl.views.scheduler import ListingRequest, UpdateView, scheduler_view
from tacl.views.status import Health, Reports, watches_of
from tacl_daemon.engines import Pools
from tacl_daemon.metrics import Metrics
from tacl_daemon.scheduler.live_config import LiveConfig
from tacl_daemon.scheduler.live_versions import LiveVersions
from tacl_daemon.scheduler.logged_state import LoggedState
from tacl_daemon.scheduler.planning import Planning
from tacl_daemon.scheduler.store_tasks import StoreTasks
from tacl_daemon.web.leader_state import WANTED_S, LeaderState

SOONEST_S, LATEST_S = 0.1, 3.0
# Publishing may take this share of the scheduler's thread.
TIME_SHARE = 0.03
# While the log is quiet, only the watchers have news, and the pause is this many times as long.
QUIET_PAUSES = 10

log = structlog.get_logger()


class StatusPublisher:
    def __init__(
        self,
        bus: Bus,
        live_config: LiveConfig,
        store_tasks: StoreTasks,
        planning: Planning,
        pools: Pools,
        logged_state: LoggedState,
        metrics: Metrics,
        leader: LeaderState,
        url: str | None,
        live_versions: LiveVersions,
        other_problems: Callable[[], list[str]],
    ) -> None:
        self._live_config, self._store_tasks, self._logged_state, self._pools = (
            live_config,
            store_tasks,
            logged_state,
            pools,
        )
        self._live_versions, self._other_problems = live_versions, other_problems
        self._health = Health(leader.now_s())
        self._digested: Config | None = None
        self._bus, self._planning, self._metrics, self._leader, self._url = bus, planning, metrics, leader, url
        self._shown_s, self._pause_s = 0.0, SOONEST_S
        self._stuck: dict[str, str] = {}
        self._differing_workers = DifferingWorkers()
        self.changed = True

    @property
    def due_s(self) -> float:
        """When `renew` should next be called, on the monotonic clock."""
        changed = self.changed or self._leader.forecasts is not self._planning.forecasts
        return self._shown_s + (self._pause_s if changed else min(QUIET_PAUSES * self._pause_s, LATEST_S))

    def follow_store(self, over: threading.Event) -> None:
        """Keep reading the models' live versions until `over` is set. It needs a thread of its own."""
        self._live_versions.run(over)

    def renew(self) -> None:
        began_s, leader = time.monotonic(), self._leader
        self.changed, leader.forecasts, now_s = False, self._planning.forecasts, leader.now_s()
        view = scheduler_view(leader.state, now_s, leader.forecasts, leader.readings, self._asked(now_s))
        view.url, view.store = self._url, leader.config.store if leader.config else None
        self._log_stuck(view.updates)
        self._planning.watch([*(update.id for update in view.updates), *leader.wanted()])
        self._live_versions.note(
            {name: (own.tally.outcomes, self._logged_state.rollbacks.get(name)) for name, own in view.models.items()}
        )
        watched = self._bus.views([f"watcher:{name}" for name in leader.state.models], DataView)
        data = {each.model: each for each in watched.values()}
        config, last = self._live_config.config, self._health
        watches = watches_of(config, last.watches, data, now_s)
        store_errors = self._live_versions.errors() | self._store_tasks.errors()
        digests = last.recipe_digests
        if config is not self._digested:
            self._digested, digests = config, {name: model.recipe_digest() for name, model in config.models.items()}
        problems = self._live_config.problems + self._logged_state.problems(now_s) + self._pools.problems
        problems += self._other_problems() + self._differing_workers.problems(leader.state, now_s)
        self._health = Health(last.leading_since_s, problems, watches, store_errors, digests, recipe_ids(leader.state))
        self._bus.show({"scheduler": view, "health": self._health})
        leader.reports = Reports(view, self._health, data, self._live_versions.views)
        self._metrics.show(leader.reports, config.models)
        self._shown_s = time.monotonic()
        self._pause_s = min(max(SOONEST_S, (self._shown_s - began_s) / TIME_SHARE), LATEST_S)

    def _log_stuck(self, updates: list[UpdateView]) -> None:
        """Log once that no worker fits an update. It leads to no decision, so nothing else would mention it."""
        stuck = {update.model: update.why for update in updates if update.unplaceable}
        for model in sorted(stuck.keys() - self._stuck.keys()):
            log.warning("needs attention", model=model, what=f"an update waits, as {stuck[model]}")
        self._stuck = stuck

    def _asked(self, now_s: float) -> list[str]:
        with suppress(Undecodable, NewerFormat):
            question = self._bus.views(["question"], ListingRequest).get("question")
            if question and now_s - question.at_s < WANTED_S:
                return question.updates
        return []
