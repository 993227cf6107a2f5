"""The two catalogs of a table: for a model that learns each row once, and for one that trains on the whole table."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Protocol

import structlog
from cachetools import LRUCache

from tacl.bus.messages import new_id
from tacl.config.data import SourceConfig
from tacl.errors import TaclError
from tacl.sources.pieces import Piece, prefix_of, source_of
from tacl.sources.protocol import CatalogContext, PollPauses, SourceReport
from tacl.sources.tables.hashes import Hashes
from tacl.sources.tables.increments import Increment, Increments, StoredIncrement
from tacl.sources.tables.rows import RowSource
from tacl.sources.tables.tracker import RowTracker
from tacl.sources.unlearnt import UNREQUESTED
from tacl.store.history import Overtaken
from tacl.store.records import Held
from tacl.views.data import Amount, Extent

log = structlog.get_logger()

REMEMBERED_DIGESTS = 1000


class _PolledCatalog:
    """What both catalogs share: the table is checked at intervals, and has no files."""

    replaced: Iterable[str] = ()
    backlog_s = math.inf

    def __init__(self, config: SourceConfig, poll_s: float) -> None:
        self._config, self._poll_s = config, poll_s
        self.failure, self.due_s = "", 0.0
        self.scanned_s: float | None = None

    def step(self, now_s: float, pace: PollPauses) -> None:
        if now_s < self.due_s:
            return
        try:
            self._look(now_s)
            self.failure, self.scanned_s = "", time.time()
        except (OSError, TaclError) as error:
            self.failure = f"cannot read {self._config.shown}: {error}"
        poll_s = self._config.poll
        self.due_s = now_s + (max(self._poll_s, pace.polling_s) if poll_s is None else poll_s)

    def _look(self, now_s: float) -> None:
        raise NotImplementedError

    def look_now(self) -> None:
        self.due_s = 0.0

    def has(self, path: str) -> bool:
        return True

    def obstacle(self, now_s: float) -> str:
        return ""

    def report(self) -> SourceReport:
        return SourceReport()

    def close(self) -> None:
        """No connection is kept open between checks."""


class NewRowsCatalog(_PolledCatalog):
    """New rows are stored as an increment once they are requested. Until then a placeholder piece gives their size."""

    def __init__(self, rows: RowSource, config: SourceConfig, context: CatalogContext) -> None:
        super().__init__(config, rows.poll_s)
        self._ledger, self._unlearnt = context.ledger, context.unlearnt
        self._increments, self._count = Increments(context.ledger.history, config.name), 0
        self._tracker = RowTracker(rows, lambda: self._increments.known_rows(self._count))
        self._pieces: dict[str, tuple[Piece, str]] = {}
        self._touched: set[str] = set()
        self._found_path, self._found_s = f"{prefix_of(config.name)}rows", math.inf

    def step(self, now_s: float, pace: PollPauses) -> None:
        super().step(now_s, pace)
        self._update_unlearnt()

    def _look(self, now_s: float) -> None:
        self._load_increments()
        self._tracker.look(now_s)
        found = self._tracker.found
        self._found_s = min(self._found_s, now_s) if found.rows else math.inf
        if found.changed.rows or len(found.gone) or (found.rows and self._was_read_otherwise()):
            self.seal()

    def touch(self, paths: Iterable[str]) -> None:
        self._touched.update(path for path in paths if path in self._pieces)

    def seal(self) -> None:
        tracker = self._tracker
        while (found := tracker.found).rows or found.changed.rows or len(found.gone):
            added, changed, doubt = found.added, found.changed, "they may be learnt rows that have changed or come back"
            if self._was_read_otherwise():
                added, changed, doubt = (
                    Hashes(),
                    added,
                    "the model may have learnt them before its source was this table",
                )
            before = self._increments.read(self._count) if found.is_appended else None
            after, written_s = before and before.increment.cursor, min(self._found_s, time.time())
            increment = Increment(
                self._count + 1,
                new_id(),
                written_s,
                after,
                tracker.cursor or "",
                added.rows,
                changed.rows,
                found.bytes,
                doubt,
            )
            try:
                self._increments.write(StoredIncrement(increment, added, changed, found.gone))
            except FileExistsError:
                self._load_increments()
                tracker.look(time.time())
            else:
                tracker.sealed()
                self._add(increment)
        self._found_s = math.inf
        self._update_unlearnt()

    def extent(self, since_s: float | None) -> Extent:
        return Extent(version=self._tracker.version)

    def changed_since(self, earlier: Extent | None) -> Amount:
        return Amount()

    def snapshot(self, since_s: float | None) -> Iterator[Piece]:
        return iter(())

    def _was_read_otherwise(self) -> bool:
        """Whether the live version learnt this source as loose files or as a whole, so that no row is known by hash."""
        name, ledger = self._config.name, self._ledger
        if self._count or not ledger.state.head:
            return False
        return name in ledger.live_extents or any(source_of(piece.path) == name for piece, _ in ledger.files())

    def _load_increments(self) -> None:
        """Take in the increments that other processes, or earlier runs, have stored."""
        cursor = None
        while stored := self._increments.read(self._count + 1):
            self._add(stored.increment)
            cursor = stored.increment.cursor
        if cursor is not None:
            self._tracker.restart(cursor)

    def _add(self, increment: Increment) -> None:
        self._count = increment.number
        for piece in increment.pieces(self._config.name):
            self._pieces[piece.path] = piece, increment.doubt if piece.lead.endswith("changed") else ""
            self._touched.add(piece.path)

    def _update_unlearnt(self) -> None:
        """Update the touched pieces and the placeholder in `unlearnt`, and hold changed rows if so configured."""
        unlearnt, found, policy = self._unlearnt, self._tracker.found, self._config.rewritten or "hold"
        while self._touched:
            path = min(self._touched) if len(self._touched) < 100 else next(iter(self._touched))
            piece, doubt = self._pieces[path]
            if doubt and policy == "hold" and not self._ledger.furthest(path):
                with suppress(Overtaken):
                    self._hold(piece, doubt)
                continue
            old, is_wanted = unlearnt.of_file(path), not self._ledger.taken(path) and not (doubt and policy == "ignore")
            offered = [entry for entry in old if entry[1] != UNREQUESTED]
            unlearnt.replace(path, old, (offered or [(piece, UNREQUESTED, piece.written_s)]) if is_wanted else [])
            self._touched.discard(path)
        path = self._found_path
        placeholder = Piece(path, 0, found.bytes, 0, found.rows, None, found.bytes, "", "", "", 0.0)
        unlearnt.replace(path, unlearnt.of_file(path), [(placeholder, UNREQUESTED, self._found_s)] * bool(found.rows))

    def _hold(self, piece: Piece, doubt: str) -> None:
        history = self._ledger.history
        if data := history.write_pieces(f"data/{new_id()}.jsonl", [piece]):
            self._ledger.commit(Held(reason="rewritten", data=data, detail=doubt))
            log.warning(
                "data held", model=history.name, reason="rewritten", what=doubt, see=f"tacl held {history.name}"
            )


class TableSummary(Protocol):
    """The size and digest of a table's current rows."""

    poll_s: float

    @property
    def changes(self) -> int:
        """How many rows were added, deleted or changed since the first `look`."""

    def look(self, now_s: float) -> None: ...

    def extent(self, since_s: float | None) -> Extent: ...


class WholeTableCatalog(_PolledCatalog):
    """Its snapshot is a single piece that stands for the whole table. The ledger does not track the rows."""

    def __init__(self, summary: TableSummary, config: SourceConfig) -> None:
        super().__init__(config, summary.poll_s)
        self._summary = summary
        self._changes_at: LRUCache[str, int] = LRUCache(REMEMBERED_DIGESTS)

    def _look(self, now_s: float) -> None:
        self._summary.look(now_s)

    def touch(self, paths: Iterable[str]) -> None:
        """A whole table has no paths to check again."""

    def seal(self) -> None:
        """A whole table has no unlearnt pieces to fix."""

    def extent(self, since_s: float | None) -> Extent:
        extent = self._summary.extent(since_s)
        self._changes_at[extent.digest] = self._summary.changes
        return extent

    def changed_since(self, earlier: Extent | None) -> Amount:
        now = (
            self._summary.extent(earlier.since_s)
            if earlier
            else self._summary.extent(self._config.since_s(time.time()))
        )
        if earlier is None or now.digest == earlier.digest:
            return Amount(1, now.rows) if earlier is None and now.rows else Amount()
        changes = self._summary.changes - self._changes_at.get(earlier.digest, self._summary.changes)
        return Amount(1, max(changes, abs(now.rows - earlier.rows), 1))

    def snapshot(self, since_s: float | None) -> Iterator[Piece]:
        if (extent := self.extent(since_s)).rows:
            path = f"{prefix_of(self._config.name)}table"
            yield Piece(path, 0, 0, 0, extent.rows, None, 0, extent.digest, "", str(extent.version), time.time())
