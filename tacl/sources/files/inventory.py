"""An SQLite table of a source's files: what scans and reads have found of each, and when it is next checked."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from tacl.sources.files.tree import FileStat
from tacl.sources.pieces import Piece
from tacl.sources.protocol import FileEvent, FileSample
from tacl.store.scratch import decode_piece, encode_piece, scratch_database

_SCHEMA = """
-- A NULL stamp: not seen in the source. moved_s: when it last changed, on this machine's clock. event: its last
-- notification. why: why it is not complete, and waits_s: since when. complete: its rows at the last read that gave
-- any. scan: the last scan that saw it. The columns from `lead` on are set only while `complete` is up to date.
CREATE TABLE files (
    path PRIMARY KEY, size, stamp, written_s, changed_s, moved_s, event, waits_s, complete, why, unreadable, blocks,
    scan, due_s, lead, rows, mark, first_s, last_s
) WITHOUT ROWID;
-- Small files come first, so that they are already known when a large file repeats them.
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
_CHECKED = """
UPDATE files SET size = ?, stamp = ?, written_s = ?, changed_s = ?, moved_s = ?, waits_s = ?, complete = ?, why = ?,
    unreadable = ?, blocks = ?, scan = ?, due_s = ?, lead = ?, rows = ?, mark = ?, first_s = ?, last_s = ?
WHERE path = ?
"""
_BLOB_CHECKED = "UPDATE files SET due_s = NULL, complete = ? WHERE path = ?"
_CONTRIBUTED = "UPDATE files SET rows = ?, mark = ?, first_s = ?, last_s = ? WHERE path = ?"
# A file that a window cuts through is taken to have its rows spread evenly.
_TOTALS = """
SELECT total(rows), ifnull(sum(last_s >= ?1), 0), ifnull(sum(iif(last_s >= ?1, mark, 0)), 0),
    total(rows * iif(first_s >= ?1, 1, max(last_s - ?1, 0) / (last_s - first_s + 1e-9)))
FROM files WHERE rows IS NOT NULL
"""


class DueFile(msgspec.Struct, frozen=True, gc=False):
    """A file to check. `before` has all its rows as of the last check. The other fields are as in the schema."""

    path: str
    stat: FileStat | None
    moved_s: float | None
    event: FileEvent | None
    waits_s: float | None
    before: Piece | None

    @property
    def is_unread(self) -> bool:
        """Whether all that is known of it comes from a scan."""
        return self.before is None and self.event is None and self.waits_s is None


class Contribution(NamedTuple):
    """What a file adds to a source that is given whole: its rows, a hash of its content, and its span of time."""

    rows: int | None = None
    mark: int | None = None
    first_s: float | None = None
    last_s: float | None = None


NO_CONTRIBUTION = Contribution()


class FileProblem(NamedTuple):
    """Why a file is not complete. `blocks`: no update may start until it is."""

    why: str | None = None
    is_unreadable: bool = False
    blocks: bool = False


class Inventory:
    def __init__(self) -> None:
        self.database = self._db = scratch_database(_SCHEMA)
        self._scans = 0

    def know(self, files: Iterable[tuple[Piece, bool, Contribution]]) -> None:
        """Add the ledger's files. One with nothing left to learn is checked only if a scan finds it changed or gone."""
        rows = (
            (piece.path, piece.stamp, None, contribution.rows and encode_piece(piece), *contribution)
            if has_no_news and piece.stamp
            else (piece.path, None, 0, None, *Contribution())
            for piece, has_no_news, contribution in files
        )
        self._db.executemany(_KNOWN, rows)

    def begin_scan(self) -> int:
        self._scans += 1
        return self._scans

    def list_files(
        self, files: Iterable[tuple[str, FileStat]], scan: int, now_s: float, *, is_clock_trusted: bool
    ) -> None:
        """Record files that a scan has found, and make the new and changed ones due."""
        rows = [
            (
                path,
                stat.size,
                stat.stamp,
                stat.written_s,
                stat.changed_s,
                stat.changed_s if is_clock_trusted and stat.changed_s < now_s else now_s,
                scan,
            )
            for path, stat in files
        ]
        self._db.executemany(_LISTED, rows)

    def end_scan(self, under: str, scan: int) -> None:
        """Make the files in this folder due that the scan has not seen, as they may be deleted."""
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

    def due(self, now_s: float, most: int) -> list[DueFile]:
        return [
            DueFile(
                path,
                FileStat(size, stamp, written_s, changed_s) if stamp else None,
                moved_s,
                event,
                waits_s,
                last and decode_piece(last),
            )
            for path, size, stamp, written_s, changed_s, moved_s, event, waits_s, last in self._db.execute(
                _DUE, (now_s, most)
            )
        ]

    def keep(
        self, seen: DueFile, problem: FileProblem, due_s: float | None, lead: str | None, contribution: Contribution
    ) -> None:
        """Record the result of a check. With a `due_s`, the file is checked again then."""
        state = (seen.moved_s, seen.waits_s, seen.before and encode_piece(seen.before), *problem, self._scans, due_s)
        self._db.execute(
            _CHECKED, (*(astuple(seen.stat) if seen.stat else (None,) * 4), *state, lead, *contribution, seen.path)
        )

    def keep_blobs(self, pieces: list[Piece], contribution_of: Callable[[Piece], Contribution] | None) -> None:
        """Like `keep` for many unread files, which were found complete and just as the scan had listed them."""
        self._db.executemany(_BLOB_CHECKED, [(encode_piece(piece), piece.path) for piece in pieces])
        if contribution_of:
            self._db.executemany(_CONTRIBUTED, [(*contribution_of(piece), piece.path) for piece in pieces])

    def forget(self, path: str) -> bool:
        """Drop a file, and return whether it had ever been read."""
        last = self._db.execute("SELECT complete FROM files WHERE path = ?", (path,)).fetchone()
        self._db.execute("DELETE FROM files WHERE path = ?", (path,))
        return bool(last and last[0])

    def stat(self, path: str) -> FileStat | None:
        query = "SELECT size, stamp, written_s, changed_s FROM files WHERE path = ? AND stamp IS NOT NULL"
        return next((FileStat(*row) for row in self._db.execute(query, (path,))), None)

    def with_lead(self, lead: str) -> list[Piece]:
        """The largest few files with this lead."""
        query = "SELECT complete FROM files WHERE lead = ? ORDER BY size DESC LIMIT 8"
        return [decode_piece(last) for (last,) in self._db.execute(query, (lead,))]

    def problems(self, *, unreadable: bool) -> FileSample:
        where = "FROM files WHERE why IS NOT NULL AND unreadable = ?"
        count = self._db.execute(f"SELECT count(*) {where}", (unreadable,)).fetchone()[0]
        return (
            FileSample(count, dict(self._db.execute(f"SELECT path, why {where} LIMIT 5", (unreadable,))))
            if count
            else FileSample()
        )

    def blocker(self) -> tuple[str, str, float] | None:
        """A file that keeps updates from starting, with the reason and the time since which it has."""
        query = "SELECT path, why, ifnull(waits_s, moved_s) FROM files WHERE why IS NOT NULL AND blocks LIMIT 1"
        found: tuple[str, str, float] | None = self._db.execute(query).fetchone()
        return found

    def totals(self, since_s: float) -> tuple[int, int, int, int]:
        """All rows; and from `since_s` on, the number of files, the sum of their marks, and their rows."""
        all_rows, files, marks, rows = self._db.execute(_TOTALS, (since_s,)).fetchone()
        return int(all_rows), files, marks, math.ceil(rows)

    def current_pieces(self, since_s: float) -> Iterator[Piece]:
        query = "SELECT complete FROM files WHERE rows IS NOT NULL AND last_s >= ? ORDER BY path"
        return (decode_piece(last) for (last,) in self._db.execute(query, (since_s,)))

    def contribution(self, path: str) -> Contribution:
        query = "SELECT rows, mark, first_s, last_s FROM files WHERE path = ?"
        return Contribution(*self._db.execute(query, (path,)).fetchone() or ())
