"""What an action is given: who is calling, and the project's config, bus, store and history."""

import getpass
import os
import re
from collections.abc import Generator, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeVar

from msgspec import Meta

from tacl.bus import Bus
from tacl.bus.own_pool import require_own_pool
from tacl.config import NAME, NAME_RULE, Config
from tacl.errors import Denied, TaclError
from tacl.store import Store

if TYPE_CHECKING:
    from tacl.views.history.reader import Reader

T = TypeVar("T")

LONGEST_WAIT_S, MOST_NAMES = 3600, 10_000
# tacl's own clients wait in calls of this length, which a proxy's usual time limit allows.
ONE_WAIT_S = 25.0

# An action that waits yields the seconds until its next step, so that a server needs no thread for the wait.
Waits = Generator[float, None, T]
WaitSeconds = Annotated[float, Meta(ge=0, le=LONGEST_WAIT_S, description="Wait at most so many seconds for the end.")]
Name = Annotated[str, Meta(max_length=400)]
Names = Annotated[tuple[Name, ...], Meta(max_length=MOST_NAMES)]


class Caller(NamedTuple):
    """Who acts. With a `team`, the caller may see and act on that team's models only."""

    name: str
    team: str | None = None


class Context:
    """The config is None only for a client that has just a Redis URL. With no `caller`, this machine's user acts."""

    # Whether the call came through the HTTP API.
    is_remote = False

    def __init__(self, config: Config | None, bus: Bus | None = None, caller: Caller | None = None) -> None:
        self.known_config, self._bus = config, bus
        self.caller = caller or Caller(_login_name())
        self._reader: Reader | None = None
        self._is_own_pool = False

    @property
    def config(self) -> Config:
        if self.known_config is None:
            raise TaclError("this needs a tacl.toml or the API's URL; a Redis URL is not enough")
        return self.known_config

    @property
    def bus(self) -> Bus:
        self._bus = self._bus or Bus.of(self.config)
        return self._bus

    @cached_property
    def store(self) -> Store:
        return Store(self.config.store)

    @property
    def by(self) -> str:
        return self.caller.name

    def history(self) -> "Reader":
        """The scheduler's state and its past, up to date. An action that has yielded must ask for it again."""
        from tacl.views.history.reader import Reader

        if self._reader is None:
            self._reader = Reader(self.config, self._bus)
        else:
            self._reader.catch_up()
        return self._reader

    def require_own_pool(self) -> None:
        """Raise TaclError if another project's scheduler leads in this namespace. It is checked once."""
        if self.known_config and not self._is_own_pool:
            require_own_pool(self.known_config, self.bus)
            self._is_own_pool = True

    def forget_bus(self) -> None:
        """Look Redis's address up again at the next use. The private Redis of `tacl up` has a new one each time."""
        if self.known_config and not self.known_config.redis:
            self._bus = None

    def close(self) -> None:
        """Close the connections to Redis. A later use opens them again."""
        if self._bus:
            self._bus.close()

    def may_see(self, model: str) -> bool:
        if self.caller.team is None:
            return True
        return model in self.config.models and self.config.models[model].team == self.caller.team

    def visible_models(self) -> list[str]:
        return list(filter(self.may_see, self.config.models))

    def require_access(self, models: Iterable[str]) -> None:
        """Raise Denied for a model outside the caller's team, whether or not it exists."""
        for model in models:
            if not self.may_see(model):
                raise Denied(
                    f'the token "{self.by}" is for the team "{self.caller.team}", which has no model {model[:100]!r}'
                )

    def require_model(self, model: str) -> None:
        """Raise TaclError unless the model is in the config. Without a config, only the name's form is checked."""
        self.require_access([model])
        if self.known_config:
            self.known_config.model(model)
        elif not NAME.fullmatch(model):
            raise TaclError(f"{model!r} cannot be a model's name; {NAME_RULE}")

    def without_other_teams(self, text: str) -> str:
        """A sentence without the names of other teams' models, and without the mistakes in their files."""
        if self.caller.team is None:
            return text
        models = self.config.models
        for file, mistake in self.config.errors.items():
            if mistake in text and file not in {self.config.origins[name.lower()] for name in self.visible_models()}:
                text = text.replace(mistake, "(another team's)")

        def shown(word: re.Match[str]) -> str:
            return "(another team's)" if word[0] in models and not self.may_see(word[0]) else word[0]

        return re.sub(r"[\w-]+(?:\.+[\w-]+)*", shown, text)


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a user id that has no name.
        return f"user {os.getuid()}"
