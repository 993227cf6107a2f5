"""Recognises a compaction: new files that may only repeat the rows of files just deleted from their folder."""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from tacl.sources.files.tree import FileStat
from tacl.sources.pieces import Piece
from tacl.store.ledger import Ledger

# A compaction's new files appear within this long of its last deletion.
REMEMBER_S = 3600.0


@dataclass
class _Deleted:
    """A folder's latest series of deleted files with rows."""

    last_s: float
    rows: int = 0
    files: int = 0
    # Those of them that the ledger knows.
    known: set[str] = field(default_factory=set)


class Compactions:
    def __init__(self, ledger: Ledger, stat_of: Callable[[str], FileStat | None]) -> None:
        self._ledger, self._stat_of = ledger, stat_of
        self._folders: dict[str, _Deleted] = {}

    def deleted(self, last: Piece, now_s: float) -> None:
        folder = posixpath.dirname(last.path)
        series = self._folders.pop(folder, None)
        if series is None or now_s - series.last_s > REMEMBER_S:
            series = _Deleted(now_s)
        series.last_s, series.rows, series.files = now_s, series.rows + last.rows_through, series.files + 1
        if self._ledger.furthest(last.path, firm=True):
            series.known.add(last.path)
        self._folders[folder] = series
        while now_s - self._folders[oldest := next(iter(self._folders))].last_s > REMEMBER_S:
            del self._folders[oldest]

    def among(self, files: list[Piece], now_s: float, *, renames_known: bool) -> list[Piece]:
        """Those of the new files that replace deleted ones.

        A concatenation begins like its first part, and would pass for a rename. So this is also asked before renames
        are worked out, with `renames_known` False.
        """
        by_folder = defaultdict(list)
        for file in files if self._folders else ():
            folder = posixpath.dirname(file.path)
            if folder in self._folders and file.rows > 1 and not self._ledger.furthest(file.path):
                by_folder[folder].append(file)
        return [
            file
            for folder, new in by_folder.items()
            if (renames_known or self._folders[folder].files > len(new)) and self._do_replace(folder, new, now_s)
            for file in new
        ]

    def _do_replace(self, folder: str, new: list[Piece], now_s: float) -> bool:
        series = self._folders[folder]
        if now_s - series.last_s > REMEMBER_S or not any(map(self._is_gone, series.known)):
            del self._folders[folder]
            return False
        # The same number of files with the same number of rows is no compaction, but a sliding window of equal days.
        if series.files != len(new) and series.rows == sum(file.rows for file in new):
            return True
        return "=" in posixpath.basename(folder) and all(map(self._is_gone, self._ledger.beside(folder)))

    def _is_gone(self, path: str) -> bool:
        """False if the deleted file has turned out to be renamed, or has come back, as after a remount."""
        return self._ledger.furthest(path) is not None and self._stat_of(path) is None
