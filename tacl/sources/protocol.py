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

FileEvent = Literal["written", "closed", "renamed"]
# Is called with a name in the watched folder, whether that name is a folder, and the event.
# The name "" means that the folder itself has gone, or that notifications were lost.
Listener = Callable[[str, bool, FileEvent | None], None]


class Outdated(TaclError):
    """The source no longer holds the data that was listed for an update."""


class Notifier(Protocol):
    """Passes on the kernel's notifications of changes in local folders."""

    def listen(self, folder: str, owner: object, listener: Listener) -> bool: ...

    def forget(self, owner: object) -> None: ...


class PollPauses(NamedTuple):
    """The shortest pause between two checks of a source: without notifications, and with them."""

    polling_s: float = 0.0
    notified_s: float = 0.0


class CatalogContext(NamedTuple):
    """What the catalogs of one model share. Without a notifier they poll."""

    ledger: "Ledger"
    unlearnt: "Unlearnt"
    notifier: Notifier | None = None
    wake: Callable[[], None] = lambda: None


class FileSample(NamedTuple):
    """A count of files, and the first few of their paths, each with the reason why it is listed."""

    files: int = 0
    first: dict[str, str] = {}

    def joined(self, other: "FileSample") -> "FileSample":
        return FileSample(self.files + other.files, self.first | other.first)


class SourceReport(NamedTuple):
    """What a person should know about a source: files that are not being learnt, and alerts."""

    unfinished: FileSample = FileSample()
    unreadable: FileSample = FileSample()
    ignored: FileSample = FileSample()
    alerts: tuple[str, ...] = ()
    # The locations at which there is no file or folder. Each has an alert too.
    missing: tuple[str, ...] = ()


class Catalog(Protocol):
    """Tracks one source's data. It keeps the pieces that are new and not yet learnt in the context's `unlearnt`."""

    @property
    def failure(self) -> str:
        """Why the last check of the source failed. Empty if it succeeded."""

    @property
    def replaced(self) -> Iterable[str]:
        """The paths whose content was overwritten while it was in an open request."""

    @property
    def scanned_s(self) -> float | None:
        """When the last full scan of the source ended. None before the first."""

    @property
    def due_s(self) -> float:
        """When `step` next has work to do, routine polling included."""

    @property
    def backlog_s(self) -> float:
        """When `step` will next read data that is known to have changed. Infinite if there is none."""

    def step(self, now_s: float, pace: PollPauses) -> None:
        """Do a bounded part of the work that is due. Errors of the store are raised; the source's go to `failure`."""

    def look_now(self) -> None:
        """Make the next `step` check the source, whenever it was due."""

    def touch(self, paths: Iterable[str]) -> None:
        """Check these paths again, because the ledger or an offer has changed for them."""

    def has(self, path: str) -> bool:
        """Whether the source still has this file."""

    def seal(self) -> None:
        """Fix the unlearnt pieces as they are, because they are about to be listed for an update."""

    def obstacle(self, now_s: float) -> str:
        """What an update must wait for before the catalog shows all of the source's data. Empty if nothing."""

    def extent(self, since_s: float | None) -> Extent:
        """The size and digest of the source's current data. With `since_s`, only of the rows from that time on."""

    def changed_since(self, earlier: Extent | None) -> Amount:
        """How much the data differs from an earlier extent. Pass None if no update has recorded one."""

    def snapshot(self, since_s: float | None) -> Iterator[Piece]:
        """The pieces that make up `extent`, in the order of their paths."""

    def report(self) -> SourceReport: ...

    def close(self) -> None: ...


# A cache. It takes a key, a path and a function that writes the file, which it calls only on a miss.
FileCache = Callable[[str, Path, Callable[[Path], None]], None]


@dataclass(frozen=True)
class Fetch:
    """How to fetch a source's pieces: `into` is the local folder for the files."""

    into: Path
    store: "ModelStore"
    # Rows from before this time are left out.
    since_s: float | None = None
    # Whether remote files may stay where they are.
    urls: bool = False
    keep: FileCache = lambda key, path, write: write(path)


@dataclass
class Fetched:
    """The files that a trainer gets from one source."""

    paths: list[str] = field(default_factory=list)
    # Raises Outdated if any of the files has changed since.
    check: Callable[[], None] = lambda: None
    # Whether another fetch would give the same rows in the same order. If not, `into` holds just these files.
    is_repeatable: bool = True


class Source(Protocol):
    """Files, a Delta table or an SQL table, from which a model gets data."""

    config: SourceConfig

    def catalog(self, context: CatalogContext) -> Catalog: ...

    def fetch(self, pieces: Iterable[Piece], fetch: Fetch) -> Fetched:
        """Make the pieces local files, or raise Outdated. The pieces of one path must be consecutive."""

    def still_has(self, pieces: Iterable[Piece]) -> bool:
        """Whether pieces that were learnt once can be fetched again."""

    def inspect(self) -> SourceReport:
        """A quick check for `tacl doctor`, which needs no store."""
