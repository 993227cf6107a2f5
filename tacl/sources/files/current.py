"""What a source of files holds now, for a model that trains on all of it or on a window."""

import math
import posixpath
from collections.abc import Iterator
from zlib import crc32

from cachetools import LRUCache

from tacl.config.data import SourceConfig
from tacl.sources import times
from tacl.sources.files.inventory import NO_CONTRIBUTION, Contribution, Inventory
from tacl.sources.pieces import Piece, source_of
from tacl.store.ledger import Ledger
from tacl.views.data import Amount, Extent


class CurrentData:
    def __init__(self, files: Inventory, ledger: Ledger, config: SourceConfig) -> None:
        self._files, self._ledger, self._config, self._window_s = files, ledger, config, config.window_s
        self._extents: LRUCache[tuple[float | None, int], Extent] = LRUCache(4)
        # The source's extent after the first scan. It stands in for that of a live version that recorded none.
        self._baseline: Extent | None = None

    @property
    def has_baseline(self) -> bool:
        return self._baseline is not None

    def note_baseline(self) -> None:
        self._baseline = self._baseline or self.extent(None)

    def changed(self) -> None:
        """Forget the cached extents, because the inventory has changed."""
        self._extents.clear()

    def contribution(self, piece: Piece) -> Contribution:
        if not self._config.gives_all:
            return NO_CONTRIBUTION
        # A folder may be a label or a partition, so its name counts as content. A file's own name does not.
        mark = int(piece.fingerprint[:9], 16) * (crc32(posixpath.dirname(piece.path).encode()) | 1) % (2**36 - 5)
        return Contribution(piece.rows_through, mark, *self._span_s(piece))

    def is_in_window(self, piece: Piece, now_s: float) -> bool:
        return self._window_s is None or self._span_s(piece)[1] >= now_s - self._window_s

    def extent(self, since_s: float | None) -> Extent:
        if not self._config.gives_all:
            return Extent()
        if (key := (since_s, self._ledger.number)) not in self._extents:
            from_s = -math.inf if since_s is None else since_s
            all_rows, files, marks, rows = self._files.totals(from_s)
            for path, ranges in self._ledger.withheld().items():
                own = self._files.contribution(path) if source_of(path) == self._config.name else NO_CONTRIBUTION
                held = min(sum(each.rows_through - each.rows_before for each in ranges), own.rows or 0)
                all_rows, rows = all_rows - held, rows - int(held * times.share_since(own.first_s, own.last_s, since_s))
            self._extents[key] = Extent(max(rows, 0), files, all_rows, since_s, f"{files:x}.{marks:x}")
        return self._extents[key]

    def changed_since(self, earlier: Extent | None) -> Amount:
        if (earlier := earlier or (self._baseline if self._ledger.state.head else None)) is None:
            return Amount()
        now = self.extent(earlier.since_s)
        # A model that says to hold or ignore a rewritten file wants no update for it.
        is_excused = self._config.rewritten in ("hold", "ignore") and now.files == earlier.files
        if now.digest == earlier.digest or is_excused:
            return Amount()
        return Amount(max(abs(now.files - earlier.files), 1), max(abs(now.rows - earlier.rows), 1))

    def snapshot(self, since_s: float | None) -> Iterator[Piece]:
        withheld = self._ledger.withheld()
        for piece in self._files.current_pieces(-math.inf if since_s is None else since_s):
            left_out = withheld.get(piece.path, [])
            if since_s is not None and piece.header is not None and self._own_span_s(piece) is None:
                # The rows of a growing file with no time of its own go by when they were written.
                left_out = [*left_out, *self._ledger.written_before(piece.path, since_s)]
            yield from piece.without(left_out) if left_out else [piece]

    def _span_s(self, piece: Piece) -> tuple[float, float]:
        """The times of a file's first and last row: the data's own, or else when the file was written."""
        return self._own_span_s(piece) or (piece.written_s, piece.written_s)

    def _own_span_s(self, piece: Piece) -> tuple[float, float] | None:
        if self._window_s is None:
            return None
        if piece.time == self._config.time and piece.first_s is not None and piece.last_s is not None:
            return piece.first_s, piece.last_s
        time_s = times.partition_s(posixpath.dirname(piece.path), self._window_s)
        return None if time_s is None else (time_s, time_s)
