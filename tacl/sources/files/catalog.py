"""The catalog of a source of files. It checks a file whenever the file, or its ledger entries, may have changed."""

import math
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from tacl.errors import TaclError
from tacl.sources.files import names
from tacl.sources.files.changes import ChangeFeed
from tacl.sources.files.current import CurrentData
from tacl.sources.files.inventory import NO_CONTRIBUTION, DueFile, FileProblem, Inventory
from tacl.sources.files.matching import FileCheck, Matcher
from tacl.sources.files.reader import LONG_DOUBT_S, FileReader, FileState, ReadResult
from tacl.sources.files.source import Files, IgnoredFiles
from tacl.sources.files.tree import FileStat, Tree, Visitor
from tacl.sources.pieces import Piece, source_of
from tacl.sources.protocol import CatalogContext, FileEvent, FileSample, PollPauses, SourceReport
from tacl.sources.unlearnt import UNREQUESTED, Entry
from tacl.store.history import Overtaken

# One step handles at most this many files or seconds, so that a large source does not delay other models.
SLICE_FILES, SLICE_S = 5000, 2.0
RETRY_UNREADABLE_S = 30.0
# If the clock gains this much at once it has been set, and that time does not count towards a file's settling.
CLOCK_JUMP_S = 2.0
# A large file that keeps changing is read for at most this share of the time.
READING_SHARE = 0.2
# How long to wait after a deletion, for more deletions or the file's return; and the longest wait for a series.
DELETION_S, LONGEST_DELETION_S = 3.0, 60.0


class FileCatalog:
    def __init__(self, source: Files, context: CatalogContext) -> None:
        self._source, self._context, self.config, self.tree = source, context, source.config, source.tree
        self._ledger, self._unlearnt, self._files = context.ledger, context.unlearnt, Inventory()
        self._current = CurrentData(self._files, self._ledger, self.config)
        self._matcher = Matcher(self.config, context, self._files, self.tree, self._stat)
        self._changes = ChangeFeed(self, context)
        self._scanned_s: float | None = None
        # Why each of these paths could not be listed.
        self._unlisted: dict[str, str] = {}
        self._ignored = FileSample()
        self._ahead_s, self._clock_jumped_s = time.time() - time.monotonic(), -math.inf
        # When the latest series of deletions began, and when it counts as over.
        self._deletions_s = (-math.inf, -math.inf)
        # Large files that were slow to read, each with the time before which it is not read again.
        self._postponed_s: dict[str, float] = {}
        self.replaced: set[str] = set()
        reader = FileReader(self.tree, self.config)
        known = (each for each in self._ledger.files() if source_of(each[0].path) == self.config.name)
        self._files.know(
            (piece, is_whole and not reader.lacks_times(piece), self._current.contribution(piece))
            for piece, is_whole in known
        )
        self.extent, self.changed_since, self.snapshot = (
            self._current.extent,
            self._current.changed_since,
            self._current.snapshot,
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
                self._check_due_files(now_s)
            elif self.config.gives_all and not self._current.has_baseline:
                self._matcher.release_old_holds()
                self._current.note_baseline()
        if now_s >= self._deletions_s[1]:
            self._deletions_s = (-math.inf, -math.inf)

    def look_now(self) -> None:
        self._changes.scan_now()

    def locate(self) -> Tree:
        self.tree = self._source.locate()
        self._matcher.use_tree(self.tree)
        if self._scanned_s is None or self.failure or self.tree.is_local:
            self.tree.check_is_loose()
        return self.tree

    def touch(self, paths: Iterable[str], due_s: float = 0.0, event: FileEvent | None = None) -> None:
        """Have these paths checked at `due_s`, along with the files that repeat their rows."""
        if self._ledger.has_repeats():
            paths = [each for path in paths for each in (path, *self._ledger.repeating(path))]
        self._touch(paths, due_s, event)

    def _touch(self, paths: Iterable[str], due_s: float = 0.0, event: FileEvent | None = None) -> None:
        own = (path for path in paths if not path.startswith("/") and source_of(path) == self.config.name)
        self._files.touch(filter(self._has_valid_name, own), due_s, event)

    def touch_waiting(self) -> None:
        self._files.touch_waiting()

    def has(self, path: str) -> bool:
        return self._files.stat(path) is not None

    def seal(self) -> None:
        """Nothing needs fixing: a file's pieces carry its fingerprint."""

    def obstacle(self, now_s: float) -> str:
        if self._changes.is_scanning or self._files.due_s == 0:
            return "its scan to end"
        if now_s < self._deletions_s[1]:
            return "deletions to end"
        return f"{blocker[0]}: {blocker[1]}" if (blocker := self._files.blocker()) else ""

    def report(self) -> SourceReport:
        unlisted = FileSample(len(self._unlisted), dict(islice(self._unlisted.items(), 5)))
        unreadable, alerts = unlisted.joined(self._files.problems(unreadable=True)), []
        missing = () if self.failure or self.tree.exists() else (self.config.shown,)
        if missing:
            alerts.append(f"there is nothing at {self.config.shown} yet")
        if (blocker := self._files.blocker()) and time.time() - blocker[2] > LONG_DOUBT_S and not unreadable.files:
            alerts.append(f"no update can start while {blocker[0]} is being replaced: {blocker[1]}")
        return SourceReport(self._files.problems(unreadable=False), unreadable, self._ignored, tuple(alerts), missing)

    def close(self) -> None:
        self._changes.close()

    def scan(self, under: str, on_folder: Callable[[str], None]) -> Iterator[None]:
        """List the files in the source, or in one of its folders. The iterator yields after each slice of files."""
        is_full, ignored, scan = under == self.tree.prefix, IgnoredFiles(), self._files.begin_scan()
        if is_full:
            self._unlisted = {}
        listed = self.tree.scan(under, Visitor(on_folder, self._cannot_list, ignored.add))
        found = (each for each in listed if self._has_valid_name(each[0]))
        while files := list(islice(found, SLICE_FILES)):
            now_s = time.time()
            # Another machine's clock is trusted only for files that were there from the start.
            trusted = self.tree.sees_all_writes or self._scanned_s is None
            self._files.list_files(files, scan, now_s, is_clock_trusted=trusted)
            if len(files) == SLICE_FILES:
                yield
        self._files.end_scan(under, scan)
        if is_full:
            self._scanned_s, self._ignored = time.time(), ignored.listed

    def _check_due_files(self, now_s: float) -> None:
        """Read a slice of the files that are due, and bring the ledger, the inventory and `unlearnt` up to date."""
        ahead_s = time.time() - time.monotonic()
        if ahead_s > self._ahead_s + CLOCK_JUMP_S:
            self._clock_jumped_s = now_s
        self._ahead_s, self._clock_jumped_s = ahead_s, min(self._clock_jumped_s, now_s)
        checks = self._read_slice(now_s)
        self._current.changed()
        emptied = {self._forget(check, now_s) for check in checks if check.stat is None and not check.error}
        for folder in emptied - {None}:
            self._touch(self._unlearnt.tables_in(posixpath.join(folder or "", "")))
        checks = [check for check in checks if check.stat is not None or check.error]
        checks.sort(key=lambda check: check.result.complete.rows if check.result.complete else 0)
        try:
            self._matcher.identify(checks, now_s)
            for check in checks:
                if not self.config.gives_all:
                    self._matcher.set_repeats_aside(check)
                self._record(check, now_s)
        except (Overtaken, FileNotFoundError):
            return  # The rest are still due.
        finally:
            self.tree.prefetch(())

    def _add_new_blobs(self, reader: FileReader, due: list[DueFile], now_s: float, stop_s: float) -> list[DueFile]:
        """Take in, all at once, the new blobs that match nothing known. Return the files that need a full check.

        A blob is a file with no rows, such as an image. A source may have millions, and nearly all are this simple.
        """
        if not self.tree.is_local or self._matcher.has_packed:
            return due
        ledger, unlearnt, current = self._ledger, self._unlearnt, self._current
        blobs, others = list[tuple[Piece, float]](), list[DueFile]()
        for each in due:
            path, stat, moved_s, piece = each.path, each.stat, each.moved_s, None
            if stat and moved_s and each.is_unread and not ledger.furthest(path):
                if time.monotonic() > stop_s:
                    break
                piece = reader.read_blob(path, stat, now_s - max(moved_s, self._clock_jumped_s))
            if (
                piece
                and moved_s
                and not (ledger.alike(piece.lead) or (unlearnt.has_offered and unlearnt.of_file(path)))
            ):
                blobs.append((piece, moved_s))
            else:
                others.append(each)
        self._files.keep_blobs([piece for piece, _ in blobs], current.contribution if self.config.gives_all else None)
        unlearnt.add_unrequested(self.config.name, [each for each in blobs if current.is_in_window(each[0], now_s)])
        return others

    def _read_slice(self, now_s: float) -> list[FileCheck]:
        reader = FileReader(self.tree, self.config, self._matcher.similar_file if self._matcher.has_lines else None)
        due = self._files.due(now_s, SLICE_FILES if self.tree.is_local else SLICE_FILES // 25)
        due = self._add_new_blobs(reader, due, now_s, time.monotonic() + SLICE_S)
        if not self.tree.is_local:
            unread = (each for each in due if not each.before and not reader.is_identified_by_etag(each.path))
            self.tree.prefetch((each.path, each.stat.size) for each in unread if each.stat)
        self._postponed_s = {path: until_s for path, until_s in self._postponed_s.items() if until_s > now_s}
        checks, stop_s = [], (began_s := time.monotonic()) + SLICE_S
        for each in due:
            if each.path in self._postponed_s:
                self._files.postpone(each.path, self._postponed_s[each.path])
                continue
            checks.append(self._check_file(reader, now_s, each))
            spent_s, began_s = time.monotonic() - began_s, time.monotonic()
            if spent_s > SLICE_S / 2 and each.before:
                self._postponed_s[each.path] = now_s + spent_s / READING_SHARE
            if began_s > stop_s:
                break
        return checks

    def _check_file(self, reader: FileReader, now_s: float, due: DueFile) -> FileCheck:
        path, stat, moved_s = due.path, due.stat, due.moved_s or now_s
        before = due.before or ((known := self._ledger.furthest(path)) and known.whole)
        waits_s = now_s if due.waits_s is None else due.waits_s
        try:
            # A new file that a scan has just listed needs no second stat here, since the reader takes one after
            # reading.
            if self.tree.is_local and not (stat and not before and due.waits_s is None and due.event is None):
                stat = self.tree.stat(path) if stat or self.tree.wants(path) else None
            if stat is None:
                return FileCheck(path, None, now_s, waits_s, before, ReadResult(None))
            if due.stat is None or stat.stamp != due.stat.stamp:
                moved_s = min(stat.changed_s, now_s) if self.tree.sees_all_writes else now_s
            still_s = max(now_s - max(moved_s, self._clock_jumped_s), 0.0)
            seen = FileState(path, stat, still_s, max(now_s - max(waits_s, self._clock_jumped_s), still_s), due.event)
            result = reader.read(seen, before)
            agrees = result.complete is None or self._matcher.renames.agrees(result.complete, stat)
            if not agrees and result.complete and result.complete.sketch and not result.hashes:
                result = reader.read(seen, None)
        except FileNotFoundError:
            return FileCheck(path, None, now_s, waits_s, before, ReadResult(None))
        except (OSError, TaclError) as error:
            why = getattr(error, "strerror", None) or str(error)
            return FileCheck(path, stat, moved_s, waits_s, before, ReadResult(None, why, RETRY_UNREADABLE_S), error)
        return FileCheck(path, stat, moved_s, waits_s, before, result, agrees=agrees)

    def _forget(self, check: FileCheck, now_s: float) -> str | None:
        """Drop a deleted file. If it had rows, return its folder, whose new files may turn out to be a compaction."""
        was_there = self._files.forget(check.path)
        self.replaced.discard(check.path)
        self._update_unlearnt(check, now_s)
        if was_there:
            self._touch(self._ledger.repeating(check.path))
        if self.config.gives_all and was_there and self._current.has_baseline:
            began_s = self._deletions_s[0] if self._deletions_s[0] > 0 else now_s
            pause_s = DELETION_S if self.config.settle is None else self.config.settle
            self._deletions_s = began_s, min(now_s + pause_s, began_s + LONGEST_DELETION_S)
        if check.before is None or check.before.rows_through < 2:
            return None
        self._matcher.compactions.deleted(check.before, now_s)
        return posixpath.dirname(check.path)

    def _record(self, check: FileCheck, now_s: float) -> None:
        complete, why, again_s, is_stuck, _ = check.result
        try:
            self._update_unlearnt(check, now_s)
        except OSError:
            again_s = 1.0
        lead, contribution = None, NO_CONTRIBUTION
        if complete and self.config.gives_all:
            contribution = self._current.contribution(complete)
        elif complete:
            lead = self._matcher.remember(complete)
        if check.before and complete and complete.stamp != check.before.stamp:
            self._touch(self._ledger.repeating(check.path))
        is_lasting = isinstance(check.error, TaclError | PermissionError)
        is_being_replaced = bool(why) and complete is None and check.before is not None and not is_lasting
        blocks = self.config.gives_all and (is_being_replaced or (is_stuck and complete is not None))
        # A growing file's wait for its last line starts anew whenever it has gained a complete row.
        waits_s = check.waits_s if why and (complete is None or complete == check.before) else None
        self._files.keep(
            DueFile(check.path, check.stat, check.moved_s, None, waits_s, complete or check.before),
            FileProblem(why or None, check.error is not None or is_stuck, blocks),
            now_s + max(again_s, 0.01) if again_s < math.inf else None,
            lead,
            contribution,
        )

    def _update_unlearnt(self, check: FileCheck, now_s: float) -> None:
        """Make the file's unrequested pieces its complete rows, less those that the ledger or an offer has."""
        path, complete, unlearnt = check.path, check.result.complete, self._unlearnt
        if complete and not self._current.is_in_window(complete, now_s):
            complete = None
        old = unlearnt.of_file(path) if check.before or unlearnt.has_offered else []
        if not old and not complete:
            return
        taken, new_offer = self._ledger.taken(path), UNREQUESTED
        if complete and not old and not taken:
            unlearnt.replace(path, old, [(complete, new_offer, check.moved_s)])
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
            is_gone = check.stat is None or check.error is not None
            if not is_gone and (not complete or self.tree.contains(piece, path, check.stat)):
                new.append((piece, offer, since_s))
            elif offer in unlearnt.failed_offers:
                unlearnt.changed_offers.add(new_offer := offer)
            elif self.config.gives_all and complete:
                self.replaced.add(path)
            # The old content is in an open request. Whether that gets learnt decides what the new content counts as.
            else:
                new.append((piece, offer, since_s))
                complete = None
        if complete:
            if path in self.replaced and taken and not any(complete.without(taken)):
                self.replaced.discard(path)
            since_s = min((since_s for _, offer, since_s in old if offer == UNREQUESTED), default=check.moved_s)
            new += [(part, new_offer, since_s) for part in complete.without([*taken, *(each[0].range for each in new)])]
        unlearnt.replace(path, old, new)

    def _stat(self, path: str) -> FileStat | None:
        if path.startswith("/"):
            return None
        if self.tree.is_local:
            return self.tree.stat(path) if self.tree.wants(path) else None
        return self._files.stat(path)

    def _cannot_list(self, path: str, error: OSError) -> None:
        self._unlisted[path.encode(errors="replace").decode() or "."] = error.strerror or str(error)

    def _has_valid_name(self, path: str) -> bool:
        if names.is_packed(path):
            self._matcher.has_packed = True
        if path.isascii() or path.encode(errors="replace").decode() == path:
            return True
        self._cannot_list(path, OSError("its name is not UTF-8; rename it"))
        return False
