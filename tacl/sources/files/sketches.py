"""Finds the rows of known files in a new one, in whatever order they stand, from a few hashes of each file."""

import base64
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from tacl.store.scratch import Database

# A sketch samples a file by the smallest hashes of its rows, and of their first cells.
SAMPLED_ROWS, SAMPLED_KEYS = 128, 16
# All sampled rows of the latest files in the ledger are indexed. Of older files, only the first few are.
RECENT_FILES, OLD_FILE_ROWS = 1000, 16
# With more pairs of hashes to compare than this, a single match may well be a collision.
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
        rows = len(hashes) - min(len(hashes) // 2, SAMPLED_KEYS)
        return cls(total, tuple(hashes[:rows]), tuple(hashes[rows:]))

    def __str__(self) -> str:
        return base64.b64encode(np.array([self.total, *self.rows, *self.keys], "<u4").tobytes()).decode()

    @property
    def has_distinct_rows(self) -> bool:
        """False if the file's own rows often repeat. They would then be found in other files by chance."""
        return len(set(first := self.rows[:OLD_FILE_ROWS])) == len(first) > 0


class RowHashes:
    """The hashes of the rows, and of their first cells, that one read of a file has passed."""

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
        """The sketch, as text, of these rows together with the earlier rows whose sketch is `earlier`."""
        before, rows = Sketch.of(earlier), self.rows
        # Sums of plain CRCs agree too easily, so each is scrambled first.
        total = (before.total + int(((rows.astype(np.uint64) ** 2) >> np.uint64(16)).sum())) % 2**32
        keys = _smallest(np.concatenate(self._keys), before.keys, SAMPLED_KEYS)
        return str(Sketch(total, _smallest(rows, before.rows, SAMPLED_ROWS), keys))

    def continues(self, earlier: str) -> bool:
        """Whether these rows may be an edit of those of the earlier sketch: a sampled first cell is still there."""
        return not earlier or bool(np.isin(Sketch.of(earlier).keys, np.concatenate(self._keys)).any())


class SketchIndex:
    """The sampled rows of a source's files. It names a file by its lead, which no rename changes."""

    def __init__(self, database: Database, known: Iterable[tuple[str, str]]) -> None:
        """`known` has the leads and sketches of the ledger's files, the latest first."""
        self._db, self._largest = database, -1
        self.files = self.hashes = 0
        self._db.execute("CREATE TABLE sketches (hash, lead, PRIMARY KEY (hash, lead)) WITHOUT ROWID")
        for age, (lead, text) in enumerate(known):
            self.add(lead, text, SAMPLED_ROWS if age < RECENT_FILES else OLD_FILE_ROWS)

    def add(self, lead: str, text: str, most: int = SAMPLED_ROWS) -> None:
        if (sketch := Sketch.of(text)).has_distinct_rows:
            rows = [(each, lead) for each in sketch.rows[:most]]
            added = self._db.executemany("INSERT OR IGNORE INTO sketches VALUES (?, ?)", rows).rowcount
            self.files, self.hashes = self.files + (added == len(rows)), self.hashes + added
            self._largest = max(self._largest, rows[-1][0])

    def matches(self, rows: Hashes) -> Counter[str]:
        """By lead, how many of a file's indexed rows are among these. A single match may be left out as a collision."""
        wanted, found = np.unique(rows[rows <= self._largest]).tolist(), Counter[str]()
        for at in range(0, len(wanted), LOOKUPS):
            some = wanted[at : at + LOOKUPS]
            query = f"SELECT lead FROM sketches WHERE hash IN ({','.join('?' * len(some))})"
            found.update(lead for (lead,) in self._db.execute(query, some))
        fewest = 2 if len(wanted) * self.hashes > FEW_PAIRS else 1
        return Counter({lead: hits for lead, hits in found.items() if hits >= fewest})


def _smallest(hashes: Hashes, others: tuple[int, ...], count: int) -> tuple[int, ...]:
    few = np.partition(hashes, count)[:count] if len(hashes) > count else hashes
    return tuple(sorted([*few.tolist(), *others])[:count])
