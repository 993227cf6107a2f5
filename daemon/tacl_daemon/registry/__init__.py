"""Keeps MLflow's model registry in step with the store, while this scheduler leads."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import structlog

from tacl.config import Config
from tacl.config.mlflow import MlflowConfig
from tacl.core.backoff import backoff_s
from tacl.errors import TaclError
from tacl.views.live import StoreView
from tacl_daemon.registry.process import RegistryProcess

POLL_S = 0.5
FIRST_PAUSE_S, LONGEST_PAUSE_S = 2.0, 300.0
# After this many failures in a row, of one model or of any, they show in `tacl status`.
FAILURES_TO_SHOW = 3
# A model without news is compared with MLflow this often, in case the registry was changed or restored.
RECHECK_S = 3600.0

log = structlog.get_logger()


class _LastTry(NamedTuple):
    """The outcome of a model's last sync, with the settings and the record that it was for."""

    settings: MlflowConfig
    last_record: int
    next_s: float
    failures: int = 0
    error: str = ""


class Registrar:
    """It works on a thread of its own, and no error in that reaches the scheduler."""

    def __init__(self, config: Callable[[], Config], stored: Mapping[str, StoreView]) -> None:
        """`stored` is kept up to date by the caller, and tells which models have new records."""
        self._config, self._stored = config, stored
        self._process = RegistryProcess(config().path.parent)
        self._tries: dict[str, _LastTry] = {}
        self._failures_in_a_row = 0
        self._is_started = False

    @property
    def problems(self) -> list[str]:
        config = self._config()
        failing = {
            model: last.error
            for model, last in self._tries.copy().items()
            if last.failures
            and max(last.failures, self._failures_in_a_row) >= FAILURES_TO_SHOW
            and last.settings == config.mlflow
            and model in config.models
        }
        others = f" and {len(failing) - 1:,} more" * (len(failing) > 1)
        return [
            f"MLflow is behind for {model}{others}, and is tried again: {error}" for model, error in failing.items()
        ][:1]

    def start_if_configured(self, over: threading.Event) -> None:
        if self._config().mlflow and not self._is_started:
            self._is_started = True
            threading.Thread(target=self._run, args=(over,), daemon=True).start()

    def close(self) -> None:
        """Call this when leadership ends, so that no late write moves an alias back."""
        self._process.close()

    def _run(self, over: threading.Event) -> None:
        while not over.wait(POLL_S):
            for model in self._config().models:
                if not over.is_set():
                    self._sync_if_due(model, over)
        self.close()

    def _sync_if_due(self, model: str, over: threading.Event) -> None:
        config, view, last = self._config(), self._stored.get(model), self._tries.get(model)
        if (settings := config.mlflow) is None or model not in config.models or view is None or not view.last_record:
            return
        if last and last.settings != settings:
            last = None
        if last and time.monotonic() < last.next_s and (last.failures or last.last_record == view.last_record):
            return
        try:
            is_complete = self._process.run(settings, config.store, model, config.models[model].team)
        except (OSError, TaclError) as error:
            if not over.is_set() and not any(each.failures for each in self._tries.values()):
                log.error("cannot register in MLflow; will try again", model=model, error=str(error))
            self._failures_in_a_row += 1
            failures = last.failures + 1 if last else 1
            next_s = time.monotonic() + backoff_s(failures, FIRST_PAUSE_S, LONGEST_PAUSE_S)
            self._tries[model] = _LastTry(settings, view.last_record, next_s, failures, str(error))
        else:
            self._failures_in_a_row = 0
            self._tries[model] = _LastTry(settings, view.last_record, time.monotonic() + RECHECK_S * is_complete)
