"""A piece is a run of rows of one file or table, with the fingerprints that identify them later."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tacl.config.data import MAIN
from tacl.views.data import Amount


class RowRange(NamedTuple):
    """Bytes from `start` up to `end`, and the rows that lie before each of those offsets."""

    start: int
    end: int
    rows_before: int
    rows_through: int


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """Whole rows of a file of lines, or all of any other file. A file whose rows cannot be counted is one row.

    Offsets are in the file's content after decompression. A table's pieces have paths, but no files.
    """

    # The source's `prefix_of`, and then the path from the source's root.
    path: str
    start: int
    end: int
    rows_before: int
    rows_through: int
    # How many bytes the header takes. None: it is not a file of lines, and so cannot grow.
    header: int | None
    # `fingerprint` is of the file's first `checked` bytes.
    checked: int
    fingerprint: str
    # A digest of the file's header and first row. It finds the file after a rename, even if it has grown since.
    lead: str
    # The file's size and times when it was read. While they are unchanged, it need not be read again.
    stamp: str
    written_s: float
    # A sample of the hashes of the rows in those `checked` bytes: see `files/sketches.py`.
    sketch: str = ""
    # The earliest and the latest value in the column `time`, if a window goes by one.
    time: str = ""
    first_s: float | None = None
    last_s: float | None = None

    @property
    def rows(self) -> int:
        return self.rows_through - self.rows_before

    @property
    def range(self) -> RowRange:
        return RowRange(self.start, self.end, self.rows_before, self.rows_through)

    @property
    def whole(self) -> "Piece":
        """The piece that has all of the file's rows up to this one's last."""
        return self.cut(RowRange(self.header or 0, self.end, 0, self.rows_through)) if self.rows_before else self

    def cut(self, part: RowRange) -> "Piece":
        return replace(self, **part._asdict())

    def without(self, taken: Iterable[RowRange]) -> Iterator["Piece"]:
        """The parts of this piece, with at least a row each, that lie outside those ranges."""
        start, before = self.start, self.rows_before
        for other in sorted(taken):
            if other.rows_before >= self.rows_through:
                break
            if other.rows_before > before:
                yield self.cut(RowRange(start, other.start, before, other.rows_before))
            if other.rows_through > before:
                start, before = other.end, other.rows_through
        if before < self.rows_through:
            yield self if before == self.rows_before else self.cut(RowRange(start, self.end, before, self.rows_through))


def prefix_of(source: str) -> str:
    """How the paths of a source's pieces begin. No file in the model's own `data` can have such a path."""
    return "" if source == MAIN else f"../{source}/"


def source_of(path: str) -> str:
    """The name of the source of a path. Content that was overwritten has "/NUMBER/" before its last path."""
    path = path.split("/", 2)[2] if path.startswith("/") else path
    return path.split("/", 2)[1] if path.startswith("../") else MAIN


def joined(ranges: Iterable[RowRange]) -> list[RowRange]:
    """The same rows, in as few ranges as possible."""
    result: list[RowRange] = []
    for part in sorted(ranges):
        if not result or part.rows_before > result[-1].rows_through:
            result.append(part)
        elif part.rows_through > result[-1].rows_through:
            result[-1] = result[-1]._replace(end=part.end, rows_through=part.rows_through)
    return result


class PieceCounter:
    """Adds up pieces as they are iterated. The pieces of one file must be consecutive."""

    def __init__(self) -> None:
        self._files = self._rows = self._bytes = 0
        self._path: str | None = None

    def count_each(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self._files += piece.path != self._path
            self._path = piece.path
            self._rows += piece.rows
            self._bytes += piece.end - piece.start
            yield piece

    @property
    def amount(self) -> Amount:
        return Amount(self._files, self._rows, self._bytes)
