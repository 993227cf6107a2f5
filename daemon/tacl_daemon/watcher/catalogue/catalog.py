"""Every file in a model's source, looked at again whenever it or the ledger may have changed."""

import math
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import msgspec

from tacl.config.model import ModelConfig
from tacl.errors import TaclError
from tacl.sources.pieces import Piece, Range
from tacl.sources.reader import Event, Reader, Reading, Sighting
from tacl.sources.source import Source, Stat
from tacl.store.history import Overtaken
from tacl.store.ledger import Ledger
from tacl.store.records import Moved
from tacl.store.scratch import scratch_database
from tacl_daemon.watcher.catalogue.compaction import Compactions
from tacl_daemon.watcher.catalogue.identity import Identity
from tacl_daemon.watcher.catalogue.unlearnt import UNREQUESTED, Unlearnt

# Work comes in slices of at most this many files or seconds, so that a large source holds nothing else up.
SLICE_FILES, SLICE_S = 5000, 2.0
RETRY_UNREADABLE_S = 30.0
# A clock that gains this much at once has been set, and that time has not passed for any writer.
LEAP_S = 2.0

_SCHEMA = """
-- No stamp: not seen in the source. moved_s: when it last changed, on this clock. waits_s: since when `why` holds.
CREATE TABLE files (
    path PRIMARY KEY, size, stamp, written_s, changed_s, moved_s, event, waits_s, complete, why, unreadable, scan, due_s
) WITHOUT ROWID;
CREATE INDEX by_due ON files (due_s, path) WHERE due_s IS NOT NULL;
CREATE INDEX troubled ON files (unreadable) WHERE why IS NOT NULL
"""
# A file that the ledger has whole is looked at only if a scan finds it changed, or does not find it.
_KNOWN = "INSERT INTO files (path, size, stamp, scan, due_s) VALUES (?1, ?2, ?3, 0, iif(?3 IS NULL, 0, NULL))"
_LISTED = """
INSERT INTO files (path, size, stamp, written_s, changed_s, moved_s, scan, due_s) VALUES (?, ?, ?, ?, ?, ?, ?, 0)
ON CONFLICT (path) DO UPDATE SET scan = ?7, size = ?2, stamp = ?3, written_s = ?4, changed_s = ?5,
    moved_s = iif(stamp IS ?3, ifnull(moved_s, ?6), ?6), due_s = iif(stamp IS ?3 AND size = ?2, due_s, 0)
"""
_TOUCHED = """
INSERT INTO files (path, scan, due_s, event) VALUES (?, ?, ?, ?)
ON CONFLICT (path) DO UPDATE SET due_s = min(ifnull(due_s, ?3), ?3), event = ifnull(?4, event)
"""
_DUE = """
SELECT path, size, stamp, written_s, changed_s, moved_s, event, waits_s, complete FROM files
WHERE due_s <= ? ORDER BY due_s, path LIMIT ?
"""
_LOOKED = """
UPDATE files SET size = ?, stamp = ?, written_s = ?, changed_s = ?, moved_s = ?, waits_s = ?, complete = ?, why = ?,
    unreadable = ?, scan = ?, due_s = ? WHERE path = ?
"""
_piece_of = msgspec.msgpack.Decoder(Piece).decode


class _Look(NamedTuple):
    path: str
    stat: Stat | None
    moved_s: float
    waits_s: float
    before: Piece | None
    reading: Reading
    unreadable: bool = False
    agrees: bool = True


class Catalog:
    """Keeps `unlearnt` up to date, through `scan`, `touch` and then `examine`. Its caller refreshes the ledger."""

    def __init__(self, ledger: Ledger, model: ModelConfig, store: str) -> None:
        self.ledger, self.model, self._store = ledger, model, store
        self.locate()
        self.unlearnt = Unlearnt()
        # Offers that have failed, and those of them in which a file has changed since.
        self.resting: set[str] = set()
        self.mended: set[str] = set()
        self.scanned_s: float | None = None
        self._db = scratch_database(_SCHEMA)
        self._scans = 0
        self._unlisted: dict[str, str] = {}
        self._compactions = Compactions(ledger, self._stat)
        self._lost: dict[int, bool] = {}
        self._ahead_s, self._leapt_s = time.time() - time.monotonic(), -math.inf
        self._db.executemany(_KNOWN, ledger.files())

    def locate(self) -> None:
        """What was not there before may be a file now, or a folder."""
        assert self.model.data is not None
        self.source = Source(str(self.model.data), marker=self.model.marker, store=self._store)

    def touch(self, paths: Iterable[str], due_s: float = 0.0, event: Event | None = None) -> None:
        """Have these paths looked at."""
        wanted = (path for path in paths if not path.startswith("/") and self._can_name(path))
        self._db.executemany(_TOUCHED, ((path, self._scans, due_s, event) for path in wanted))

    def touch_waiting(self) -> None:
        self._db.execute("UPDATE files SET due_s = 0 WHERE why IS NOT NULL")

    def scan(self, under: str = "", on_folder: Callable[[str], None] = lambda folder: None) -> Iterator[None]:
        """List the source or a folder in it, a slice at each step."""
        if not under:
            self._unlisted = {}
        self._scans += 1
        scan, is_near = self._scans, self.source.is_near
        found = (
            each
            for each in self.source.scan(under, on_error=self._cannot_list, on_folder=on_folder)
            if self._can_name(each[0])
        )
        while files := list(islice(found, SLICE_FILES)):
            now_s = time.time()
            # Another machine's clock is trusted only for files that were there from the start.
            trusted = is_near or self.scanned_s is None
            rows = ((path, *stat, min(stat.changed_s, now_s) if trusted else now_s, scan) for path, stat in files)
            self._db.executemany(_LISTED, rows)
            yield
        bounds = (under + "/", under + "0") if under else ("", "\U0010ffff")
        missing = "UPDATE files SET stamp = NULL, due_s = 0 WHERE path >= ? AND path < ? AND scan < ?"
        self._db.execute(missing, (*bounds, scan))
        if not under:
            self.scanned_s = time.time()

    @property
    def due_s(self) -> float:
        """When `examine` next has something to do."""
        found = self._db.execute("SELECT min(due_s) FROM files WHERE due_s IS NOT NULL").fetchone()[0]
        return math.inf if found is None or self.scanned_s is None else float(found)

    def troubles(self, *, unreadable: bool) -> tuple[int, dict[str, str]]:
        """How many files are unreadable, or else unfinished, and why the first few are."""
        where = "FROM files WHERE why IS NOT NULL AND unreadable = ?"
        others = self._unlisted if unreadable else {}
        count = self._db.execute(f"SELECT count(*) {where}", (unreadable,)).fetchone()[0] + len(others)
        first = [*islice(others.items(), 5), *self._db.execute(f"SELECT path, why {where} LIMIT 5", (unreadable,))]
        return count, dict(first[:5])

    def has_lost(self, hold: int) -> bool:
        """Whether all of a hold's files are deleted. It stays in the ledger, in case they come back."""
        if self.scanned_s is not None and hold not in self._lost:
            query = "SELECT 1 FROM files WHERE path = ? AND stamp IS NOT NULL"
            found = (self._db.execute(query, (piece.path,)).fetchone() for piece in self.ledger.held(hold))
            self._lost[hold] = not any(found)
        return self._lost.get(hold, False)

    def examine(self, now_s: float) -> None:
        """Look at a slice of the files that are due."""
        if self.scanned_s is None:
            return
        ahead_s = time.time() - time.monotonic()
        if ahead_s > self._ahead_s + LEAP_S:
            self._leapt_s = now_s
        self._ahead_s, self._leapt_s = ahead_s, min(self._leapt_s, now_s)
        self._lost.clear()
        reader = Reader(self.source, self.model)
        identity = Identity(self.ledger, self.source, self._stat)
        looks, stop_s = [], time.monotonic() + SLICE_S
        for row in self._db.execute(_DUE, (now_s, SLICE_FILES)).fetchall():
            looks.append(self._look(reader, identity, now_s, *row))
            if time.monotonic() > stop_s:
                break
        emptied = {self._forget(look, now_s) for look in looks if look.stat is None and not look.unreadable}
        for folder in emptied - {None}:
            self.touch(self.unlearnt.tables_in(posixpath.join(folder or "", "")))
        looks = [look for look in looks if look.stat is not None or look.unreadable]
        try:
            self._identify(identity, looks, now_s)
        except (Overtaken, FileNotFoundError):
            return  # They are still due.
        for look in looks:
            self._keep(look, now_s)

    def _identify(self, identity: Identity, looks: list[_Look], now_s: float) -> None:
        """Record which of the files are not new, but renamed, rewritten or compacted."""
        policy = self.model.rewritten or "hold"
        complete = [piece for look in looks if (piece := look.reading.complete)]
        if strange := {look.path: look.stat for look in looks if look.stat and not look.agrees}:
            joined = self._compactions.among(complete, now_s, renames_known=False) if policy != "relearn" else []
            identity.set_aside(joined, "compacted", policy, Moved())
            for piece in joined:
                strange.pop(piece.path, None)
            identity.mend([(piece, strange[piece.path]) for piece in complete if piece.path in strange], policy)
        identity.set_aside(self._compactions.among(complete, now_s, renames_known=True), "compacted", policy, Moved())

    def _look(
        self,
        reader: Reader,
        identity: Identity,
        now_s: float,
        path: str,
        size: int,
        stamp: str | None,
        written_s: float,
        changed_s: float,
        moved_s: float,
        event: Event | None,
        waits_s: float | None,
        complete: bytes | None,
    ) -> _Look:
        stat = Stat(size, stamp, written_s, changed_s) if stamp else None
        before = _piece_of(complete) if complete else self.ledger.furthest(path)
        if before and before.rows_before:
            before = before.cut(Range(before.header or 0, before.end, 0, before.rows_through))
        waits_s = now_s if waits_s is None else waits_s
        try:
            if self.source.is_local:
                stat = self.source.stat(path) if stamp or self.source.wants(path) else None
            if stat is None:
                return _Look(path, None, now_s, waits_s, before, Reading(None))
            if stat.stamp != stamp:
                moved_s = min(stat.changed_s, now_s) if self.source.is_near else now_s
            still_s, waited_s = (max(now_s - max(since_s, self._leapt_s), 0.0) for since_s in (moved_s, waits_s))
            reading = reader.read(Sighting(path, stat, still_s, max(waited_s, still_s), event), before)
            agrees = reading.complete is None or identity.agrees(reading.complete, stat)
        except FileNotFoundError:
            return _Look(path, None, now_s, waits_s, before, Reading(None))
        except (OSError, TaclError) as error:
            why = getattr(error, "strerror", None) or str(error)
            return _Look(path, stat, moved_s or now_s, waits_s, before, Reading(None, why, RETRY_UNREADABLE_S), True)
        return _Look(path, stat, moved_s, waits_s, before, reading, agrees=agrees)

    def _forget(self, look: _Look, now_s: float) -> str | None:
        """Return the file's folder if a new table there may now turn out to be a compaction."""
        self._db.execute("DELETE FROM files WHERE path = ?", (look.path,))
        self._account(look, now_s)
        if look.before is None or look.before.rows_through < 2:
            return None
        self._compactions.deleted(look.before, now_s)
        return posixpath.dirname(look.path)

    def _keep(self, look: _Look, now_s: float) -> None:
        complete, why, again_s = look.reading
        try:
            self._account(look, now_s)
        except OSError:
            again_s = 1.0
        last = complete or look.before
        due_s = now_s + max(again_s, 0.01) if again_s < math.inf else None
        # Each row that is passed on from a growing file starts its wait afresh.
        waits_s = look.waits_s if why and (complete is None or complete == look.before) else None
        state = (waits_s, last and msgspec.msgpack.encode(last), why or None, look.unreadable, self._scans, due_s)
        self._db.execute(_LOOKED, (*(look.stat or (None,) * 4), look.moved_s, *state, look.path))

    def _account(self, look: _Look, now_s: float) -> None:
        """Unrequested is what is complete, less what the ledger or an offer has."""
        path, complete = look.path, look.reading.complete
        old = self.unlearnt.of_file(path)
        if not old and not complete:
            return
        taken, owner = self.ledger.taken(path), UNREQUESTED
        offered = [(part, offer, s) for piece, offer, s in old if offer != UNREQUESTED for part in piece.without(taken)]
        new: list[tuple[Piece, str, float]] = []
        for piece, offer, since_s in offered:
            is_gone = look.stat is None or look.unreadable
            if not is_gone and (not complete or self.source.contains(piece, path, look.stat)):
                new.append((piece, offer, since_s))
            elif offer in self.resting:
                self.mended.add(owner := offer)
            else:  # Whether the old content gets learnt decides what the new one is.
                new.append((piece, offer, since_s))
                complete = None
        if complete:
            since_s = min((since_s for _, offer, since_s in old if offer == UNREQUESTED), default=look.moved_s)
            new += [(part, owner, since_s) for part in complete.without([*taken, *(each[0].range for each in new)])]
        self.unlearnt.replace(path, old, new)

    def _stat(self, path: str) -> Stat | None:
        if self.source.is_local:
            return self.source.stat(path) if self.source.wants(path) else None
        query = "SELECT size, stamp, written_s, changed_s FROM files WHERE path = ? AND stamp IS NOT NULL"
        return next((Stat(*row) for row in self._db.execute(query, (path,))), None)

    def _cannot_list(self, path: str, error: OSError) -> None:
        self._unlisted[path.encode(errors="replace").decode() or "."] = error.strerror or str(error)

    def _can_name(self, path: str) -> bool:
        if path.isascii() or path.encode(errors="replace").decode() == path:
            return True
        self._cannot_list(path, OSError("its name is not UTF-8; rename it"))
        return False
