"""Finds the rows of a table that it has not had before, and the known rows that have changed or gone."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tacl.sources.tables.hashes import NONE, Hashes, Multiset, Numbers, surplus
from tacl.sources.tables.rows import RowSource, Scan

# The largest shares of the time that go to counting a table without a log, and to reading all of it (an audit).
COUNTING_SHARE, AUDIT_SHARE = 0.01, 0.01
# The share for audits once a count has shown that something has changed.
URGENT_SHARE = 0.2
# The estimated time to read one row, until an audit has been timed.
ROW_S = 5e-6


class KnownRows(NamedTuple):
    """Every row that the table has had, and the content hashes of those that it no longer has."""

    rows: Hashes = Hashes()
    gone: Numbers = NONE


class RowChanges:
    """The rows that were added, changed or deleted since the known rows were last stored."""

    def __init__(self) -> None:
        self.parts: list[Hashes] = []
        self.rows = self.bytes = 0
        self.changed, self.gone = Hashes(), NONE
        # Whether all added rows lie after the cursor of the known rows.
        self.is_appended = True

    def add(self, hashes: Hashes, size: float) -> None:
        if hashes.rows:
            self.parts.append(hashes)
            self.rows, self.bytes = self.rows + hashes.rows, self.bytes + math.ceil(size)

    @property
    def added(self) -> Hashes:
        if len(self.parts) != 1:
            self.parts = [Hashes.joined(self.parts)]
        return self.parts[0]


class RowTracker:
    """Reads only the new rows after an append. After any other change, it audits: it reads the whole table."""

    def __init__(self, rows: RowSource, load_known_rows: Callable[[], KnownRows]) -> None:
        self._rows, self._load_known_rows = rows, load_known_rows
        self._audited_s, self._audit_cost_s, self._count_s = -math.inf, 0.0, 0.0
        # How many rows were added, deleted or changed since tracking began.
        self.changes = 0
        self.version: int | None = None
        self.restart(None)

    def restart(self, cursor: str | None) -> None:
        """Start again from this cursor, because another process has stored more known rows."""
        self.cursor, self.found, self._needs_audit = cursor, RowChanges(), False
        self._known_cursor = cursor
        # The content and key hashes of all rows seen so far. Only for a table without a log, whose scans repeat rows.
        self._known: tuple[Multiset, Multiset] | None = None
        self._size = 0

    def sealed(self) -> None:
        """Note that `found` has been stored, so its rows are now known rows."""
        self._known_cursor, self.found = self.cursor, RowChanges()

    def look(self, now_s: float) -> None:
        """Bring `found` up to date with the table."""
        rows = self._rows
        if self.cursor is not None and not rows.has_log and self._known is None:
            self._remember(known := self._load_known_rows())
            self._size, self._audit_cost_s = known.rows.rows - len(known.gone), known.rows.rows * ROW_S
            self._audited_s = -math.inf if self._audit_cost_s < 1 else now_s
            is_first = True
        else:
            is_first = False
        is_routine = not rows.has_log and now_s >= self._audited_s + self._audit_cost_s / AUDIT_SHARE
        if self.cursor is not None and not is_routine and not self._needs_audit:
            self._needs_audit = not self._read_appended(self.cursor, now_s)
        may_audit = rows.has_log or is_first or now_s >= self._audited_s + self._audit_cost_s / URGENT_SHARE
        if self.cursor is None or is_routine or (self._needs_audit and may_audit):
            began_s = time.monotonic()
            self._audit()
            self._audit_cost_s, self._needs_audit = time.monotonic() - began_s, False
            self._audited_s = now_s + self._audit_cost_s

    def _read_appended(self, cursor: str, now_s: float) -> bool:
        """Add the rows after the cursor to `found`. Return False if the table has changed in other ways too."""
        try:
            if (scan := self._rows.after(cursor)) is None:
                return False
            read, row_bytes = _read(scan)
        except FileNotFoundError:
            return False
        new = read
        if self._known:
            contents, keys = self._known
            new = read.where(surplus(read.contents, contents))
            if keys.counts(new.keys).any():
                return False
            contents.add(new.contents)
            keys.add(new.keys)
        self.found.add(new, new.rows * row_bytes)
        self.cursor, self.version = scan.cursor, scan.version
        self._size, self.changes = self._size + new.rows, self.changes + new.rows
        if self._rows.has_log or now_s < self._count_s:
            return True
        began_s = time.monotonic()
        count = self._rows.count_before(cursor)
        self._count_s = now_s + (time.monotonic() - began_s) / COUNTING_SHARE
        return count + read.rows == self._size

    def _audit(self) -> None:
        """Read the whole table, and work out `found` anew by comparing it with the known rows."""
        now, row_bytes = _read(scan := self._rows.everything())
        known, before, found = self._load_known_rows(), self.found.added, RowChanges()
        is_left = surplus(known.rows.contents, Multiset(known.gone))
        left = known.rows.where(is_left)
        unknown = now.where(surplus(now.contents, Multiset(left.contents)))
        just_gone = left.where(surplus(left.contents, Multiset(now.contents)))
        # A row with the key of a vanished row counts as changed. That holds even if it has come back unchanged: it may
        # have been missing when its update fetched the data, so it is not certain to be learnt.
        is_changed = np.isin(unknown.keys, np.concatenate([known.rows.keys[~is_left], just_gone.keys]))
        if self._known_cursor and not np.isin(just_gone.keys, unknown.keys).all():
            is_changed |= self._rows.may_have_updated(self._known_cursor)
        found.add(added := unknown.where(~is_changed), added.rows * row_bytes)
        found.changed, found.gone = unknown.where(is_changed), just_gone.contents
        came = int(surplus(added.contents, Multiset(before.contents)).sum())
        self.changes += max(came, before.rows + came - added.rows)
        found.is_appended = self.found.is_appended and not came and self.cursor is not None
        self.found, self.cursor, self.version, self._size = found, scan.cursor, scan.version, now.rows
        if not self._rows.has_log:
            self._remember(KnownRows(Hashes.joined([known.rows, unknown])))

    def _remember(self, known: KnownRows) -> None:
        self._known = Multiset(known.rows.contents), Multiset(known.rows.keys)


def _read(scan: Scan) -> tuple[Hashes, float]:
    """The rows' hashes, and the bytes that a row takes on average."""
    chunks = [(chunk.hashes, chunk.bytes) for chunk in scan.chunks]
    hashes = Hashes.joined(each for each, _ in chunks)
    return hashes, sum(size for _, size in chunks) / max(hashes.rows, 1)
