"""Runs one model's `ModelWatch` on the shared threads, restarts it after errors, and sends its view to Redis."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import structlog
from msgspec.structs import replace

from tacl.bus import Bus
from tacl.config.model import ModelConfig
from tacl.core.domain import NEVER
from tacl.core.units import show_duration
from tacl.errors import TaclError
from tacl.store import Store
from tacl.views.data import DataView
from tacl_daemon.watcher.folder_events import FolderEvents
from tacl_daemon.watcher.job_pool import JobPool
from tacl_daemon.watcher.model import ModelWatch
from tacl_daemon.watcher.worth.budgets import Budgets

log = structlog.get_logger()

RETRY_S, START_OVER_S = 2.0, 10.0
# After a wake-up, the step waits this long, so that a burst of file events causes one step.
GATHER_S = 0.05
# A step that takes this long is reported, since its source or the store may hang.
STUCK_S = 120.0


@dataclass
class WatcherResources:
    """What all the models of a process share."""

    store: Store
    bus: Bus
    budgets: Budgets | None = None
    pool: JobPool = field(default_factory=JobPool)
    folder_events: FolderEvents = field(default_factory=FolderEvents)
    # Each runner's open requests. The runner is woken when one of them ends.
    awaited: dict["WatchRunner", tuple[str, ...]] = field(default_factory=dict)
    models: int = 1
    # Every model of the current config, also those that other watchers hold.
    all_models: Mapping[str, ModelConfig] = field(default_factory=dict)


class WatchRunner:
    def __init__(self, name: str, shared: WatcherResources) -> None:
        self.name, self.view_name, self._shared = name, f"watcher:{name}", shared
        self._model: ModelConfig | None = None
        self._watch: ModelWatch | None = None
        self._view: DataView | None = None
        self._is_shown, self._next_view_s, self._problem = False, 0.0, ""

    def reconfigure(self, model: ModelConfig | None) -> None:
        """Use these settings from the next step on. None stops the watch."""
        if model != self._model:
            self._model = model
            self._shared.pool.wake(self._step)

    def wake(self) -> None:
        self._shared.pool.wake(self._step, RETRY_S if self._problem else GATHER_S)

    def view(self) -> DataView | None:
        """The model's latest view, with the current time on it. Any thread may call this."""
        if (view := self._view) is None:
            return None
        if (busy_s := self._shared.pool.busy_s(self._step)) > STUCK_S:
            alert = f"a look at its data has taken {show_duration(busy_s)} so far; does its source or the store hang?"
            return replace(view, shown_s=time.time(), alerts=(*view.alerts, alert))
        return replace(view, shown_s=time.time())

    def _step(self) -> float:
        if (model := self._model) is None:
            self._close()
            return NEVER
        try:
            again_s, self._problem = self._look(model), ""
        except (TaclError, OSError) as error:
            again_s, self._problem = time.time() + max(RETRY_S, self._shared.models / 100), str(error)
        except Exception as error:
            log.exception("watch started over", model=self.name)
            self._close()
            again_s, self._problem = time.time() + START_OVER_S, repr(error)
        if self._watch and (awaited := self._watch.awaited):
            self._shared.awaited[self] = awaited
        else:
            self._shared.awaited.pop(self, None)
        return max(min(again_s, self._show()) - time.time(), 0.0)

    def _look(self, model: ModelConfig) -> float:
        shared = self._shared
        if self._watch and self._watch.model is not model and not self._watch.reconfigure(model):
            self._close()
        if self._watch is None:
            self._watch = ModelWatch(
                self.name,
                model,
                shared.store,
                shared.bus,
                shared.folder_events,
                self.wake,
                shared.budgets,
                lambda: shared.all_models,
            )
        return self._watch.step(time.time(), shared.models)

    def _close(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None
        self._shared.awaited.pop(self, None)

    def _show(self) -> float:
        """Send the view to Redis if it has changed. If that cannot be done now, return when to try again."""
        now_s, began_s, before = time.time(), time.thread_time(), self._view or DataView(self.name, 0.0)
        if now_s < self._next_view_s:
            return self._next_view_s
        try:
            view = self._watch.view(now_s) if self._watch else DataView(self.name, now_s)
            # Adding up a large backlog takes a while, so it is done seldom.
            self._next_view_s = now_s + 20 * (time.thread_time() - began_s)
            self._view = view = replace(view, alerts=(*view.alerts, *filter(None, [self._problem])))
            for alert in view.alerts:
                if alert not in before.alerts:
                    log.warning("needs attention", model=self.name, what=alert)
            same = replace(view, shown_s=before.shown_s, scanned_s=view.scanned_s and (before.scanned_s or 1.0))
            if (same != before or not self._is_shown) and self._model is not None:
                self._is_shown = False
                self._shared.bus.show({self.view_name: view})
                self._is_shown = True
        except (TaclError, OSError):
            return now_s + RETRY_S  # The next step meets the same error, and reports it.
        return NEVER
