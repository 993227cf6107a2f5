"""What the records add up to: which bytes of which files are learnt, held or dropped."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby, starmap

from msgspec.structs import astuple

from tacl.errors import TaclError
from tacl.sources.pieces import Piece, Range, joined
from tacl.store import records, summary
from tacl.store.history import History, Overtaken
from tacl.store.records import AnyChange, Listing, Record, Standing
from tacl.store.scratch import AMOUNT, COLUMNS, SLOTS, scratch_database
from tacl.views.data import Amount, Hold

# A file with more pieces than this has their ranges kept at hand, so that a long history costs an update nothing.
MANY_PIECES = 8
# A start reads the summary, and about this many records at most.
SUMMARY_RECORDS = 100

_SCHEMA = f"""
-- state: learnt, held, dropped, or released (to be learnt again). A piece without a version was never in one.
CREATE TABLE pieces ({COLUMNS}, state, version, hold);
CREATE INDEX by_path ON pieces (path, checked);
CREATE INDEX by_lead ON pieces (lead) WHERE rows_before = 0;
CREATE INDEX by_hold ON pieces (hold) WHERE hold IS NOT NULL;
CREATE TABLE holds (id INTEGER PRIMARY KEY, reason, detail);
CREATE TABLE updates (name PRIMARY KEY, record, at_s);
CREATE TABLE requests (id PRIMARY KEY, version, at_s) WITHOUT ROWID;
"""
# Content that is no longer at any path has a name that starts with "/".
_AT_A_PATH = "path NOT LIKE '/%'"


class Ledger:
    """As of record `last`. For one thread at a time. `on_change` is told each path whose entries change."""

    def __init__(self, history: History, on_change: Callable[[Iterable[str]], None] = lambda paths: None) -> None:
        self.history, self._on_change = history, on_change
        self._start_over()

    def _start_over(self) -> None:
        self._db = scratch_database(_SCHEMA)
        self._taken: dict[str, list[Range]] = {}
        self.last: Record | None = None
        self.learnt_rows = self._summarised = 0

    @property
    def number(self) -> int:
        return self.last.number if self.last else 0

    @property
    def standing(self) -> Standing:
        return self.last.standing if self.last else Standing()

    def refresh(self) -> None:
        head = self.history.last()
        if head == self.last:
            return
        if self.last and (head is None or head.number < self.number or self.history.record(self.number) != self.last):
            self._tell("1")  # The store was restored from a backup.
            self._start_over()
        if head and self.last is None and head.number >= SUMMARY_RECORDS:
            self._take_summary()
        for number in range(self.number + 1, head.number + 1 if head else 0):
            record = head if head and number == head.number else self.history.record(number)
            try:
                self._apply(record)
            except BaseException:
                self._start_over()  # It may be half applied.
                raise
            self.last = record

    def summarise(self) -> None:
        """Write a new summary, if enough records have come since the last."""
        if self.last and self.number >= self._summarised + SUMMARY_RECORDS:
            summary.save(self.history, summary.Heading(self.last, self.learnt_rows, _SCHEMA), self._db)
            self._summarised = self.number

    def _take_summary(self) -> None:
        if found := summary.load(self.history, _SCHEMA, self._db):
            self.last, self.learnt_rows, self._summarised = found.last, found.learnt_rows, found.last.number
            self._tell("1")

    def commit(self, change: AnyChange, *, keep: int | None = None) -> Record:
        """Add a record that was decided on this state, or catch up and raise Overtaken."""
        try:
            return self.history.commit(self.last, change, keep=keep)
        finally:
            self.refresh()

    def taken(self, path: str) -> list[Range]:
        """The parts of a file that are learnt, held or dropped."""
        if path in self._taken:
            return self._taken[path]
        query = "SELECT start, \"end\", rows_before, rows_through FROM pieces WHERE path = ? AND state != 'released'"
        found = [Range(*row) for row in self._db.execute(query, (path,))]
        if len(found) > MANY_PIECES:
            found = self._taken[path] = joined(found)
        return found

    def unlearnt(self, piece: Piece) -> Iterator[Piece]:
        """The parts of a piece that the live version has not learnt, whether or not they are held."""
        where = "path = ? AND checked > ? AND state = 'learnt'"
        return piece.without(each.range for each in self._pieces(where, piece.path, piece.start))

    def furthest(self, path: str, *, firm: bool = False) -> Piece | None:
        """The entry that vouches for most of a file. `firm` leaves out data that its owner may mend in place."""
        mendable = "hold IN (SELECT id FROM holds WHERE reason IN ('failed', 'rejected', 'rollback'))"
        which = f"AND state != 'released' AND (state != 'held' OR NOT {mendable})" if firm else ""
        return next(self._pieces(f"path = ? {which} ORDER BY checked DESC LIMIT 1", path), None)

    def alike(self, piece: Piece) -> list[str]:
        """The latest few other files that began as this one does."""
        query = "SELECT path FROM pieces WHERE lead = ? AND rows_before = 0 AND path != ? ORDER BY rowid DESC LIMIT 8"
        return [path for (path,) in self._db.execute(query, (piece.lead, piece.path))]

    def beside(self, folder: str) -> Iterator[str]:
        """The known files in a folder, and under it."""
        query = f"SELECT DISTINCT path FROM pieces WHERE path >= ? AND path < ? AND {_AT_A_PATH}"
        return (path for (path,) in self._db.execute(query, (folder + "/", folder + "0")))

    def files(self) -> Iterator[tuple[str, int, str | None]]:
        """Each known file. One that was taken in a single piece has the size and stamp at which it holds no news."""
        is_whole = "count(*) = 1 AND rows_before = 0 AND \"end\" = checked AND state != 'released' AND stamp != ''"
        query = f"SELECT path, checked, iif({is_whole}, stamp, NULL) FROM pieces WHERE {_AT_A_PATH} GROUP BY path"
        return self._db.execute(query)

    def learnt(self, since_s: float | None = None) -> Iterator[Piece]:
        """What the live version has learnt, of data written since then, in the order of its paths."""
        query = f"SELECT {COLUMNS} {self._learnt_since(since_s)} ORDER BY path, checked"
        for _, group in groupby(starmap(Piece, self._db.execute(query)), key=lambda each: each.path):
            parts = list(group)
            yield from map(parts[-1].cut, joined(part.range for part in parts))

    def learnt_rows_since(self, since_s: float | None) -> int:
        query = f"SELECT total(rows_through - rows_before) {self._learnt_since(since_s)}"
        return int(self._db.execute(query).fetchone()[0])

    def _learnt_since(self, since_s: float | None) -> str:
        if since_s is None:
            return f"FROM pieces WHERE state = 'learnt' AND {_AT_A_PATH}"
        self._db.execute("CREATE INDEX IF NOT EXISTS by_time ON pieces (written_s)")  # Only a window needs it.
        return f"FROM pieces INDEXED BY by_time WHERE written_s >= {since_s:f} AND state = 'learnt' AND {_AT_A_PATH}"

    def held(self, hold: int) -> Iterator[Piece]:
        return self._pieces(f"hold = ? AND {_AT_A_PATH} ORDER BY path, start", hold)

    def holds(self) -> list[Hold]:
        """Oldest first. One whose files have all been replaced since is left out."""
        found = []
        query = f"SELECT hold, {AMOUNT} FROM pieces WHERE hold IS NOT NULL AND {_AT_A_PATH} GROUP BY hold"
        for hold, *amount in self._db.execute(query).fetchall():
            reason, detail = self._db.execute("SELECT reason, detail FROM holds WHERE id = ?", (hold,)).fetchone()
            paths = self._db.execute(
                f"SELECT DISTINCT path FROM pieces WHERE hold = ? AND {_AT_A_PATH} LIMIT 5", (hold,)
            )
            found.append(Hold(hold, reason, Amount(*amount), tuple(path for (path,) in paths), detail))
        return found

    def decide(self, decision: records.Decision, holds: Iterable[int] | None) -> list[Hold]:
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
                    self.commit(records.Decided(decision=decision, holds=tuple(wanted)))
            except Overtaken:
                continue
            return [found[hold] for hold in wanted]

    def result_of(self, update: str, since_s: float = 0.0) -> records.Result | None:
        """How an update ended, if it has a record since then. It may be named by its id or by its folder."""
        query = "SELECT record FROM updates WHERE name IN (?, ?) AND at_s >= ?"
        found = self._db.execute(query, (records.safe(update), update, since_s)).fetchone()
        change = self.history.record(found[0]).change if found else None
        return change if isinstance(change, records.Result) else None

    def version_with(self, request: str, since_s: float) -> int | None:
        """The version that has published a request since then."""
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
                self._tell("hold = ?", hold)
                self._db.execute("DELETE FROM pieces WHERE hold = ?", (hold,))
        elif isinstance(change, records.Noticed):
            self._notice(change)
        match change:
            case records.Version():
                self._add(change.data, "learnt", version=change.version)
                published = ((request, change.version, record.at_s) for request in change.requests)
                self._db.executemany("INSERT OR REPLACE INTO requests VALUES (?, ?, ?)", published)
            case records.Adopted():
                self._add(change.data, "learnt")
            case records.Rejection():
                self._add(change.data, "held", hold=self._hold(number, "rejected", change.reason))
            case records.Held():
                self._add(change.data, "held", hold=self._hold(number, change.reason, change.detail))
            case records.Rollback():
                hold = self._hold(number, "rollback", f"back to version {change.version}")
                self._set("held", hold, f"version IN ({', '.join(map(str, change.undone))})")
                self._set("learnt", None, f"version IN ({', '.join(map(str, change.redone))})")
            case records.Decided():
                state = {"release": "released", "drop": "dropped", "ignore": "learnt"}[change.decision]
                self._set(state, None, f"hold IN ({', '.join(map(str, change.holds))})")

    def _notice(self, change: records.Noticed) -> None:
        for path in change.mended:
            if firm := self.furthest(path, firm=True):
                self._db.execute("DELETE FROM pieces WHERE path = ? AND checked > ?", (path, firm.checked))
        counted = "SELECT total(rows_through - rows_before) FROM pieces WHERE path = ? AND state = 'learnt'"
        for old, new in change.moves:
            if sign := old.startswith("/") - new.startswith("/"):
                self.learnt_rows += sign * int(self._db.execute(counted, (old,)).fetchone()[0])
            self._db.execute("UPDATE pieces SET path = ?, stamp = '' WHERE path = ?", (new, old))
        if paths := [path for path in chain(change.mended, *change.moves) if not path.startswith("/")]:
            self._taken.clear()
            self._on_change(paths)

    def _hold(self, number: int, reason: str, detail: str) -> int:
        self._db.execute("INSERT INTO holds VALUES (?, ?, ?)", (number, reason, detail))
        return number

    def _add(self, data: Listing | None, state: str, *, version: int | None = None, hold: int | None = None) -> None:
        def rows(key: str) -> Iterator[tuple[object, ...]]:
            for piece in self.history.pieces(key):
                if piece.path in self._taken:
                    self._taken[piece.path] = joined([*self._taken[piece.path], piece.range])
                yield (*astuple(piece), state, version, hold)

        if data:
            before = self._db.execute("SELECT ifnull(max(rowid), 0) FROM pieces").fetchone()[0]
            self._db.executemany(f"INSERT INTO pieces VALUES ({SLOTS}, ?, ?, ?)", rows(data.key))
            self._on_change(self._paths("rowid > ?", before))
            self.learnt_rows += data.amount.rows * (state == "learnt")

    def _set(self, state: str, hold: int | None, where: str) -> None:
        self._tell(where)
        self._db.execute(f"UPDATE pieces SET state = ?, hold = ? WHERE {where}", (state, hold))
        self.learnt_rows = self.learnt_rows_since(None)

    def _tell(self, where: str, *values: object) -> None:
        """Entries are about to change."""
        self._taken.clear()
        self._on_change(self._paths(where, *values))

    def _paths(self, where: str, *values: object) -> Iterator[str]:
        """The query runs only if somebody listens."""
        for (path,) in self._db.execute(f"SELECT path FROM pieces WHERE {where}", values):
            yield path
