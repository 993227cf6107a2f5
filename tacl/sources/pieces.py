"""A piece of data is a byte range of one file, with what it takes to know that file again."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tacl.views.data import Amount


class Range(NamedTuple):
    """Bytes from `start` up to `end`, and the rows that lie before each of those offsets."""

    start: int
    end: int
    rows_before: int
    rows_through: int


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """Whole rows of a file of lines, or all of any other file. A file whose rows cannot be counted has one."""

    # Relative to the source's root.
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
    # Of the file's first rows. It finds the file again after a rename, even if it has grown since.
    lead: str
    # The file's size and times when it was read. While they hold, it need not be read again.
    stamp: str
    written_s: float

    @property
    def rows(self) -> int:
        return self.rows_through - self.rows_before

    @property
    def range(self) -> Range:
        return Range(self.start, self.end, self.rows_before, self.rows_through)

    def cut(self, part: Range) -> "Piece":
        return replace(self, **part._asdict())

    def without(self, taken: Iterable[Range]) -> Iterator["Piece"]:
        """The parts of this piece, with at least a row each, that lie outside those ranges."""
        start, before = self.start, self.rows_before
        for other in sorted(taken):
            if other.start >= self.end:
                break
            if other.rows_before > before:
                yield self.cut(Range(start, other.start, before, other.rows_before))
            if other.end > start:
                start, before = other.end, other.rows_through
        if before < self.rows_through:
            yield self if start == self.start else self.cut(Range(start, self.end, before, self.rows_through))


def joined(ranges: Iterable[Range]) -> list[Range]:
    """The same rows, in as few ranges as can hold them."""
    result: list[Range] = []
    for part in sorted(ranges):
        if not result or part.rows_before > result[-1].rows_through:
            result.append(part)
        elif part.end > result[-1].end:
            result[-1] = result[-1]._replace(end=part.end, rows_through=part.rows_through)
    return result


class Tally:
    """Adds up pieces as they pass. Those of one file must follow each other."""

    def __init__(self) -> None:
        self._files = self._rows = self._bytes = 0
        self._path: str | None = None

    def passing(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self._files += piece.path != self._path
            self._path = piece.path
            self._rows += piece.rows
            self._bytes += piece.end - piece.start
            yield piece

    @property
    def amount(self) -> Amount:
        return Amount(self._files, self._rows, self._bytes)
