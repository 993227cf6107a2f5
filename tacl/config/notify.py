"""The `[notify.NAME]` tables: where notifications go, and which."""

import os
import re
from typing import get_args

from tacl.config.section import Section, convert
from tacl.core.notifications import EventKind, Notification
from tacl.core.units import Seconds
from tacl.errors import TaclError

# With a target's name in capitals, the variable that holds its URL.
URL_VARIABLE_PREFIX = "TACL_NOTIFY_"


class NotifyConfig(Section, frozen=True, kw_only=True):
    # It may hold a secret. The target's variable overrides it.
    url: str | None = None
    on: tuple[EventKind, ...] = tuple(kind for kind in get_args(EventKind) if kind != "published")
    # None: every model's events, and those of tacl itself.
    team: str | None = None
    # The least time between two messages.
    every: Seconds = Seconds("1m")
    # After a message about a model's trouble, more of the same trouble is collected for this long.
    repeat: Seconds = Seconds("1h")

    def __post_init__(self) -> None:
        if not self.on:
            raise ValueError('"on" is empty; name some kinds of event, or leave it out')

    def __repr__(self) -> str:
        return f"NotifyConfig(on={self.on}, team={self.team!r})"

    def wants(self, notification: Notification) -> bool:
        return notification.kind in self.on and self.team in (None, notification.team)


def url_variable(name: str) -> str:
    return URL_VARIABLE_PREFIX + name.upper()


def url_of(name: str, target: NotifyConfig) -> str:
    if not (url := (os.environ.get(url_variable(name)) or target.url or "").strip()):
        raise TaclError(f"it has no URL; set {url_variable(name)} where the scheduler runs")
    return url


def read_targets(file: str, tables: dict[str, object]) -> dict[str, NotifyConfig]:
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise TaclError(f"{file}: notify: give each target a table with a name, such as [notify.ops]")
        if not re.fullmatch(r"[a-z][a-z0-9_]{0,59}", name):
            raise TaclError(f"{file}: notify: {name!r} cannot be a target's name; use small letters, digits and '_'")
    return {name: convert(table, NotifyConfig, file=file, key=f"notify.{name}") for name, table in tables.items()}
