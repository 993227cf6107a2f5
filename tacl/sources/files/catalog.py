"""Every file in a source, looked at again whenever it or the ledger may have changed."""

import math
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from tacl.errors import TaclError
from tacl.sources.files import names
from tacl.sources.files.changes import Changes
from tacl.sources.files.compaction import Compactions
from tacl.sources.files.contents import Contents
from tacl.sources.files.identity import Identity, Policy
from tacl.sources.files.inventory import Due, Holding, Inventory, Trouble
from tacl.sources.files.reader import LONG_DOUBT_S, Reader, Reading, Sighting
from tacl.sources.files.repeats import Overlap, Repeats
from tacl.sources.files.sketches import Index, Sketch
from tacl.sources.files.source import Files, Ignored
from tacl.sources.files.tree import Stat, Tree, Visitor
from tacl.sources.pieces import Piece, source_of
from tacl.sources.protocol import CatalogContext, FileEvent, FileSample, PollPauses, SourceReport
from tacl.sources.unlearnt import UNREQUESTED, Entry
from tacl.store.history import Overtaken
from tacl.store.records import Moved

# Work comes in slices of at most this many files or seconds, so that a large source holds nothing else up.
SLICE_FILES, SLICE_S = 5000, 2.0
RETRY_UNREADABLE_S = 30.0
# A clock that gains this much at once has been set, and that time has not passed for any writer.
LEAP_S = 2.0
# A large file that keeps changing is read for at most this share of the time.
READING_SHARE = 0.2
# After a deletion, more may follow or the file may be put back. Deletions that go on are waited for only so long.
DELETION_S, LONGEST_DELETION_S = 3.0, 60.0


class _Look(NamedTuple):
    path: str
    stat: Stat | None
    moved_s: float
    waits_s: float
    before: Piece | None
    reading: Reading
    error: Exception | None = None
    agrees: bool = True


class FileCatalog:
    def __init__(self, source: Files, context: CatalogContext) -> None:
        self._source, self._context, self.config, self.tree = source, context, source.config, source.tree
        self._ledger, self._unlearnt, self._files = context.ledger, context.unlearnt, Inventory()
        self._policy: Policy = self.config.rewritten or ("relearn" if self.config.gives_all else "hold")
        self._contents = Contents(self._files, self._ledger, self.config)
        self._compactions = Compactions(self._ledger, self._stat)
        self._changes = Changes(self, context)
        self._sketches: Index | None = None
        self._has_lines, self._has_packed = self._ledger.has_lines(), False
        self._scanned_s: float | None = None
        self._unlisted: dict[str, str] = {}
        self._ignored = FileSample()
        self._ahead_s, self._leapt_s = time.time() - time.monotonic(), -math.inf
        # When the latest run of deletions began, and when it counts as over.
        self._deletions_s = (-math.inf, -math.inf)
        self._rested_s: dict[str, float] = {}
        self.replaced: set[str] = set()
        reader = Reader(self.tree, self.config)
        known = (each for each in self._ledger.files() if source_of(each[0].path) == self.config.name)
        self._files.know(
            (piece, is_whole and not reader.lacks_times(piece), self._contents.holding(piece))
            for piece, is_whole in known
        )
        self.extent, self.changed_since, self.snapshot = (
            self._contents.extent,
            self._contents.changed_since,
            self._contents.snapshot,
        )

    @property
    def failure(self) -> str:
        return self._changes.error

    @property
    def scanned_s(self) -> float | None:
        return time.time() if self._scanned_s and self.is_notified else self._scanned_s

    @property
    def is_notified(self) -> bool:
        return self._changes.is_notified

    @property
    def due_s(self) -> float:
        return min(self.backlog_s, self._changes.due_s)

    @property
    def backlog_s(self) -> float:
        if self._changes.is_scanning:
            return 0.0
        if self._scanned_s is None or self.failure:
            return math.inf
        return min(self._files.due_s, self._deletions_s[1] if self._deletions_s[1] > 0 else math.inf)

    def step(self, now_s: float, pace: PollPauses) -> None:
        self._changes.step(now_s, pace)
        if self._scanned_s is not None and not self.failure and not self._changes.is_scanning:
            if self._files.due_s <= now_s:
                self._examine(now_s)
            elif self.config.gives_all and not self._contents.has_baseline:
                self._release_rewritten()
                self._contents.note_baseline()
        if now_s >= self._deletions_s[1]:
            self._deletions_s = (-math.inf, -math.inf)

    def look_now(self) -> None:
        self._changes.scan_now()

    def locate(self) -> Tree:
        self.tree = self._source.locate()
        if self._scanned_s is None or self.failure or self.tree.is_local:
            self.tree.check_is_loose()
        return self.tree

    def touch(self, paths: Iterable[str], due_s: float = 0.0, event: FileEvent | None = None) -> None:
        """Have these paths looked at, and the files that repeat their rows."""
        if self._ledger.has_repeats():
            paths = [each for path in paths for each in (path, *self._ledger.repeating(path))]
        self._touch(paths, due_s, event)

    def _touch(self, paths: Iterable[str], due_s: float = 0.0, event: FileEvent | None = None) -> None:
        own = (path for path in paths if not path.startswith("/") and source_of(path) == self.config.name)
        self._files.touch(filter(self._can_name, own), due_s, event)

    def touch_waiting(self) -> None:
        self._files.touch_waiting()

    def has(self, path: str) -> bool:
        return self._files.stat(path) is not None

    def seal(self) -> None:
        """A file's pieces are fixed by their fingerprints."""

    def obstacle(self, now_s: float) -> str:
        if self._changes.is_scanning or self._files.due_s == 0:
            return "its scan to end"
        if now_s < self._deletions_s[1]:
            return "deletions to end"
        return f"{blocker[0]}: {blocker[1]}" if (blocker := self._files.blocker()) else ""

    def report(self) -> SourceReport:
        unlisted = FileSample(len(self._unlisted), dict(islice(self._unlisted.items(), 5)))
        unreadable, alerts = unlisted.joined(self._files.troubles(unreadable=True)), []
        missing = () if self.failure or self.tree.exists() else (self.config.shown,)
        if missing:
            alerts.append(f"there is nothing at {self.config.shown} yet")
        if (blocker := self._files.blocker()) and time.time() - blocker[2] > LONG_DOUBT_S and not unreadable.files:
            alerts.append(f"no update can start while {blocker[0]} is being replaced: {blocker[1]}")
        return SourceReport(self._files.troubles(unreadable=False), unreadable, self._ignored, tuple(alerts), missing)

    def close(self) -> None:
        self._changes.close()

    def scan(self, under: str, on_folder: Callable[[str], None]) -> Iterator[None]:
        """List the source or a folder in it, a slice at each step."""
        is_full, ignored, scan = under == self.tree.prefix, Ignored(), self._files.begin_scan()
        if is_full:
            self._unlisted = {}
        listed = self.tree.scan(under, Visitor(on_folder, self._cannot_list, ignored.add))
        found = (each for each in listed if self._can_name(each[0]))
        while files := list(islice(found, SLICE_FILES)):
            now_s = time.time()
            # Another machine's clock is trusted only for files that were there from the start.
            trusted = self.tree.is_near or self._scanned_s is None
            self._files.list_files(
                ((path, stat, min(stat.changed_s, now_s) if trusted else now_s) for path, stat in files), scan
            )
            if len(files) == SLICE_FILES:
                yield
        self._files.end_scan(under, scan)
        if is_full:
            self._scanned_s, self._ignored = time.time(), ignored.listed

    def _release_rewritten(self) -> None:
        """Such holds are from a time when the model, or an earlier release by default, asked for them."""
        holds = (hold for hold in self._ledger.holds() if hold.reason in ("rewritten", "compacted"))
        if self._policy == "relearn" and (
            own := [each.id for each in holds if source_of(each.paths[0]) == self.config.name]
        ):
            self._ledger.decide("release", own)

    def _examine(self, now_s: float) -> None:
        """Look at a slice of the files that are due."""
        ahead_s = time.time() - time.monotonic()
        if ahead_s > self._ahead_s + LEAP_S:
            self._leapt_s = now_s
        self._ahead_s, self._leapt_s = ahead_s, min(self._leapt_s, now_s)
        looks = self._read_slice(now_s)
        self._contents.changed()
        emptied = {self._forget(look, now_s) for look in looks if look.stat is None and not look.error}
        for folder in emptied - {None}:
            self._touch(self._unlearnt.tables_in(posixpath.join(folder or "", "")))
        looks = [look for look in looks if look.stat is not None or look.error]
        looks.sort(key=lambda look: look.reading.complete.rows if look.reading.complete else 0)
        identity = Identity(self._ledger, self.tree, self._stat)
        repeats = Repeats(self._context, self.tree, self._stat, self._relatives)
        try:
            self._identify(identity, repeats, looks, now_s)
            for look in looks:
                if not self.config.gives_all and look.stat and look.reading.complete:
                    self._set_repeats_aside(identity, repeats, look, look.reading.complete, look.stat)
                self._keep(look, now_s)
        except (Overtaken, FileNotFoundError):
            return  # The rest are still due.
        finally:
            self.tree.prefetch(())

    def _read_slice(self, now_s: float) -> list[_Look]:
        reader = Reader(self.tree, self.config, self._relative if self._has_lines else None)
        identity = Identity(self._ledger, self.tree, self._stat)
        due = self._files.due(now_s, SLICE_FILES if self.tree.is_local else SLICE_FILES // 25)
        if not self.tree.is_local:
            unread = (each for each in due if not each.before and not reader.is_known_by_its_stamp(each.path))
            self.tree.prefetch((each.path, each.stat.size) for each in unread if each.stat)
        self._rested_s = {path: until_s for path, until_s in self._rested_s.items() if until_s > now_s}
        looks, stop_s = [], (began_s := time.monotonic()) + SLICE_S
        for each in due:
            if each.path in self._rested_s:
                self._files.postpone(each.path, self._rested_s[each.path])
                continue
            looks.append(self._look(reader, identity, now_s, each))
            spent_s, began_s = time.monotonic() - began_s, time.monotonic()
            if spent_s > SLICE_S / 2 and each.before:
                self._rested_s[each.path] = now_s + spent_s / READING_SHARE
            if began_s > stop_s:
                break
        return looks

    def _look(self, reader: Reader, identity: Identity, now_s: float, due: Due) -> _Look:
        path, stat, moved_s = due.path, due.stat, due.moved_s or now_s
        before = due.before or ((known := self._ledger.furthest(path)) and known.whole)
        waits_s = now_s if due.waits_s is None else due.waits_s
        try:
            # A scan has just seen a new file, and the reader looks again when it is through.
            if self.tree.is_local and not (stat and not before and due.waits_s is None and due.event is None):
                stat = self.tree.stat(path) if stat or self.tree.wants(path) else None
            if stat is None:
                return _Look(path, None, now_s, waits_s, before, Reading(None))
            if due.stat is None or stat.stamp != due.stat.stamp:
                moved_s = min(stat.changed_s, now_s) if self.tree.is_near else now_s
            still_s = max(now_s - max(moved_s, self._leapt_s), 0.0)
            seen = Sighting(path, stat, still_s, max(now_s - max(waits_s, self._leapt_s), still_s), due.event)
            reading = reader.read(seen, before)
            agrees = reading.complete is None or identity.agrees(reading.complete, stat)
            if not agrees and reading.complete and reading.complete.sketch and not reading.hashes:
                reading = reader.read(seen, None)
        except FileNotFoundError:
            return _Look(path, None, now_s, waits_s, before, Reading(None))
        except (OSError, TaclError) as error:
            why = getattr(error, "strerror", None) or str(error)
            return _Look(path, stat, moved_s, waits_s, before, Reading(None, why, RETRY_UNREADABLE_S), error)
        return _Look(path, stat, moved_s, waits_s, before, reading, agrees=agrees)

    def _identify(self, identity: Identity, repeats: Repeats, looks: list[_Look], now_s: float) -> None:
        """Record which of the files are not new, but renamed, rewritten or compacted."""
        policy, pieces = self._policy, {look.path: piece for look in looks if (piece := look.reading.complete)}
        strange = {look.path: look for look in looks if look.stat and not look.agrees}
        if policy != "relearn":
            for path, look in list(strange.items()):
                if not self._ledger.furthest(path) and (found := self._overlap(repeats, look)) and found.is_exact:
                    identity.set_aside([pieces[strange.pop(path).path]], "compacted", "ignore", Moved())
            joined = self._compactions.among(list(pieces.values()), now_s, renames_known=False) if strange else []
            self._hold_compacted(identity, repeats, joined, looks)
            for piece in joined:
                strange.pop(piece.path, None)

        def is_fresh(piece: Piece, old: Piece) -> bool:
            # As many rows as before are what a table looks like whose every cell was edited.
            hashes, is_as_long = strange[piece.path].reading.hashes, piece.rows == old.rows_through > 2
            return hashes is not None and not hashes.continues(old.sketch) and not (is_as_long and piece.header != 0)

        def is_reordered(piece: Piece) -> bool:
            old = self._ledger.furthest(piece.path, firm=True)
            if old is None or not old.sketch or any(self._ledger.unlearnt(old.whole)):
                return False
            return piece.rows == old.rows_through and Sketch.of(piece.sketch) == Sketch.of(old.sketch)

        files = [(pieces[path], look.stat) for path, look in strange.items() if look.stat]
        reordered = [each for each in files if is_reordered(each[0])]
        identity.mend(reordered, "ignore", is_fresh)
        identity.mend([each for each in files if each not in reordered], policy, is_fresh)
        if policy != "relearn":
            joined = self._compactions.among(list(pieces.values()), now_s, renames_known=True)
            self._hold_compacted(identity, repeats, joined, looks)

    def _hold_compacted(self, identity: Identity, repeats: Repeats, pieces: list[Piece], looks: list[_Look]) -> None:
        paths = {piece.path for piece in pieces}
        found = {look.path: self._overlap(repeats, look) for look in looks if look.path in paths}
        exact = [piece for piece in pieces if (overlap := found[piece.path]) and overlap.is_exact]
        identity.set_aside(exact, "compacted", "ignore", Moved())
        detail = "it took the place of files that are learnt"
        identity.set_aside([each for each in pieces if each not in exact], "compacted", self._policy, Moved(), detail)

    def _set_repeats_aside(self, identity: Identity, repeats: Repeats, look: _Look, piece: Piece, stat: Stat) -> None:
        if piece.header is None and not piece.sketch and not self._has_packed_twin(piece.path):
            return
        repeats.settle(piece, stat)
        if self._policy == "relearn" or not (rest := list(piece.without(self._ledger.taken(piece.path)))):
            return
        is_offered = any(offer != UNREQUESTED for _, offer, _ in self._unlearnt.of_file(piece.path))
        if not is_offered and (found := self._overlap(repeats, look)):
            others = ", ".join(path.split("/", 2)[2] if path.startswith("/") else path for path in found.paths[:3])
            policy = "ignore" if found.is_exact else self._policy
            identity.set_aside(rest, "compacted", policy, Moved(), f"it has rows of {others} among others")

    def _has_packed_twin(self, path: str) -> bool:
        """As `gzip --keep` leaves one. The twin that is looked at second is the repeat."""
        return self._has_packed or bool(self._ledger.repeats(path))

    def _overlap(self, repeats: Repeats, look: _Look) -> Overlap | None:
        piece, hashes = look.reading.complete, look.reading.hashes
        if piece is None or hashes is None or look.stat is None:
            return None
        return repeats.overlap(piece, look.stat, hashes, self._index())

    def _index(self) -> Index:
        if self._sketches is None:
            self._sketches = Index(self._files.database)
            self._sketches.add(self._ledger.sketches())
        return self._sketches

    def _relatives(self, lead: str) -> list[Piece]:
        """The files of this source that begin so, the longest first."""
        paths = (path for path in self._ledger.alike(lead) if source_of(path) == self.config.name)
        found = {path: known for path in paths if (known := self._ledger.furthest(path))}
        for piece in self._files.with_lead(lead):
            if piece.path not in found or piece.checked > found[piece.path].checked:
                found[piece.path] = piece
        return sorted(found.values(), key=lambda piece: -piece.checked)

    def _relative(self, leads: Iterable[str]) -> Piece | None:
        found = (piece for lead in leads for piece in self._relatives(lead) if piece.header is not None)
        return next(found, None)

    def _forget(self, look: _Look, now_s: float) -> str | None:
        """Return the file's folder if a new table there may now turn out to be a compaction."""
        was_there = self._files.forget(look.path)
        self.replaced.discard(look.path)
        self._account(look, now_s)
        if was_there:
            self._touch(self._ledger.repeating(look.path))
        if self.config.gives_all and look.before and self._contents.has_baseline:
            began_s = self._deletions_s[0] if self._deletions_s[0] > 0 else now_s
            pause_s = DELETION_S if self.config.settle is None else self.config.settle
            self._deletions_s = began_s, min(now_s + pause_s, began_s + LONGEST_DELETION_S)
        if look.before is None or look.before.rows_through < 2:
            return None
        self._compactions.deleted(look.before, now_s)
        return posixpath.dirname(look.path)

    def _keep(self, look: _Look, now_s: float) -> None:
        complete, why, again_s, is_stuck, _ = look.reading
        try:
            self._account(look, now_s)
        except OSError:
            again_s = 1.0
        lead, holding = None, Holding()
        if complete and self.config.gives_all:
            holding = self._contents.holding(complete)
        elif complete and (complete.sketch or self._has_packed):
            lead, self._has_lines = complete.lead, self._has_lines or complete.header is not None
            self._index().add([(lead, complete.sketch)])
        if look.before and complete and complete.stamp != look.before.stamp:
            self._touch(self._ledger.repeating(look.path))
        is_lasting = isinstance(look.error, TaclError | PermissionError)
        is_away = bool(why) and complete is None and look.before is not None and not is_lasting
        blocks = self.config.gives_all and (is_away or (is_stuck and complete is not None))
        # Each row that is passed on from a growing file starts its wait afresh.
        waits_s = look.waits_s if why and (complete is None or complete == look.before) else None
        self._files.keep(
            Due(look.path, look.stat, look.moved_s, None, waits_s, complete or look.before),
            Trouble(why or None, look.error is not None or is_stuck, blocks),
            now_s + max(again_s, 0.01) if again_s < math.inf else None,
            lead,
            holding,
        )

    def _account(self, look: _Look, now_s: float) -> None:
        """Unrequested is what is complete, less what the ledger or an offer has."""
        path, complete, unlearnt = look.path, look.reading.complete, self._unlearnt
        if complete and not self._contents.is_in_window(complete, now_s):
            complete = None
        old = unlearnt.of_file(path) if look.before or unlearnt.has_offered else []
        if not old and not complete:
            return
        taken, owner = self._ledger.taken(path), UNREQUESTED
        if complete and not old and not taken:
            unlearnt.replace(path, old, [(complete, owner, look.moved_s)])
            return
        if (
            complete
            and taken
            and complete.header is not None
            and (known := self._ledger.furthest(path))
            and known.header is None
        ):
            complete = None  # It was learnt as a whole, before its rows could be counted.
        offered = [(part, offer, s) for piece, offer, s in old if offer != UNREQUESTED for part in piece.without(taken)]
        new: list[Entry] = []
        for piece, offer, since_s in offered:
            is_gone = look.stat is None or look.error is not None
            if not is_gone and (not complete or self.tree.contains(piece, path, look.stat)):
                new.append((piece, offer, since_s))
            elif offer in unlearnt.failed_offers:
                unlearnt.changed_offers.add(owner := offer)
            elif self.config.gives_all and complete:
                self.replaced.add(path)
            else:  # Whether the old content gets learnt decides what the new one is.
                new.append((piece, offer, since_s))
                complete = None
        if complete:
            if path in self.replaced and taken and not any(complete.without(taken)):
                self.replaced.discard(path)
            since_s = min((since_s for _, offer, since_s in old if offer == UNREQUESTED), default=look.moved_s)
            new += [(part, owner, since_s) for part in complete.without([*taken, *(each[0].range for each in new)])]
        unlearnt.replace(path, old, new)

    def _stat(self, path: str) -> Stat | None:
        if path.startswith("/"):
            return None
        if self.tree.is_local:
            return self.tree.stat(path) if self.tree.wants(path) else None
        return self._files.stat(path)

    def _cannot_list(self, path: str, error: OSError) -> None:
        self._unlisted[path.encode(errors="replace").decode() or "."] = error.strerror or str(error)

    def _can_name(self, path: str) -> bool:
        self._has_packed = self._has_packed or names.is_packed(path)
        if path.isascii() or path.encode(errors="replace").decode() == path:
            return True
        self._cannot_list(path, OSError("its name is not UTF-8; rename it"))
        return False
