"""Follows a table, for a model that learns each of its rows once, or for one that gets all that it holds."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Protocol

import structlog

from tacl.bus.messages import new_id
from tacl.config.data import SourceConfig
from tacl.errors import TaclError
from tacl.sources.pieces import Piece, prefix_of, source_of
from tacl.sources.protocol import Context, Pace, Report
from tacl.sources.tables.following import Follower
from tacl.sources.tables.hashes import Hashes
from tacl.sources.tables.portions import Portion, Portions, Stored
from tacl.sources.tables.rows import Rows
from tacl.sources.unlearnt import UNREQUESTED
from tacl.store.history import Overtaken
from tacl.store.records import Held
from tacl.views.data import Amount, Extent

log = structlog.get_logger()

REMEMBERED_DIGESTS = 1000


class _Polled:
    replaced: Iterable[str] = ()
    backlog_s = math.inf

    def __init__(self, config: SourceConfig, poll_s: float) -> None:
        self._config, self._poll_s = config, poll_s
        self.failure, self.due_s = "", 0.0
        self.scanned_s: float | None = None

    def step(self, now_s: float, pace: Pace) -> None:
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

    def report(self) -> Report:
        return Report()

    def close(self) -> None:
        """It keeps no connection open."""


class NewRows(_Polled):
    """The rows that it has found become a portion when they are asked for. Until then their piece is a stand-in."""

    def __init__(self, rows: Rows, config: SourceConfig, context: Context) -> None:
        super().__init__(config, rows.poll_s)
        self._ledger, self._unlearnt = context.ledger, context.unlearnt
        self._portions, self._count = Portions(context.ledger.history, config.name), 0
        self._follower = Follower(rows, lambda: self._portions.past(self._count))
        self._pieces: dict[str, tuple[Piece, str]] = {}
        self._touched: set[str] = set()
        self._found_path, self._found_s = f"{prefix_of(config.name)}rows", math.inf

    def step(self, now_s: float, pace: Pace) -> None:
        super().step(now_s, pace)
        self._account()

    def _look(self, now_s: float) -> None:
        self._take_in_portions()
        self._follower.look(now_s)
        found = self._follower.found
        self._found_s = min(self._found_s, now_s) if found.rows else math.inf
        if found.changed.rows or len(found.gone) or (found.rows and self._has_other_past()):
            self.seal()

    def touch(self, paths: Iterable[str]) -> None:
        self._touched.update(path for path in paths if path in self._pieces)

    def seal(self) -> None:
        follower = self._follower
        while (found := follower.found).rows or found.changed.rows or len(found.gone):
            added, changed, doubt = found.added, found.changed, "they may be learnt rows that have changed or come back"
            if self._has_other_past():
                added, changed, doubt = (
                    Hashes(),
                    added,
                    "the model may have learnt them before its source was this table",
                )
            before = self._portions.read(self._count) if found.is_appended else None
            after, written_s = before and before.portion.cursor, min(self._found_s, time.time())
            portion = Portion(
                self._count + 1,
                new_id(),
                written_s,
                after,
                follower.cursor or "",
                added.rows,
                changed.rows,
                found.bytes,
                doubt,
            )
            try:
                self._portions.write(Stored(portion, added, changed, found.gone))
            except FileExistsError:
                self._take_in_portions()
                follower.look(time.time())
            else:
                follower.sealed()
                self._add(portion)
        self._found_s = math.inf
        self._account()

    def extent(self, since_s: float | None) -> Extent:
        return Extent(version=self._follower.version)

    def changed_since(self, earlier: Extent | None) -> Amount:
        return Amount()

    def snapshot(self, since_s: float | None) -> Iterator[Piece]:
        return iter(())

    def _has_other_past(self) -> bool:
        """It has been read as loose files, or given whole."""
        name, ledger = self._config.name, self._ledger
        if self._count or not ledger.standing.live:
            return False
        return name in ledger.live_extents or any(source_of(piece.path) == name for piece, _ in ledger.files())

    def _take_in_portions(self) -> None:
        cursor = None
        while stored := self._portions.read(self._count + 1):
            self._add(stored.portion)
            cursor = stored.portion.cursor
        if cursor is not None:
            self._follower.restart(cursor)

    def _add(self, portion: Portion) -> None:
        self._count = portion.number
        for piece in portion.pieces(self._config.name):
            self._pieces[piece.path] = piece, portion.doubt if piece.lead.endswith("changed") else ""
            self._touched.add(piece.path)

    def _account(self) -> None:
        unlearnt, found, policy = self._unlearnt, self._follower.found, self._config.rewritten or "hold"
        while self._touched:
            piece, doubt = self._pieces[
                path := min(self._touched) if len(self._touched) < 100 else next(iter(self._touched))
            ]
            if doubt and policy == "hold" and not self._ledger.furthest(path):
                with suppress(Overtaken):
                    self._hold(piece, doubt)
                continue
            old, is_wanted = unlearnt.of_file(path), not self._ledger.taken(path) and not (doubt and policy == "ignore")
            offered = [entry for entry in old if entry[1] != UNREQUESTED]
            unlearnt.replace(path, old, (offered or [(piece, UNREQUESTED, piece.written_s)]) if is_wanted else [])
            self._touched.discard(path)
        path = self._found_path
        stand_in = Piece(path, 0, found.bytes, 0, found.rows, None, found.bytes, "", "", "", 0.0)
        unlearnt.replace(path, unlearnt.of_file(path), [(stand_in, UNREQUESTED, self._found_s)] * bool(found.rows))

    def _hold(self, piece: Piece, doubt: str) -> None:
        history = self._ledger.history
        if data := history.write_pieces(f"data/{new_id()}.jsonl", [piece]):
            self._ledger.commit(Held(reason="rewritten", data=data, detail=doubt))
            log.warning(
                "data held", model=history.name, reason="rewritten", what=doubt, see=f"tacl held {history.name}"
            )


class Summary(Protocol):
    """What a table holds now."""

    poll_s: float

    @property
    def changes(self) -> int:
        """How many rows have come, gone or changed since it first looked."""

    def look(self, now_s: float) -> None: ...

    def extent(self, since_s: float | None) -> Extent: ...


class WholeTable(_Polled):
    """Its snapshot is one piece, of which the ledger keeps no account."""

    def __init__(self, summary: Summary, config: SourceConfig) -> None:
        super().__init__(config, summary.poll_s)
        self._summary = summary
        self._changes_at: dict[str, int] = {}

    def _look(self, now_s: float) -> None:
        self._summary.look(now_s)

    def touch(self, paths: Iterable[str]) -> None:
        """It has no paths."""

    def seal(self) -> None:
        """It has no unlearnt pieces."""

    def extent(self, since_s: float | None) -> Extent:
        extent = self._summary.extent(since_s)
        self._changes_at.pop(extent.digest, None)
        self._changes_at[extent.digest] = self._summary.changes
        if len(self._changes_at) > REMEMBERED_DIGESTS:
            del self._changes_at[next(iter(self._changes_at))]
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
