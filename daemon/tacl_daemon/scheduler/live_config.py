"""Reloads the config and the tariff when their files change. A bad edit is reported, and the old values stay."""

import threading
import time
from collections.abc import Callable

import structlog
from msgspec.structs import replace

from tacl.config import Config, Reloader
from tacl.config.code import Recipes
from tacl.config.tariff_files import load_tariff
from tacl.core.events import Configured, Event, TariffChanged
from tacl.errors import TaclError
from tacl.machine import State
from tacl.machine.requests import needs_config

RELOAD_S = 1.0

log = structlog.get_logger()


class LiveConfig:
    def __init__(self, config: Config, now_s: float) -> None:
        self._reloader = Reloader(config)
        self._recipes = Recipes(config.models)
        self._policy = self._with_recipes(config.event())
        self._log_mistakes()
        self._tariff = load_tariff(config.tariff, config.path.parent, now_s)
        self._tariff_error, self._offset_s = "", now_s - time.time()

    @property
    def config(self) -> Config:
        return self._reloader.config

    @property
    def problems(self) -> list[str]:
        """Why an edit has not taken effect, until it is mended."""
        errors = {"config": self._reloader.error, "tariff": self._tariff_error}
        kept = [f"the scheduler keeps its old {what}: {error}" for what, error in errors.items() if error]
        return kept + [f"an included file has a mistake: {mistake}" for mistake in self.config.mistakes]

    def follow(self, stop: threading.Event, on_reload: Callable[[Config], None]) -> None:
        """Poll the files until `stop` is set. `on_reload` gets a new config before the state machine does.

        It needs a thread of its own, since a long price file takes longer to read than the lease lasts. A standby runs
        it too, or after taking over it would cancel the work of models that were added meanwhile.
        """
        while not stop.wait(RELOAD_S):
            try:
                self._reload_config(on_reload)
                self._reload_tariff(time.time() + self._offset_s)
            except Exception:
                log.exception("internal error")

    def events_for(self, state: State, now_s: float) -> list[Event]:
        """The events that would bring the state up to date."""
        pools = {name: pool.policy for name, pool in state.pools.items()}
        known = Configured({name: model.policy for name, model in state.models.items()}, state.costs, pools)
        wanted = self._policy
        if self.config.errors:  # A model that is missing may be in a file with a mistake, so its requests stay.
            wanted = replace(wanted, models=known.models | wanted.models)
        news: list[Event] = [] if known == wanted and not needs_config(state, now_s) else [wanted]
        return news if state.tariff == self._tariff else [*news, TariffChanged(self._tariff)]

    def _reload_config(self, on_reload: Callable[[Config], None]) -> None:
        try:
            if self._reloader.poll():
                on_reload(self.config)
                self._recipes.poll(self.config.models)
                self._policy = self._with_recipes(self.config.event())
                log.info("config reloaded", models=len(self.config.models))
                self._log_mistakes()
            elif self._recipes.poll(self.config.models):
                self._policy = self._with_recipes(self._policy)
                log.info("training code changed")
        except TaclError as error:
            log.error("keeping the old config", error=str(error))

    def _with_recipes(self, event: Configured) -> Configured:
        ids = self._recipes.ids
        return replace(
            event, models={name: replace(each, recipe=ids.get(name, "")) for name, each in event.models.items()}
        )

    def _log_mistakes(self) -> None:
        for mistake in self.config.mistakes:
            log.error("an included file has a mistake", error=mistake)

    def _reload_tariff(self, now_s: float) -> None:
        try:
            self._tariff, self._tariff_error = load_tariff(self.config.tariff, self.config.path.parent, now_s), ""
        except TaclError as error:
            if str(error) != self._tariff_error:
                log.error("keeping the old tariff", error=str(error))
            self._tariff_error = str(error)
