"""Recognises tables that only repeat the rows of others that have just been deleted."""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from tacl.sources.files.tree import Stat
from tacl.sources.pieces import Piece
from tacl.store.ledger import Ledger

# A compaction's new files appear within this long of its last deletion.
REMEMBER_S = 3600.0


@dataclass
class _Deleted:
    """A folder's latest run of deleted tables."""

    last_s: float
    rows: int = 0
    files: int = 0
    # Those of them that the ledger knows.
    known: set[str] = field(default_factory=set)


class Compactions:
    def __init__(self, ledger: Ledger, stat_of: Callable[[str], Stat | None]) -> None:
        self._ledger, self._stat_of = ledger, stat_of
        self._folders: dict[str, _Deleted] = {}

    def deleted(self, last: Piece, now_s: float) -> None:
        folder = posixpath.dirname(last.path)
        run = self._folders.pop(folder, None)
        if run is None or now_s - run.last_s > REMEMBER_S:
            run = _Deleted(now_s)
        run.last_s, run.rows, run.files = now_s, run.rows + last.rows_through, run.files + 1
        if self._ledger.furthest(last.path, firm=True):
            run.known.add(last.path)
        self._folders[folder] = run
        while now_s - self._folders[oldest := next(iter(self._folders))].last_s > REMEMBER_S:
            del self._folders[oldest]

    def among(self, files: list[Piece], now_s: float, *, renames_known: bool) -> list[Piece]:
        """Those of the files that take the place of deleted ones.

        Files that were joined end to end begin as the first did, so this is asked before renames are known too.
        """
        by_folder = defaultdict(list)
        for file in files if self._folders else ():
            folder = posixpath.dirname(file.path)
            if folder in self._folders and file.rows > 1 and not self._ledger.furthest(file.path):
                by_folder[folder].append(file)
        return [
            file
            for folder, new in by_folder.items()
            if (renames_known or self._folders[folder].files > len(new)) and self._replace(folder, new, now_s)
            for file in new
        ]

    def _replace(self, folder: str, new: list[Piece], now_s: float) -> bool:
        run = self._folders[folder]
        if now_s - run.last_s > REMEMBER_S or not any(map(self._is_gone, run.known)):
            del self._folders[folder]
            return False
        # As many files with as many rows are what a sliding window of equal days looks like.
        if run.files != len(new) and run.rows == sum(file.rows for file in new):
            return True
        return "=" in posixpath.basename(folder) and all(map(self._is_gone, self._ledger.beside(folder)))

    def _is_gone(self, path: str) -> bool:
        """Not so if it has turned out to be renamed, or has come back with its mount."""
        return self._ledger.furthest(path) is not None and self._stat_of(path) is None
