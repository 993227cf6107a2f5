"""The keys that say where a model's data is: `data`, and each of `inputs`."""

import re
from collections.abc import Callable
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import force_setattr, replace

from tacl.config.section import Section
from tacl.core.units import Seconds
from tacl.system import remote

Marker = Annotated[str, Meta(pattern=r"^[^/]+$")]
Rewritten = Literal["hold", "relearn", "ignore"]

# The name by which a trigger's `on` means the model's own `data`.
MAIN = "data"
TRAIN_ON_CHOICES = '"new" if the script goes on from the last version, else "all" or a window such as "90d"'


class Sql(Section, frozen=True, kw_only=True):
    """A table or a query. `cursor` is a column whose values grow as rows are added."""

    sql: str
    table: str | None = None
    query: str | None = None
    cursor: str

    def __post_init__(self) -> None:
        if not re.match(r"[\w+]+://", self.sql):
            raise ValueError('"sql" must be a URL such as "postgresql://user@host/shop" or "sqlite:///shop.db"')
        if bool(self.table) == bool(self.query):
            raise ValueError('give either a "table" or a "query"')

    def __repr__(self) -> str:
        """The table and the server, without the login and the options, either of which may hold a password."""
        scheme, _, rest = self.sql.partition("://")
        return f"{self.table or 'the query'} in {scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


class Input(Section, frozen=True, kw_only=True):
    """One of `inputs`, as a table: either `data`, or the keys of `Sql`."""

    data: str | Sql | None = None
    sql: str | None = None
    table: str | None = None
    query: str | None = None
    cursor: str | None = None
    # None: the same as the model's.
    train_on: str | None = None
    time: str | None = None
    marker: Marker | None = None
    header: bool | None = None
    lines: bool = False

    def __post_init__(self) -> None:
        if (self.data is None) == (self.sql is None):
            raise ValueError('say where it is, with either "data" or "sql"')
        if self.sql is not None and self.cursor is None:
            raise ValueError('"cursor" is missing')
        force_setattr(self, "train_on", checked_train_on(self.train_on))
        check_place(self.place)

    @property
    def place(self) -> str | Sql:
        if self.data is not None:
            return self.data
        return Sql(sql=self.sql or "", table=self.table, query=self.query, cursor=self.cursor or "")


class SourceConfig(Section, frozen=True, kw_only=True):
    """The settings of one source, collected from the model's keys. `name` is MAIN, or the name of an input."""

    data: str | Sql
    name: str = MAIN
    train_on: str = "new"
    time: str | None = None
    marker: str | None = None
    settle: Seconds | None = None
    poll: Seconds | None = None
    rewritten: Rewritten | None = None
    header: bool | None = None
    lines: bool = False
    # Whether its changes count towards the trigger.
    fires: bool = True
    # The paths that a person has excluded. They come from the store, not from tacl.toml.
    excluded: tuple[str, ...] = ()

    @property
    def shown(self) -> str:
        """The source's path or URL, without any password."""
        return remote.shown(self.data) if isinstance(self.data, str) else repr(self.data)

    @property
    def gives_all(self) -> bool:
        """Whether the trainer gets what the source holds now, rather than each row once."""
        return self.train_on != "new"

    @property
    def window_s(self) -> float | None:
        return window_s(self.train_on)

    def since_s(self, now_s: float) -> float | None:
        """The start of the `train_on` window, or None. It is rounded, so that it does not change at every scan."""
        if not (length_s := self.window_s):
            return None
        step_s = min(60.0, length_s / 1000)
        return (now_s - length_s) // step_s * step_s


def window_s(train_on: str | None) -> float | None:
    """How far back `train_on` reaches, if it names a window."""
    return None if train_on in (None, "new", "all") else float(Seconds(train_on))


def checked_train_on(train_on: str | None) -> str | None:
    try:
        window_s(train_on := train_on and train_on.lower())
    except ValueError:
        raise ValueError(f"train_on = {train_on!r} is not understood: write {TRAIN_ON_CHOICES}") from None
    return train_on


def check_place(place: str | Sql | None) -> None:
    if isinstance(place, str) and not place.strip():
        raise ValueError('"data" is empty; name a file, a folder or a URL, or leave the key out')


def anchored(place: str | Sql, locate: Callable[[str], str]) -> str | Sql:
    """The same place with an absolute path, also where that is inside an SQLite URL."""
    if isinstance(place, str):
        return locate(place)
    if found := re.fullmatch(r"(sqlite(?:\+\w+)?:///)((?!file:)[^?]+)(.*)", place.sql):
        return replace(place, sql=found[1] + locate(found[2]) + found[3])
    return place
