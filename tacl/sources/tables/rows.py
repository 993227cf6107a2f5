"""What Delta and SQL have in common: a table's rows can be read in full, or from a cursor on."""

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
    """One read of a table. `cursor`, where the next read starts, is set once `chunks` is exhausted.

    A caller that stops early must close `chunks`.
    """

    chunks: Generator[Chunk, None, None]
    cursor: str = ""
    version: int | None = None


class RowSource(Protocol):
    """Every method raises OSError or TaclError if the table cannot be read."""

    # Whether the table keeps a log of its changes. If not, `after` also returns some rows from before the cursor, a
    # row may commit late with a lower cursor, and only a full read finds a changed row.
    has_log: bool
    poll_s: float

    def everything(self) -> Scan: ...

    def after(self, cursor: str) -> Scan | None:
        """The rows added since the cursor. None if rows were also changed or deleted, so that a full read is needed.

        FileNotFoundError from the scan's chunks means the same as None.
        """

    def count_before(self, cursor: str) -> int:
        """The number of rows that `after` leaves out. Only for a table without a log."""

    def may_have_updated(self, cursor: str) -> bool:
        """Whether the log shows a commit since the cursor that may have updated rows, even their keys."""
