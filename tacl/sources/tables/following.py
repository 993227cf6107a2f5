"""Finds the rows of a table that are not among those that it has had before."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tacl.sources.tables.hashes import NONE, Counted, Hashes, Numbers, surplus
from tacl.sources.tables.rows import Rows, Scan

# A table without a log is counted, and read whole, for at most these shares of the time.
COUNTING_SHARE, AUDIT_SHARE = 0.01, 0.01
# The share for reading it whole once something is known to have changed.
URGENT_SHARE = 0.2
# What a row is taken to cost until a reading has been timed.
ROW_S = 5e-6


class Past(NamedTuple):
    """Every row that the table has had, and those of them that are no longer in it."""

    rows: Hashes = Hashes()
    gone: Numbers = NONE


class Found:
    """What has happened to a table since its past ended."""

    def __init__(self) -> None:
        self.parts: list[Hashes] = []
        self.rows = self.bytes = 0
        self.changed, self.gone = Hashes(), NONE
        # Whether the rows all lie after the past's cursor.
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


class Follower:
    """An append costs what is appended. Anything else is sorted out by reading the whole table."""

    def __init__(self, rows: Rows, load_past: Callable[[], Past]) -> None:
        self._rows, self._load_past = rows, load_past
        self._audited_s, self._audit_cost_s, self._count_s = -math.inf, 0.0, 0.0
        # How many rows have come, gone or changed while it has followed.
        self.changes = 0
        self.version: int | None = None
        self.restart(None)

    def restart(self, cursor: str | None) -> None:
        """The past has grown, and ends at that cursor."""
        self.cursor, self.found, self._is_doubtful = cursor, Found(), False
        self._past_cursor = cursor
        # The past and what was found, for a table whose scans give known rows again.
        self._known: tuple[Counted, Counted] | None = None
        self._size = 0

    def sealed(self) -> None:
        """What was found is now part of the past."""
        self._past_cursor, self.found = self.cursor, Found()

    def look(self, now_s: float) -> None:
        rows = self._rows
        if self.cursor is not None and not rows.has_log and self._known is None:
            self._remember(past := self._load_past())
            self._size, self._audit_cost_s = past.rows.rows - len(past.gone), past.rows.rows * ROW_S
            self._audited_s = -math.inf if self._audit_cost_s < 1 else now_s
            is_first = True
        else:
            is_first = False
        is_routine = not rows.has_log and now_s >= self._audited_s + self._audit_cost_s / AUDIT_SHARE
        if self.cursor is not None and not is_routine and not self._is_doubtful:
            self._is_doubtful = not self._read_on(self.cursor, now_s)
        may_audit = rows.has_log or is_first or now_s >= self._audited_s + self._audit_cost_s / URGENT_SHARE
        if self.cursor is None or is_routine or (self._is_doubtful and may_audit):
            began_s = time.monotonic()
            self._audit()
            self._audit_cost_s, self._is_doubtful = time.monotonic() - began_s, False
            self._audited_s = now_s + self._audit_cost_s

    def _read_on(self, cursor: str, now_s: float) -> bool:
        """False if that is not enough."""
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
        now, row_bytes = _read(scan := self._rows.everything())
        past, before, found = self._load_past(), self.found.added, Found()
        is_left = surplus(past.rows.contents, Counted(past.gone))
        left = past.rows.where(is_left)
        unknown = now.where(surplus(now.contents, Counted(left.contents)))
        just_gone = left.where(surplus(left.contents, Counted(now.contents)))
        # A row that has the key of one that has vanished is that row. If it is unchanged, it may have been away when
        # its update fetched it, so whether it is learnt is just as doubtful.
        is_changed = np.isin(unknown.keys, np.concatenate([past.rows.keys[~is_left], just_gone.keys]))
        if self._past_cursor and not np.isin(just_gone.keys, unknown.keys).all():
            is_changed |= self._rows.may_have_updated(self._past_cursor)
        found.add(added := unknown.where(~is_changed), added.rows * row_bytes)
        found.changed, found.gone = unknown.where(is_changed), just_gone.contents
        came = int(surplus(added.contents, Counted(before.contents)).sum())
        self.changes += max(came, before.rows + came - added.rows)
        found.is_appended = self.found.is_appended and not came and self.cursor is not None
        self.found, self.cursor, self.version, self._size = found, scan.cursor, scan.version, now.rows
        if not self._rows.has_log:
            self._remember(Past(Hashes.joined([past.rows, unknown])))

    def _remember(self, past: Past) -> None:
        self._known = Counted(past.rows.contents), Counted(past.rows.keys)


def _read(scan: Scan) -> tuple[Hashes, float]:
    """The rows' hashes, and the bytes that a row takes on average."""
    chunks = [(chunk.hashes, chunk.bytes) for chunk in scan.chunks]
    hashes = Hashes.joined(each for each, _ in chunks)
    return hashes, sum(size for _, size in chunks) / max(hashes.rows, 1)
