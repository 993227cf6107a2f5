"""The files that scans and notifications have found, each with what was last read of it and when it is due again."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from tacl.sources.files.tree import Stat
from tacl.sources.pieces import Piece
from tacl.sources.protocol import FileEvent, FileSample
from tacl.store.scratch import scratch_database

_SCHEMA = """
-- No stamp: not seen in the source. moved_s: when it last changed, on this clock. waits_s: since when `why` holds.
-- complete: the last reading that gave rows. The columns from `lead` on are set only while that reading holds.
CREATE TABLE files (
    path PRIMARY KEY, size, stamp, written_s, changed_s, moved_s, event, waits_s, complete, why, unreadable, blocks,
    scan, due_s, lead, rows, mark, first_s, last_s
) WITHOUT ROWID;
-- Small files come first, so that a large one is known to repeat them.
CREATE INDEX by_due ON files (due_s, size >> 20, path) WHERE due_s IS NOT NULL;
CREATE INDEX by_lead ON files (lead, size) WHERE lead IS NOT NULL;
CREATE INDEX troubled ON files (unreadable) WHERE why IS NOT NULL
"""
_KNOWN = """
INSERT INTO files (path, stamp, scan, due_s, complete, rows, mark, first_s, last_s) VALUES (?, ?, 0, ?, ?, ?, ?, ?, ?)
"""
_LISTED = """
INSERT INTO files (path, size, stamp, written_s, changed_s, moved_s, scan, due_s) VALUES (?, ?, ?, ?, ?, ?, ?, 0)
ON CONFLICT (path) DO UPDATE SET scan = ?7, size = ?2, stamp = ?3, written_s = ?4, changed_s = ?5,
    moved_s = iif(stamp IS ?3, ifnull(moved_s, ?6), ?6), due_s = iif(stamp IS ?3, due_s, 0)
"""
_TOUCHED = """
INSERT INTO files (path, scan, due_s, event) VALUES (?, ?, ?, ?)
ON CONFLICT (path) DO UPDATE SET due_s = min(ifnull(due_s, ?3), ?3), event = ifnull(?4, event)
"""
_DUE = """
SELECT path, size, stamp, written_s, changed_s, moved_s, event, waits_s, complete FROM files
WHERE due_s <= ? ORDER BY due_s, size >> 20, path LIMIT ?
"""
_LOOKED = """
UPDATE files SET size = ?, stamp = ?, written_s = ?, changed_s = ?, moved_s = ?, waits_s = ?, complete = ?, why = ?,
    unreadable = ?, blocks = ?, scan = ?, due_s = ?, lead = ?, rows = ?, mark = ?, first_s = ?, last_s = ?
WHERE path = ?
"""
# A file that a window cuts through is taken to have its rows spread evenly.
_TOTALS = """
SELECT total(rows), ifnull(sum(last_s >= ?1), 0), ifnull(sum(iif(last_s >= ?1, mark, 0)), 0),
    total(rows * iif(first_s >= ?1, 1, max(last_s - ?1, 0) / (last_s - first_s + 1e-9)))
FROM files WHERE rows IS NOT NULL
"""
_encode, _piece_of = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Piece).decode


class Due(NamedTuple):
    path: str
    stat: Stat | None
    moved_s: float | None
    event: FileEvent | None
    waits_s: float | None
    before: Piece | None


class Holding(NamedTuple):
    """What a file adds to a source that is given whole. `mark` is a number that stands for its content."""

    rows: int | None = None
    mark: int | None = None
    first_s: float | None = None
    last_s: float | None = None


class Trouble(NamedTuple):
    """`blocks`: the source is not whole without the file."""

    why: str | None = None
    is_unreadable: bool = False
    blocks: bool = False


class Inventory:
    def __init__(self) -> None:
        self.database = self._db = scratch_database(_SCHEMA)
        self._scans = 0

    def know(self, files: Iterable[tuple[Piece, bool, Holding]]) -> None:
        """Files from the ledger. One with no news is looked at only if a scan finds it changed, or misses it."""
        rows = (
            (piece.path, piece.stamp, None, holding.rows and _encode(piece), *holding)
            if has_no_news and piece.stamp
            else (piece.path, None, 0, None, *Holding())
            for piece, has_no_news, holding in files
        )
        self._db.executemany(_KNOWN, rows)

    def begin_scan(self) -> int:
        self._scans += 1
        return self._scans

    def list_files(self, files: Iterable[tuple[str, Stat, float]], scan: int) -> None:
        self._db.executemany(_LISTED, ((path, *stat, moved_s, scan) for path, stat, moved_s in files))

    def end_scan(self, under: str, scan: int) -> None:
        missing = "UPDATE files SET stamp = NULL, due_s = 0 WHERE path >= ? AND path < ? AND scan < ?"
        self._db.execute(missing, (under, under + "\U0010ffff", scan))

    def touch(self, paths: Iterable[str], due_s: float, event: FileEvent | None) -> None:
        self._db.executemany(_TOUCHED, ((path, self._scans, due_s, event) for path in paths))

    def touch_waiting(self) -> None:
        self._db.execute("UPDATE files SET due_s = 0 WHERE why IS NOT NULL")

    def postpone(self, path: str, due_s: float) -> None:
        self._db.execute("UPDATE files SET due_s = ? WHERE path = ?", (due_s, path))

    @property
    def due_s(self) -> float:
        found = self._db.execute("SELECT min(due_s) FROM files WHERE due_s IS NOT NULL").fetchone()[0]
        return math.inf if found is None else float(found)

    def due(self, now_s: float, most: int) -> list[Due]:
        return [
            Due(
                path,
                Stat(size, stamp, written_s, changed_s) if stamp else None,
                moved_s,
                event,
                waits_s,
                last and _piece_of(last),
            )
            for path, size, stamp, written_s, changed_s, moved_s, event, waits_s, last in self._db.execute(
                _DUE, (now_s, most)
            )
        ]

    def keep(self, seen: Due, trouble: Trouble, due_s: float | None, lead: str | None, holding: Holding) -> None:
        state = (seen.moved_s, seen.waits_s, seen.before and _encode(seen.before), *trouble, self._scans, due_s)
        self._db.execute(_LOOKED, (*(seen.stat or (None,) * 4), *state, lead, *holding, seen.path))

    def forget(self, path: str) -> bool:
        """Say whether it had been read."""
        last = self._db.execute("SELECT complete FROM files WHERE path = ?", (path,)).fetchone()
        self._db.execute("DELETE FROM files WHERE path = ?", (path,))
        return bool(last and last[0])

    def stat(self, path: str) -> Stat | None:
        query = "SELECT size, stamp, written_s, changed_s FROM files WHERE path = ? AND stamp IS NOT NULL"
        return next((Stat(*row) for row in self._db.execute(query, (path,))), None)

    def with_lead(self, lead: str) -> list[Piece]:
        """The largest few."""
        query = "SELECT complete FROM files WHERE lead = ? ORDER BY size DESC LIMIT 8"
        return [_piece_of(last) for (last,) in self._db.execute(query, (lead,))]

    def troubles(self, *, unreadable: bool) -> FileSample:
        where = "FROM files WHERE why IS NOT NULL AND unreadable = ?"
        count = self._db.execute(f"SELECT count(*) {where}", (unreadable,)).fetchone()[0]
        return (
            FileSample(count, dict(self._db.execute(f"SELECT path, why {where} LIMIT 5", (unreadable,))))
            if count
            else FileSample()
        )

    def blocker(self) -> tuple[str, str, float] | None:
        """A file that blocks, with why and since when."""
        query = "SELECT path, why, ifnull(waits_s, moved_s) FROM files WHERE why IS NOT NULL AND blocks LIMIT 1"
        found: tuple[str, str, float] | None = self._db.execute(query).fetchone()
        return found

    def totals(self, since_s: float) -> tuple[int, int, int, int]:
        """All rows; and from that time on the files, the sum of their marks, and the rows."""
        all_rows, files, marks, rows = self._db.execute(_TOTALS, (since_s,)).fetchone()
        return int(all_rows), files, marks, math.ceil(rows)

    def holdings(self, since_s: float) -> Iterator[Piece]:
        query = "SELECT complete FROM files WHERE rows IS NOT NULL AND last_s >= ? ORDER BY path"
        return (_piece_of(last) for (last,) in self._db.execute(query, (since_s,)))

    def holding(self, path: str) -> Holding:
        query = "SELECT rows, mark, first_s, last_s FROM files WHERE path = ?"
        return Holding(*self._db.execute(query, (path,)).fetchone() or ())
