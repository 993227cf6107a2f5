"""What Delta and SQL have in common: rows that are read from a cursor on, or all of them."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tacl.sources.tables.hashes import Hashes


class Chunk(NamedTuple):
    hashes: Hashes
    bytes: int
    # Gives the rows as an Arrow table.
    table: Callable[[], Any]


@dataclass
class Scan:
    """`cursor` is where the next scan goes on, and is set once `chunks` is through. Close that if it is not."""

    chunks: Generator[Chunk, None, None]
    cursor: str = ""
    version: int | None = None


class Rows(Protocol):
    """Everything in it raises OSError or TaclError if the table cannot be read."""

    # Whether the table keeps a log of its changes. If not, `after` also gives rows from before the cursor, a row
    # may turn up behind the cursor, and only reading everything finds a change.
    has_log: bool
    poll_s: float

    def everything(self) -> Scan: ...

    def after(self, cursor: str) -> Scan | None:
        """None if more has happened since than that rows were added. FileNotFoundError from its chunks says so too."""

    def count_before(self, cursor: str) -> int:
        """The rows that `after` leaves out. Only for a table without a log."""

    def may_have_updated(self, cursor: str) -> bool:
        """Whether the table's log allows that rows were changed since, whatever their keys say."""
