"""An increment is the rows by which a table had grown when an update was requested. The store keeps their hashes."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np

from tacl.core.domain import Value
from tacl.sources import parquet
from tacl.sources.pieces import Piece, prefix_of
from tacl.sources.protocol import Fetch, Fetched, Outdated
from tacl.sources.tables.hashes import Hashes, Numbers, RowPicker
from tacl.sources.tables.rows import RowSource, Scan
from tacl.sources.tables.tracker import KnownRows
from tacl.store import records
from tacl.store.history import History


class Increment(Value, frozen=True):
    """The first line of an increment's file, as JSON. The hashes of `StoredIncrement` follow it, in that order."""

    number: int
    id: str
    written_s: float
    # All its rows lie after this cursor. None if they may lie anywhere in the table.
    after: str | None
    cursor: str
    added: int
    changed: int
    bytes: int
    # Why the changed rows may not be new.
    doubt: str = ""

    def pieces(self, source: str) -> Iterator[Piece]:
        for kind, rows in (("rows", self.added), ("changed", self.changed)):
            if rows:
                path, size = f"{prefix_of(source)}{kind}-{self.number:08}", self.bytes if kind == "rows" else rows
                yield Piece(path, 0, size, 0, rows, None, size, self.id, self.id + kind, "", self.written_s)


class StoredIncrement(NamedTuple):
    increment: Increment
    added: Hashes
    changed: Hashes
    gone: Numbers


class Increments:
    """One source's numbered increments. Each file is created exclusively, so two writers cannot disagree about one."""

    def __init__(self, store: History, source: str) -> None:
        self._store, self._folder = store, f"increments/{source.lower()}"

    def key(self, number: int) -> str:
        return f"{self._folder}/{number:08}"

    def read(self, number: int) -> StoredIncrement | None:
        try:
            with self._store.files.open(key := self.key(number)) as file:
                increment = records.decode(file.readline(), Increment, self._store.files.url(key))
                numbers = np.frombuffer(file.read(), "<u8")
        except FileNotFoundError:
            return None
        parts = np.split(numbers, np.cumsum([increment.added, increment.added, increment.changed, increment.changed]))
        return StoredIncrement(increment, Hashes(parts[0], parts[1]), Hashes(parts[2], parts[3]), parts[4])

    def write(self, stored: StoredIncrement) -> None:
        """Raises FileExistsError if another writer was first."""
        arrays = (*stored.added[:2], *stored.changed[:2], stored.gone)
        chunks = [records.encode(stored.increment), *(each.astype("<u8").tobytes() for each in arrays)]
        self._store.files.put(self.key(stored.increment.number), chunks, exclusive=True)

    def known_rows(self, count: int) -> KnownRows:
        """All rows of the first `count` increments."""
        found = [each for number in range(1, count + 1) if (each := self.read(number))]
        rows = Hashes.joined(part for each in found for part in (each.added, each.changed))
        return KnownRows(rows, np.concatenate([KnownRows().gone, *(each.gone for each in found)]))


def fetch_increments(rows: RowSource, source: str, pieces: Iterable[Piece], fetch: Fetch) -> Fetched:
    """Write the pieces' rows as Parquet files. A row that was deleted or changed since it was listed is left out."""
    increments, found, contents = Increments(fetch.store, source), [], []
    for piece in pieces:
        kind, _, number = piece.path.removeprefix(prefix_of(source)).partition("-")
        stored = increments.read(int(number)) if number.isdecimal() else None
        if stored is None or stored.increment.id != piece.fingerprint:
            raise Outdated(f"{piece.path} is no part of the table")
        found.append(stored.increment)
        contents.append((stored.added if kind == "rows" else stored.changed).contents)
    if not found:
        return Fetched()

    def write(scan: Scan) -> tuple[Fetched, RowPicker]:
        shutil.rmtree(fetch.into, ignore_errors=True)
        wanted = RowPicker(np.concatenate(contents))
        return Fetched(parquet.write_parts(_picked(scan, wanted), fetch.into), is_repeatable=False), wanted

    after = (
        min(found, key=lambda increment: increment.number).after
        if all(increment.after for increment in found)
        else None
    )
    with suppress(FileNotFoundError):
        if after and (scan := rows.after(after)):
            fetched, wanted = write(scan)
            if not wanted.left:
                return fetched
    return write(rows.everything())[0]


def _picked(scan: Scan, wanted: RowPicker) -> Iterator[Any]:
    """The wanted rows, as Arrow tables. The first table is yielded even if it is empty, for its schema."""
    has_schema = False
    with closing(scan.chunks):
        for chunk in scan.chunks:
            if (mask := wanted.pick(chunk.hashes.contents)).any() or not has_schema:
                yield chunk.table().filter(mask)
            if not wanted.left:
                return
            has_schema = True
