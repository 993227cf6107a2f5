"""A table's rows in the order in which they were first asked for, kept in the store as their hashes."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np

from tacl.core.domain import Value
from tacl.sources import parquet
from tacl.sources.pieces import Piece, prefix_of
from tacl.sources.protocol import Fetch, Fetched, Outdated
from tacl.sources.tables.following import Past
from tacl.sources.tables.hashes import Hashes, Numbers, Wanted
from tacl.sources.tables.rows import Rows, Scan
from tacl.store import records
from tacl.store.history import History


class Portion(Value, frozen=True):
    """Its file has this as a line of JSON, and then the hashes that `Stored` has, in that order."""

    number: int
    id: str
    written_s: float
    # Its rows lie after this cursor. None: anywhere.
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


class Stored(NamedTuple):
    portion: Portion
    added: Hashes
    changed: Hashes
    gone: Numbers


class Portions:
    """Whoever creates the next one, exclusively, has decided which rows it has."""

    def __init__(self, store: History, source: str) -> None:
        self._store, self._folder = store, f"portions/{source.lower()}"

    def key(self, number: int) -> str:
        return f"{self._folder}/{number:08}"

    def read(self, number: int) -> Stored | None:
        try:
            with self._store.files.open(key := self.key(number)) as file:
                portion = records.decode(file.readline(), Portion, self._store.files.url(key))
                numbers = np.frombuffer(file.read(), "<u8")
        except FileNotFoundError:
            return None
        parts = np.split(numbers, np.cumsum([portion.added, portion.added, portion.changed, portion.changed]))
        return Stored(portion, Hashes(parts[0], parts[1]), Hashes(parts[2], parts[3]), parts[4])

    def write(self, stored: Stored) -> None:
        """Raises FileExistsError if another writer was first."""
        arrays = (*stored.added[:2], *stored.changed[:2], stored.gone)
        chunks = [records.encode(stored.portion), *(each.astype("<u8").tobytes() for each in arrays)]
        self._store.files.put(self.key(stored.portion.number), chunks, exclusive=True)

    def past(self, count: int) -> Past:
        found = [each for number in range(1, count + 1) if (each := self.read(number))]
        rows = Hashes.joined(part for each in found for part in (each.added, each.changed))
        return Past(rows, np.concatenate([Past().gone, *(each.gone for each in found)]))


def fetch_portions(rows: Rows, source: str, pieces: Iterable[Piece], fetch: Fetch) -> Fetched:
    """A row that has been deleted or changed since is left out."""
    portions, found, contents = Portions(fetch.store, source), [], []
    for piece in pieces:
        kind, _, number = piece.path.removeprefix(prefix_of(source)).partition("-")
        stored = portions.read(int(number)) if number.isdecimal() else None
        if stored is None or stored.portion.id != piece.fingerprint:
            raise Outdated(f"{piece.path} is no part of the table")
        found.append(stored.portion)
        contents.append((stored.added if kind == "rows" else stored.changed).contents)
    if not found:
        return Fetched()

    def write(scan: Scan) -> tuple[Fetched, Wanted]:
        shutil.rmtree(fetch.into, ignore_errors=True)
        wanted = Wanted(np.concatenate(contents))
        return Fetched(parquet.write_parts(_picked(scan, wanted), fetch.into), is_repeatable=False), wanted

    after = min(found, key=lambda portion: portion.number).after if all(portion.after for portion in found) else None
    with suppress(FileNotFoundError):
        if after and (scan := rows.after(after)):
            fetched, wanted = write(scan)
            if not wanted.left:
                return fetched
    return write(rows.everything())[0]


def _picked(scan: Scan, wanted: Wanted) -> Iterator[Any]:
    has_schema = False
    with closing(scan.chunks):
        for chunk in scan.chunks:
            if (mask := wanted.pick(chunk.hashes.contents)).any() or not has_schema:
                yield chunk.table().filter(mask)
            if not wanted.left:
                return
            has_schema = True
