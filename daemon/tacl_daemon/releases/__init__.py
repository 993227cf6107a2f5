"""The scheduler's work in the store: pin an update's data, publish its result, and clear up."""

import errno
from contextlib import suppress

from tacl.bus import Bus
from tacl.config import Config
from tacl.config.model import ModelConfig
from tacl.core.events import Concluded, Measured, Pinned
from tacl.core.instructions import Discard, Measure, Pin, Publish
from tacl.errors import TaclError
from tacl.store import Store
from tacl.store.history import Overtaken
from tacl.store.ledger import Ledger
from tacl.store.upstream import live_versions
from tacl_daemon.releases import chains, measuring, pinning, publishing, restarting
from tacl_daemon.releases.cleanup import Cleanup
from tacl_daemon.releases.integrity import IntegrityCheck
from tacl_daemon.releases.on_publish import OnPublishRunner


class Releases:
    """Carries out the state machine's instructions for the store. Every call may be repeated, also after a crash.

    An OSError means "try again later". Calls for different models may run at once, and those for one model may not.
    """

    def __init__(self, config: Config, bus: Bus | None = None) -> None:
        self._config, self._store = config, Store(config.store, bus)
        self._integrity_checks: dict[str, list[IntegrityCheck]] = {}
        self._ledgers: dict[str, Ledger] = {}
        self._cleanups: dict[str, Cleanup] = {}
        self._on_publish_runners: dict[str, OnPublishRunner] = {}

    def reconfigure(self, config: Config) -> None:
        self._config = config
        for model in [name for name in list(self._on_publish_runners) if name not in config.models]:
            self._on_publish_runners.pop(model).stop()

    def measure(self, measure: Measure) -> Measured | Concluded:
        try:
            model, store = self._model(measure.model), self._store.model(measure.model)
            if model.data is None:
                return Measured(measure.update, "none", 1.0)
            ledger, upstream = self._ledger(measure.model), live_versions(self._store, model.upstreams.values())
            restart = restarting.plan_restart(model, store, ledger, from_scratch=measure.from_scratch)
            is_due = restart is not None or chains.has_changed(upstream, store, ledger)
            name, batch = measuring.measure(measure.update, model, store, ledger, self._store.url, may_be_empty=is_due)
        except measuring.NothingToLearn as reason:
            return reason.cancel(measure.update)
        except TaclError as error:
            return Concluded(measure.update, "failed", reason=str(error))
        samples = min(batch.new.amount.rows if batch.new else 0, batch.rows)
        return Measured(measure.update, name, samples, batch.rows - samples + (restart.rows if restart else 0))

    def pin(self, pin: Pin) -> Pinned | Concluded:
        try:
            model, store = self._model(pin.model), self._store.model(pin.model)
            publishing.import_first(store, model)
            self._require_intact(pin.model)
            upstream = chains.versions_to_pin(self._store, model)
            return pinning.pin(pin, model, store, self._ledger(pin.model), self._store.url, upstream)
        except TaclError as error:
            return Concluded(pin.update, "failed", reason=str(error))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # Waiting would hold a worker, and no training is lost yet.
            reason = f'the disk of {self._store.url} is full; make room, or lower the model\'s "keep"'
            return Concluded(pin.update, "failed", reason=reason)

    def publish(self, publish: Publish) -> Concluded:
        try:
            model, store = self._model(publish.model), self._store.model(publish.model)
            is_open = model.after and not self._ledger(publish.model).result_of(publish.update)
            if is_open and chains.used_discredited_version(self._store, publish.model, publish.update):
                return Concluded(publish.update, "stale")
            while True:
                try:
                    answer = publishing.publish(publish, model, store, self._ledger(publish.model))
                except Overtaken:
                    continue
                with suppress(OSError, TaclError):  # The version is published anyway, and `maintain` retries this.
                    self._on_publish_runner(publish.model).start_if_due(model)
                return answer
        except TaclError as error:
            return Concluded(publish.update, "failed", reason=str(error))

    def discard(self, discard: Discard) -> None:
        self._cleanup_of(discard.model).discard(discard.update)

    def maintain(self, model: str, open_updates: set[str]) -> None:
        """Periodic work: repair `current`, run a pending on_publish, remove expired files and check the live ones."""
        if (settings := self._config.models.get(model)) is None:
            return
        store = self._store.model(model)
        store.update_links()
        self._on_publish_runner(model).start_if_due(settings)
        self._cleanup_of(model).run(open_updates)
        publishing.import_first(store, settings)
        self._require_intact(model)

    def close(self) -> None:
        """End any on_publish command that is running. It runs again after the next start."""
        for runner in list(self._on_publish_runners.values()):
            runner.stop()

    def _model(self, name: str) -> ModelConfig:
        """If a config file has a mistake, a missing model raises OSError, so that its work waits and does not fail."""
        try:
            return self._config.model(name)
        except TaclError as error:
            raise (OSError(str(error)) if self._config.errors else error) from None

    def _ledger(self, model: str) -> Ledger:
        if model not in self._ledgers:
            self._ledgers[model] = Ledger(self._store.model(model))
        self._ledgers[model].refresh()
        return self._ledgers[model]

    def _on_publish_runner(self, model: str) -> OnPublishRunner:
        if model not in self._on_publish_runners:
            self._on_publish_runners[model] = OnPublishRunner(self._store.model(model))
        return self._on_publish_runners[model]

    def _require_intact(self, model: str) -> None:
        """Raises Damaged for the live version, or for the candidate that the next update would start from."""
        if model not in self._integrity_checks:
            self._integrity_checks[model] = [
                IntegrityCheck(store := self._store.model(model)),
                IntegrityCheck(store, "candidate"),
            ]
        for check in self._integrity_checks[model]:
            check.require_intact()

    def _cleanup_of(self, model: str) -> Cleanup:
        if model not in self._cleanups:
            self._cleanups[model] = Cleanup(
                self._store.model(model),
                lambda: self._ledger(model),
                lambda: chains.needed_downstream(self._store, self._config.models, model),
            )
        return self._cleanups[model]
