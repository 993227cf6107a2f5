"""Finds the rows of known files in a new one, in whatever order they stand, from a few hashes of each file."""

import base64
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from tacl.store.scratch import Database

# A sketch has a file's smallest hashes. This share of them in another file means that the two share rows.
KEPT, TELLING = 16, 3 / 8
# With more pairs of hashes to compare than this, one match may well be chance.
FEW_PAIRS = 400_000
LOOKUPS = 500

Hashes = NDArray[np.uint32]


class Sketch(NamedTuple):
    """The sum of the hashes of all rows, the smallest of those hashes, and the smallest of the rows' first cells'."""

    total: int
    rows: tuple[int, ...]
    keys: tuple[int, ...]

    @classmethod
    def of(cls, text: str) -> "Sketch":
        total, *hashes = np.frombuffer(base64.b64decode(text), "<u4").tolist() or [0]
        return cls(total, tuple(hashes[: len(hashes) // 2]), tuple(hashes[len(hashes) // 2 :]))

    def __str__(self) -> str:
        return base64.b64encode(np.array([self.total, *self.rows, *self.keys], "<u4").tobytes()).decode()

    @property
    def is_telling(self) -> bool:
        """Rows that come twice in one file come in other files by chance."""
        return len(set(self.rows)) == len(self.rows) > 0


class RowHashes:
    """Of the rows that one reading of a file has passed."""

    def __init__(self) -> None:
        self._rows: list[Hashes] = [np.empty(0, np.uint32)]
        self._keys: list[Hashes] = [np.empty(0, np.uint32)]

    def add(self, rows: list[bytes], delimiter: bytes) -> None:
        rows = [row.rstrip() for row in rows]
        self._rows.append(np.fromiter(map(crc32, rows), np.uint32, len(rows)))
        keys = (crc32(row.partition(delimiter)[0]) for row in rows)
        self._keys.append(np.fromiter(keys, np.uint32, len(rows)) if delimiter else self._rows[-1])

    @property
    def rows(self) -> Hashes:
        return np.concatenate(self._rows)

    def sketch(self, earlier: str) -> str:
        """Of these rows, and those before them that `earlier` stands for."""
        before, rows = Sketch.of(earlier), self.rows
        # Sums of plain CRCs agree too easily, so each is scrambled first.
        total = (before.total + int(((rows.astype(np.uint64) ** 2) >> np.uint64(16)).sum())) % 2**32
        return str(Sketch(total, _smallest(rows, before.rows), _smallest(np.concatenate(self._keys), before.keys)))

    def continues(self, earlier: str) -> bool:
        """Whether they may be an edit of the rows of that sketch: any row, or any row's first cell, is still there."""
        return not earlier or bool(np.isin(Sketch.of(earlier).keys, np.concatenate(self._keys)).any())


class Index:
    """The sketches of a source's files. It names a file by its lead, which no rename changes."""

    def __init__(self, database: Database) -> None:
        self._db, self._largest, self._size = database, -1, 0
        self._db.execute("CREATE TABLE sketches (hash, lead, PRIMARY KEY (hash, lead)) WITHOUT ROWID")

    def add(self, sketches: Iterable[tuple[str, str]]) -> None:
        for lead, text in sketches:
            if (sketch := Sketch.of(text)).is_telling:
                self._db.executemany(
                    "INSERT OR IGNORE INTO sketches VALUES (?, ?)", ((each, lead) for each in sketch.rows)
                )
                self._size += len(sketch.rows)
                self._largest = max(self._largest, *sketch.rows)

    def leads_in(self, rows: Hashes) -> list[str]:
        """Those with more of their hashes among these than chance gives, the likeliest first."""
        wanted, found = np.unique(rows[rows <= self._largest]).tolist(), Counter[str]()
        for at in range(0, len(wanted), LOOKUPS):
            some = wanted[at : at + LOOKUPS]
            query = f"SELECT lead FROM sketches WHERE hash IN ({','.join('?' * len(some))})"
            found.update(lead for (lead,) in self._db.execute(query, some))
        return [lead for lead, hits in found.most_common() if hits > (len(wanted) * self._size > FEW_PAIRS)]


def _smallest(hashes: Hashes, others: tuple[int, ...]) -> tuple[int, ...]:
    few = np.partition(hashes, KEPT)[:KEPT] if len(hashes) > KEPT else hashes
    return tuple(sorted([*few.tolist(), *others])[:KEPT])
