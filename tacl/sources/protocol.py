"""What the watcher, the scheduler and the workers know of a source."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from tacl.config.data import SourceConfig
from tacl.errors import TaclError
from tacl.sources.pieces import Piece
from tacl.views.data import Amount, Extent

if TYPE_CHECKING:
    from tacl.sources.unlearnt import Unlearnt
    from tacl.store import ModelStore
    from tacl.store.ledger import Ledger

Event = Literal["written", "closed", "renamed"]
# Is told a name in the folder, whether that is a folder too, and what happened.
# The name "" means that the folder itself has gone, or that notifications were lost.
Listener = Callable[[str, bool, Event | None], None]


class Outdated(TaclError):
    """The source no longer holds the data that was listed for an update."""


class Notifier(Protocol):
    def listen(self, folder: str, owner: object, listener: Listener) -> bool: ...

    def forget(self, owner: object) -> None: ...


class Pace(NamedTuple):
    """The least pause between looks at a source: if it must be polled, and if a look only checks on notifications."""

    polling_s: float = 0.0
    quiet_s: float = 0.0


class Context(NamedTuple):
    """What the catalogs of one model share. Without a notifier they poll."""

    ledger: "Ledger"
    unlearnt: "Unlearnt"
    notifier: Notifier | None = None
    wake: Callable[[], None] = lambda: None


class Listed(NamedTuple):
    """How many files there are of some sort, and the first few with a reason."""

    files: int = 0
    first: dict[str, str] = {}

    def joined(self, other: "Listed") -> "Listed":
        return Listed(self.files + other.files, self.first | other.first)


class Report(NamedTuple):
    unfinished: Listed = Listed()
    unreadable: Listed = Listed()
    ignored: Listed = Listed()
    alerts: tuple[str, ...] = ()
    # The locations at which there is no file or folder. Each has an alert too.
    missing: tuple[str, ...] = ()


class Catalog(Protocol):
    """Follows a source, and keeps what was added to it and is not yet learnt in the context's `unlearnt`."""

    @property
    def failure(self) -> str:
        """Why the source could not be read at the last look, if so."""

    @property
    def replaced(self) -> Iterable[str]:
        """Paths whose content was overwritten while a request had it."""

    @property
    def scanned_s(self) -> float | None:
        """When it last saw all of the source. None until it has."""

    @property
    def due_s(self) -> float:
        """When `step` next has something to do."""

    @property
    def backlog_s(self) -> float:
        """When it will next look at data that it knows to have changed."""

    def step(self, now_s: float, pace: Pace) -> None:
        """Do a slice of what is due. It raises only what the store does."""

    def look_now(self) -> None: ...

    def touch(self, paths: Iterable[str]) -> None:
        """The ledger or an offer has changed for these."""

    def has(self, path: str) -> bool: ...

    def seal(self) -> None:
        """Its unlearnt pieces are about to be listed for an update, and must not change any more."""

    def obstacle(self, now_s: float) -> str:
        """Why what it has seen is not all that the source holds, if so."""

    def extent(self, since_s: float | None) -> Extent:
        """What the source holds now, from that time on."""

    def changed_since(self, earlier: Extent | None) -> Amount:
        """Nothing, if the source holds what it held then. None: no update has recorded what it held."""

    def snapshot(self, since_s: float | None) -> Iterator[Piece]:
        """The pieces that make up `extent`, in the order of their paths."""

    def report(self) -> Report: ...

    def close(self) -> None: ...


# Puts a file at a path: the one that it has kept under a key, or else the one that the function writes there.
Keeper = Callable[[str, Path, Callable[[Path], None]], None]


@dataclass(frozen=True)
class Fetch:
    into: Path
    store: "ModelStore"
    # Rows from before this time are left out.
    since_s: float | None = None
    # Whether remote files may stay where they are.
    urls: bool = False
    keep: Keeper = lambda key, path, write: write(path)


@dataclass
class Fetched:
    paths: list[str] = field(default_factory=list)
    # Raises Outdated if any of the files has changed since.
    check: Callable[[], None] = lambda: None
    # Whether another fetch would give the same rows in the same order. If not, the files are all that is in `into`.
    is_repeatable: bool = True


class Source(Protocol):
    config: SourceConfig

    def catalog(self, context: Context) -> Catalog: ...

    def fetch(self, pieces: Iterable[Piece], fetch: Fetch) -> Fetched:
        """As local files. The pieces of one path must follow each other. Raises Outdated."""

    def still_has(self, pieces: Iterable[Piece]) -> bool:
        """Whether pieces that were learnt once can be fetched again."""

    def inspect(self) -> Report:
        """A quick look, for `tacl doctor`. It needs no store."""
