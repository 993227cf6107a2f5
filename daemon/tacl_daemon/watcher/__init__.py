"""Watches each model's data, and asks for an update when its trigger fires."""

import threading
import time
from contextlib import suppress

import structlog

from tacl.bus import safety
from tacl.bus.watching import WatcherBus
from tacl.config import Config, Reloader
from tacl.errors import TaclError
from tacl.store import Store
from tacl_daemon.watcher.runner import WatcherResources, WatchRunner
from tacl_daemon.watcher.worth.budgets import Budgets

log = structlog.get_logger()

RELOAD_S, STOP_S = 1.0, 5.0
# How often the watcher asks for the outcomes of open requests, and how often it sends every model's view again.
OUTCOMES_S, SHOW_S = 0.2, 10.0
# Claiming models is costly when there are many, so it is spaced out to this many models a second.
CLAIMS_PER_S = 100


def run(config: Config, stop: threading.Event) -> None:
    """Watch until `stop` is set. Where another watcher holds a model's lease, this one is its standby."""
    bus, reloader = WatcherBus.of(config), Reloader(config)
    safety.require(bus.connection)  # A wrong address is an error now; a later outage is waited out.
    budgets = Budgets(config, bus)
    watcher = _Watcher(bus, WatcherResources(Store(config.store, bus), bus, budgets))
    try:
        while not stop.is_set():
            budgets.config = reloader.config
            watcher.renew_lease(reloader.config)
            watcher.work(min(RELOAD_S, reloader.config.scheduler.lease / 4), stop)
            try:
                reloader.poll()
            except TaclError as error:
                log.error("config not reloaded", error=str(error))
    finally:
        watcher.close()
        budgets.close()


class _Watcher:
    """Renews the lease and polls outcomes for all models together, so that an idle model costs almost nothing."""

    def __init__(self, bus: WatcherBus, shared: WatcherResources) -> None:
        self._bus, self._shared = bus, shared
        self._runners: dict[str, WatchRunner] = {}
        self._config: Config | None = None
        self._claim_s = self._renewed_s = self._show_s = 0.0
        self._logged_counts: tuple[int, int] | None = None
        self._problem: type | None = None

    def renew_lease(self, config: Config) -> None:
        """Renew the lease, start watching the models that it covers, and stop watching any others."""
        now_s, models, lease_s = time.monotonic(), config.models, config.scheduler.lease
        is_settled = config is self._config and len(self._runners) == len(models) and not self._problem
        claims = not is_settled or now_s >= self._claim_s or now_s > self._renewed_s + lease_s * 0.9
        try:
            held = self._bus.hold(models if claims else (), lease_s)
            self._renewed_s, self._problem = now_s, None
        except TaclError as error:
            if self._problem is not type(error):
                log.warning("cannot renew the lease", error=str(error))
            held, self._problem = self._runners.keys() & models.keys(), type(error)
        if claims:
            self._claim_s = now_s + len(models) / CLAIMS_PER_S
            self._run(held, config)

    def work(self, seconds: float, stop: threading.Event) -> None:
        end_s, shared = time.monotonic() + seconds, self._shared
        while (now_s := time.monotonic()) < end_s and not stop.is_set():
            awaited = {request: runner for runner, requests in list(shared.awaited.items()) for request in requests}
            shared.pool.run_until(min(end_s, now_s + max(OUTCOMES_S, len(awaited) / 2000)) if awaited else end_s, stop)
            with suppress(TaclError):
                for request in self._bus.outcomes(list(awaited)) if awaited else ():
                    awaited[request].wake()
        if now_s >= self._show_s:
            self._show_s = now_s + SHOW_S * (1 + (len(self._runners) > 500))
            views = {runner.view_name: view for runner in self._runners.values() if (view := runner.view())}
            with suppress(TaclError):
                if views:
                    self._bus.show(views)

    def close(self) -> None:
        self._shared.pool.close(STOP_S)
        self._shared.folder_events.close()
        with suppress(TaclError):
            self._bus.release(self._runners)
        self._bus.close()

    def _run(self, held: set[str], config: Config) -> None:
        models, runners = config.models, self._runners
        if self._logged_counts != (counts := (len(held), len(models) - len(held))):
            log.info("watching", models=counts[0], **({"standing_by_for": counts[1]} if counts[1] else {}))
        self._logged_counts, self._shared.models, self._shared.all_models = counts, len(held), models
        for name in sorted(runners.keys() - held):
            runners.pop(name).reconfigure(None)
            if name not in models:
                with suppress(TaclError):
                    self._bus.release([name])
                    self._bus.forget(name)
        for name in sorted(held if config is not self._config else held - runners.keys()):
            if name not in runners:
                runners[name] = WatchRunner(name, self._shared)
            runners[name].reconfigure(models[name])
        self._config = config
