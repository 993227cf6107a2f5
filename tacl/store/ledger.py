"""What the records add up to: which bytes of which files are learnt, held or dropped."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import msgspec
from msgspec.structs import astuple

from tacl.errors import TaclError
from tacl.sources.pieces import Piece, RowRange, joined, source_of
from tacl.store import records, summary
from tacl.store.exclusions import Exclusions
from tacl.store.history import History, Overtaken
from tacl.store.records import AnyChange, Listing, Record, Repeat, VersionState
from tacl.store.scratch import AMOUNT, COLUMNS, SLOTS, scratch_database
from tacl.views.data import Amount, Extent, Hold

# A file with more pieces than this has its ranges cached, so that a long history does not slow an update.
MANY_PIECES = 8
# A start reads the summary, and about this many records at most.
SUMMARY_RECORDS = 100

_SCHEMA = f"""
-- state: learnt, held, dropped, released (to be learnt again), or repeat (of the same rows of the file `origin`).
-- A piece without a version was never in one. `record` is the one that added it.
CREATE TABLE pieces ({COLUMNS}, state, version, hold, record, origin);
CREATE INDEX by_path ON pieces (path, checked);
CREATE INDEX by_lead ON pieces (lead) WHERE rows_before = 0;
CREATE INDEX by_hold ON pieces (hold) WHERE hold IS NOT NULL;
CREATE INDEX by_origin ON pieces (origin) WHERE origin IS NOT NULL;
CREATE TABLE extents (version INTEGER PRIMARY KEY, json);
CREATE TABLE holds (id INTEGER PRIMARY KEY, reason, detail);
CREATE TABLE updates (name PRIMARY KEY, record, at_s);
CREATE TABLE requests (id PRIMARY KEY, version, at_s) WITHOUT ROWID;
"""
# Content that is no longer at any path has a name that starts with "/".
_AT_A_PATH = "path NOT LIKE '/%'"


def _of_versions(versions: Iterable[int]) -> str:
    return f"version IN ({', '.join(map(str, versions))})"


class Ledger:
    """An index of a model's data, built from its records up to `last`. For one thread at a time.

    Each entry is a piece of a file with its state. The `listeners` are given the paths whose entries change.

    "Learnt" means learnt by the head or an ancestor of it. The head is the newest waiting candidate, or else the live
    version.
    """

    def __init__(self, history: History) -> None:
        self.history = history
        self.listeners: list[Callable[[Iterable[str]], None]] = []
        self._start_over()

    def _start_over(self) -> None:
        self._db = scratch_database(_SCHEMA)
        self._taken: dict[str, list[RowRange]] = {}
        self.last: Record | None = None
        self._summarised, self._sizes = 0, summary.LedgerTotals()
        # While the ledger is empty, look-ups skip the database.
        self._is_empty = True

    @property
    def number(self) -> int:
        return self.last.number if self.last else 0

    @property
    def state(self) -> VersionState:
        return self.last.state if self.last else VersionState()

    @property
    def answered(self) -> dict[str, Extent]:
        """The size of each source at the last update that was trained, whether or not it went live."""
        return self._sizes.answered

    @property
    def live_extents(self) -> dict[str, Extent]:
        """The size of each source when the head was trained."""
        return self._sizes.live

    @property
    def shrunk(self) -> dict[str, tuple[int, records.Shrunk]]:
        """The sources that are held for having lost their rows, each with the number of its hold."""
        return self._sizes.shrunk

    @property
    def accepted(self) -> dict[str, Extent]:
        """By source, what was left of it when a person accepted its loss of rows. A new head clears it."""
        return self._sizes.accepted

    @property
    def exclusions(self) -> Exclusions:
        return self._sizes.exclusions

    def refresh(self) -> None:
        latest = self.history.last()
        if latest == self.last:
            return
        if self.last and (
            latest is None or latest.number < self.number or self.history.record(self.number) != self.last
        ):
            self._invalidate("1")  # The store was restored from a backup.
            self._start_over()
        if latest and self.last is None and latest.number >= SUMMARY_RECORDS:
            self._load_summary()
        for number in range(self.number + 1, latest.number + 1 if latest else 0):
            record = latest if latest and number == latest.number else self.history.record(number)
            try:
                self._apply(record)
            except BaseException:
                self._start_over()  # It may be half applied.
                raise
            self.last = record

    def summarise(self) -> None:
        """Write a new summary, if enough records have come since the last."""
        if self.last and self.number >= self._summarised + SUMMARY_RECORDS:
            summary.save(self.history, summary.Heading(self.last, _SCHEMA, self._sizes), self._db)
            self._summarised = self.number

    def _load_summary(self) -> None:
        if found := summary.load(self.history, _SCHEMA, self._db):
            self.last, self._sizes, self._summarised = found.last, found.sizes, found.last.number
            self._is_empty = False
            self._invalidate("1")

    def commit(self, change: AnyChange, *, keep: int | None = None) -> Record:
        """Add the record after `last`. If another writer was first, read its record and raise Overtaken."""
        try:
            return self.history.commit(self.last, change, keep=keep)
        finally:
            self.refresh()

    def taken(self, path: str, *, repeats: bool = True) -> list[RowRange]:
        """The parts of a file that are learnt, held or dropped, or that repeat another file's."""
        if self._is_empty:
            return []
        if not repeats and self.repeats(path):
            return joined(each.range for each in self._pieces("path = ? AND state NOT IN ('released', 'repeat')", path))
        if path in self._taken:
            return self._taken[path]
        query = "SELECT start, \"end\", rows_before, rows_through FROM pieces WHERE path = ? AND state != 'released'"
        found = [RowRange(*row) for row in self._db.execute(query, (path,))]
        if len(found) > MANY_PIECES:
            found = self._taken[path] = joined(found)
        return found

    def unlearnt(self, piece: Piece) -> Iterator[Piece]:
        """The parts of a piece that the head has not learnt, whether or not they are held."""
        where = "path = ? AND state = 'learnt'"
        return piece.without(() if self._is_empty else (each.range for each in self._pieces(where, piece.path)))

    def furthest(self, path: str, *, firm: bool = False) -> Piece | None:
        """The entry whose fingerprint covers most of a file. `firm` leaves out data that may be corrected in place."""
        if self._is_empty:
            return None
        mendable = "hold IN (SELECT id FROM holds WHERE reason IN ('failed', 'rejected', 'rollback', 'excluded'))"
        which = f"AND state != 'released' AND (state != 'held' OR NOT {mendable})" if firm else ""
        return next(self._pieces(f"path = ? {which} ORDER BY checked DESC LIMIT 1", path), None)

    def before(self, path: str, checked: int) -> list[Piece]:
        """The last three entries of a file whose fingerprints cover at most `checked` bytes."""
        return list(self._pieces("path = ? AND checked <= ? ORDER BY checked DESC LIMIT 3", path, checked))

    def alike(self, lead: str) -> list[str]:
        """The latest few files whose first rows have the digest `lead`."""
        query = "SELECT path FROM pieces WHERE lead = ? AND rows_before = 0 ORDER BY rowid DESC LIMIT 8"
        return [] if self._is_empty else [path for (path,) in self._db.execute(query, (lead,))]

    def of_size(self, size: int) -> list[str]:
        """The latest few files of that size that were taken as a whole."""
        if self._is_empty:
            return []
        self._db.execute("CREATE INDEX IF NOT EXISTS by_size ON pieces (checked) WHERE header IS NULL")
        query = "SELECT path FROM pieces WHERE checked = ? AND header IS NULL ORDER BY rowid DESC LIMIT 8"
        return [path for (path,) in self._db.execute(query, (size,))]

    def repeats(self, path: str) -> list[Repeat]:
        query = f"SELECT {COLUMNS}, origin FROM pieces WHERE path = ? AND origin IS NOT NULL ORDER BY rowid"
        return [] if self._is_empty else [Repeat(Piece(*row[:-1]), row[-1]) for row in self._db.execute(query, (path,))]

    def repeating(self, origin: str) -> list[str]:
        """The files that repeat rows of this one."""
        return [] if self._is_empty else list(self._paths("origin = ?", origin))

    def is_held_as(self, path: str, reason: str) -> bool:
        return any(self._paths("path = ? AND hold IN (SELECT id FROM holds WHERE reason = ?)", path, reason))

    def withheld(self) -> dict[str, list[RowRange]]:
        """By file, the held and dropped ranges, which no update gets. Rejected data is left out: it joins the next."""
        self._db.execute("CREATE INDEX IF NOT EXISTS dropped ON pieces (path) WHERE state = 'dropped'")
        found: dict[str, list[RowRange]] = {}
        for where in ("hold IN (SELECT id FROM holds WHERE reason != 'rejected')", "state = 'dropped'"):
            for piece in self._pieces(where):
                found.setdefault(piece.path, []).append(piece.range)
        return found

    def written_before(self, path: str, since_s: float) -> list[RowRange]:
        """The learnt parts of a file that were written before `since_s`."""
        return [each.range for each in self._pieces("path = ? AND written_s < ? AND state = 'learnt'", path, since_s)]

    def added_since(self, number: int) -> Iterator[Piece]:
        """The entries that the records after record `number` added, the latest first."""
        for row in self._db.execute(f"SELECT {COLUMNS}, record FROM pieces ORDER BY rowid DESC"):
            if row[-1] <= number:
                return
            yield Piece(*row[:-1])

    def sketches(self) -> Iterator[tuple[str, str]]:
        """Each file's `Piece.lead` and latest `Piece.sketch`, the most recent file first."""
        query = "SELECT lead, sketch, max(checked) FROM pieces WHERE sketch != '' GROUP BY path ORDER BY rowid DESC"
        return (row[:2] for row in self._db.execute(query))

    def has_repeats(self) -> bool:
        return any(self._paths("origin IS NOT NULL LIMIT 1"))

    def has_lines(self) -> bool:
        return any(self._paths("header IS NOT NULL LIMIT 1"))

    def beside(self, folder: str) -> Iterator[str]:
        """The paths of the known files in a folder and its subfolders."""
        query = f"SELECT DISTINCT path FROM pieces WHERE path >= ? AND path < ? AND {_AT_A_PATH}"
        return (path for (path,) in self._db.execute(query, (folder + "/", folder + "0")))

    def files(self) -> Iterator[tuple[Piece, bool]]:
        """Each known file's furthest entry, and whether that covers all of it, so an unchanged file has no new data."""
        is_whole = "count(*) = 1 AND rows_before = 0 AND \"end\" = checked AND state NOT IN ('released', 'repeat')"
        query = f"SELECT {COLUMNS}, max(checked), {is_whole} FROM pieces WHERE {_AT_A_PATH} GROUP BY path"
        return ((Piece(*row[:-2]), bool(row[-1])) for row in self._db.execute(query))

    def entries(self, where: str = "1") -> Iterator[tuple[Piece, int | None]]:
        """The pieces that meet an SQL condition, in the order of their paths, each with the version that added it."""
        query = f"SELECT {COLUMNS}, version FROM pieces WHERE {where} ORDER BY path, start"
        return ((Piece(*row[:-1]), row[-1]) for row in self._db.execute(query))

    def held(self, hold: int) -> Iterator[Piece]:
        return self._pieces(f"hold = ? AND {_AT_A_PATH} ORDER BY path, start", hold)

    def holds(self) -> list[Hold]:
        """The holds, oldest first. A hold whose files have all been replaced is left out."""
        found = []
        query = f"SELECT hold, {AMOUNT} FROM pieces WHERE hold IS NOT NULL AND {_AT_A_PATH} GROUP BY hold"
        for hold, *amount in self._db.execute(query).fetchall():
            reason, detail = self._db.execute("SELECT reason, detail FROM holds WHERE id = ?", (hold,)).fetchone()
            paths = self._db.execute(
                f"SELECT DISTINCT path FROM pieces WHERE hold = ? AND {_AT_A_PATH} LIMIT 5", (hold,)
            )
            found.append(Hold(hold, reason, Amount(*amount), tuple(path for (path,) in paths), detail))
        found += [Hold(hold, "shrunk", change.lost, (), change.detail) for hold, change in self.shrunk.values()]
        return sorted(found, key=lambda hold: hold.id)

    def decide(self, decision: records.Decision, holds: Iterable[int] | None, by: str | None = None) -> list[Hold]:
        """Release, drop or ignore these holds, or with None all of them. Return them."""
        while True:
            self.refresh()
            found = {hold.id: hold for hold in self.holds()}
            wanted = list(found if holds is None else dict.fromkeys(holds))
            if unknown := [hold for hold in wanted if hold not in found]:
                there = ", ".join(map(str, found)) or "none"
                raise TaclError(f'model "{self.history.name}" has no hold {unknown[0]}; it has: {there}')
            try:
                if wanted:
                    self.commit(records.Decided(decision=decision, holds=tuple(wanted), by=by))
            except Overtaken:
                continue
            return [found[hold] for hold in wanted]

    def result_of(self, update: str, since_s: float = 0.0) -> records.Result | None:
        """How an update ended, if that was recorded since `since_s`. `update` is its id, or its folder's name."""
        query = "SELECT record FROM updates WHERE name IN (?, ?) AND at_s >= ?"
        found = self._db.execute(query, (records.safe(update), update, since_s)).fetchone()
        change = self.history.record(found[0]).change if found else None
        return change if isinstance(change, records.Result) else None

    def record_of(self, folder: str) -> int:
        """The number of the record that ended the update with this folder, which must have one."""
        number: int = self._db.execute("SELECT record FROM updates WHERE name = ?", (folder,)).fetchone()[0]
        return number

    def version_with(self, request: str, since_s: float) -> int | None:
        """The latest version or candidate made since `since_s` that answers this request."""
        query = "SELECT max(version) FROM requests WHERE id = ? AND at_s >= ?"
        version: int | None = self._db.execute(query, (request, since_s)).fetchone()[0]
        return version

    def _pieces(self, where: str, *values: object) -> Iterator[Piece]:
        return (Piece(*row) for row in self._db.execute(f"SELECT {COLUMNS} FROM pieces WHERE {where}", values))

    def _apply(self, record: Record) -> None:
        change, number = record.change, record.number
        if isinstance(change, records.Result):
            name = change.folder if isinstance(change, records.Abandoned) else records.safe(change.update)
            ended = (name, number, record.at_s)
            self._db.execute("INSERT OR IGNORE INTO updates VALUES (?, ?, ?)", ended)
        if isinstance(change, records.Trained):
            for hold in change.joined:
                self._invalidate("hold = ?", hold)
                if isinstance(change, records.Rejection):  # A rejected candidate can still be promoted.
                    self._set("released", None, f"hold = {hold} AND version IS NOT NULL")
                self._db.execute("DELETE FROM pieces WHERE hold = ?", (hold,))
        elif isinstance(change, records.Noticed):
            self._apply_renames(change)
        self._apply_extents(record)
        match change:
            case records.Version():
                self._add(change.data, number, "learnt", version=change.version)
                published = ((request, change.version, record.at_s) for request in change.requests)
                self._db.executemany("INSERT OR REPLACE INTO requests VALUES (?, ?, ?)", published)
                if change.overrides:
                    self._trim_holds(number)
            case records.Promotion() if change.restored:
                self._set("learnt", None, _of_versions(change.restored))
                self._trim_holds(number)
            case records.CandidateRejection():
                hold = self._hold(number, "rejected", f"version {change.version} was rejected by {change.by}")
                self._set("held", hold, _of_versions(change.undone))
                self._set("released", None, _of_versions(change.withdrawn))
            case records.Adopted():
                self._add(change.data, number, "learnt")
            case records.Rejection():
                self._add(change.data, number, "held", hold=self._hold(number, "rejected", change.reason))
            case records.Held():
                self._add(change.data, number, "held", hold=self._hold(number, change.reason, change.detail))
            case records.Repeated():
                self._db.execute("DELETE FROM pieces WHERE path = ? AND origin IS NOT NULL", (change.path,))
                rows = ((*astuple(each.piece), number, each.origin) for each in change.repeats)
                self._db.executemany(f"INSERT INTO pieces VALUES ({SLOTS}, 'repeat', NULL, NULL, ?, ?)", rows)
                self._taken.clear()
                self._is_empty = False
                self._notify([change.path])
            case records.Rollback():
                hold = self._hold(number, "rollback", f"back to version {change.version}")
                self._set("held", hold, _of_versions(change.undone))
                self._set("released", None, _of_versions(change.withdrawn))
                self._set("learnt", None, _of_versions(change.redone))
            case records.Decided():
                state = {"release": "released", "drop": "dropped", "ignore": "learnt"}[change.decision]
                self._set(state, None, f"hold IN ({', '.join(map(str, change.holds))})")

    def _apply_extents(self, record: Record) -> None:
        change, sizes = record.change, self._sizes
        sizes.exclusions.note(record)
        if isinstance(change, records.Excluded) and record.state.head in change.versions:
            sizes.accepted |= dict.fromkeys(map(source_of, change.paths), Extent())  # These rows are not lost.
        if isinstance(change, records.CandidateRejection):
            sizes.answered = self._extents_of(change.version)
        elif isinstance(change, records.Trained) and not (isinstance(change, records.Version) and change.overrides):
            sizes.answered = change.extents
        if isinstance(change, records.Version) and change.extents:
            self._db.execute("INSERT INTO extents VALUES (?, ?)", (change.version, msgspec.json.encode(change.extents)))
        if record.state.head != self.state.head:
            sizes.live, sizes.accepted = self._extents_of(record.state.head), {}
        if isinstance(change, records.Shrunk):
            sizes.shrunk.pop(change.source, None)
            if change.lost:
                sizes.shrunk[change.source] = record.number, change
        elif isinstance(change, records.Decided):
            for source, (hold, shrunk) in list(sizes.shrunk.items()):
                if hold in change.holds:
                    sizes.accepted[source] = shrunk.left
                    del sizes.shrunk[source]

    def _extents_of(self, version: int | None) -> dict[str, Extent]:
        found = self._db.execute("SELECT json FROM extents WHERE version = ?", (version,)).fetchone()
        return msgspec.json.decode(found[0], type=dict[str, Extent]) if found else {}

    def _trim_holds(self, number: int) -> None:
        """A rejected candidate has been promoted, so its data leaves the holds of rejected and failed updates."""
        which = "version IS NULL AND hold IN (SELECT id FROM holds WHERE reason IN ('rejected', 'failed'))"
        self._invalidate(which)
        for row, hold, *values in self._db.execute(
            f"SELECT rowid, hold, {COLUMNS} FROM pieces WHERE {which}"
        ).fetchall():
            if (rest := list(self.unlearnt(piece := Piece(*values)))) != [piece]:
                self._db.execute("DELETE FROM pieces WHERE rowid = ?", (row,))
                rows = ((*astuple(part), hold, number) for part in rest)
                self._db.executemany(f"INSERT INTO pieces VALUES ({SLOTS}, 'held', NULL, ?, ?, NULL)", rows)

    def _apply_renames(self, change: records.Noticed) -> None:
        for path in change.mended:
            if firm := self.furthest(path, firm=True):
                self._db.execute("DELETE FROM pieces WHERE path = ? AND checked > ?", (path, firm.checked))
        for old, new in change.moves:
            # What repeated the old file is now that file itself.
            self._db.execute(
                "DELETE FROM pieces WHERE path = ?1 AND origin = ?2 OR path = ?2 AND origin = ?1", (new, old)
            )
            self._db.execute("UPDATE pieces SET path = ?, stamp = '' WHERE path = ?", (new, old))
            self._db.execute("UPDATE pieces SET origin = ? WHERE origin = ?", (new, old))
        if paths := [path for path in chain(change.mended, *change.moves) if not path.startswith("/")]:
            self._taken.clear()
            self._notify(paths)

    def _hold(self, number: int, reason: str, detail: str) -> int:
        self._db.execute("INSERT INTO holds VALUES (?, ?, ?)", (number, reason, detail))
        return number

    def _add(
        self, data: Listing | None, number: int, state: str, *, version: int | None = None, hold: int | None = None
    ) -> None:
        def rows(key: str) -> Iterator[tuple[object, ...]]:
            for piece in self.history.pieces(key):
                if piece.path in self._taken:
                    self._taken[piece.path] = joined([*self._taken[piece.path], piece.range])
                yield (*astuple(piece), state, version, hold, number)

        if data:
            before = self._db.execute("SELECT ifnull(max(rowid), 0) FROM pieces").fetchone()[0]
            self._db.executemany(f"INSERT INTO pieces VALUES ({SLOTS}, ?, ?, ?, ?, NULL)", rows(data.key))
            self._is_empty = False
            self._notify_where("rowid > ?", before)

    def _set(self, state: str, hold: int | None, where: str) -> None:
        self._invalidate(where)
        self._db.execute(f"UPDATE pieces SET state = ?, hold = ? WHERE {where}", (state, hold))

    def _invalidate(self, where: str, *values: object) -> None:
        """Tell the listeners of the entries that are about to change, and drop the cached ranges."""
        self._taken.clear()
        self._notify_where(where, *values)

    def _notify_where(self, where: str, *values: object) -> None:
        for listener in self.listeners:
            listener(self._paths(where, *values))

    def _notify(self, paths: list[str]) -> None:
        for listener in self.listeners:
            listener(paths)

    def _paths(self, where: str, *values: object) -> Iterator[str]:
        return (path for (path,) in self._db.execute(f"SELECT path FROM pieces WHERE {where}", values))
