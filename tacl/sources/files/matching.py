"""Matches files that were just read with known ones, so that no row is taken for new a second time."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from tacl.config.data import SourceConfig
from tacl.sources.files.compaction import Compactions
from tacl.sources.files.inventory import Inventory
from tacl.sources.files.reader import ReadResult
from tacl.sources.files.renames import Policy, RenameDetector
from tacl.sources.files.repeats import Overlap, Repeats
from tacl.sources.files.sketches import Sketch, SketchIndex
from tacl.sources.files.tree import FileStat, Tree
from tacl.sources.pieces import Piece, source_of
from tacl.sources.protocol import CatalogContext
from tacl.sources.unlearnt import UNREQUESTED
from tacl.store.records import Moved


class FileCheck(NamedTuple):
    """What one check of a file has found. `stat` is None if the file is gone."""

    path: str
    stat: FileStat | None
    # When the file last changed, and since when it has been incomplete.
    moved_s: float
    waits_s: float
    # All its rows as of the last check, or as the ledger has them.
    before: Piece | None
    result: ReadResult
    error: Exception | None = None
    # Whether its content is what the ledger has for this path. If not, it was renamed or rewritten.
    agrees: bool = True


class Matcher:
    """Finds renamed, rewritten, compacted, repeated and overlapping files in one source, and tells the ledger.

    The methods that write to the ledger raise Overtaken if another process has written to it first.
    """

    def __init__(
        self,
        config: SourceConfig,
        context: CatalogContext,
        files: Inventory,
        tree: Tree,
        stat_of: Callable[[str], FileStat | None],
    ) -> None:
        self._config, self._context, self._files, self._stat_of = config, context, files, stat_of
        self._ledger, self._unlearnt = context.ledger, context.unlearnt
        self._policy: Policy = config.rewritten or ("relearn" if config.gives_all else "hold")
        self.compactions = Compactions(self._ledger, stat_of)
        # Whether the source has any file of lines, and any compressed file. Until then, less needs matching.
        self.has_lines, self.has_packed = self._ledger.has_lines(), False
        self.use_tree(tree)

    def use_tree(self, tree: Tree) -> None:
        self.renames = RenameDetector(self._ledger, tree, self._stat_of, self._config.gives_all)
        self._repeats = Repeats(self._context, tree, self._stat_of, self._similar_files)

    def similar_file(self, leads: Iterable[str]) -> Piece | None:
        """A known file of lines that has one of these leads."""
        found = (piece for lead in leads for piece in self._similar_files(lead) if piece.header is not None)
        return next(found, None)

    def remember(self, piece: Piece) -> str | None:
        """Let later files be matched with this one. Return the lead to index it by, or None if none can match it."""
        if not (piece.sketch or self.has_packed):
            return None
        self.has_lines = self.has_lines or piece.header is not None
        self._sketches.add(piece.lead, piece.sketch)
        return piece.lead

    def release_old_holds(self) -> None:
        """Release rewritten and compacted files that were held under an earlier policy, if it is now "relearn"."""
        holds = (hold for hold in self._ledger.holds() if hold.reason in ("rewritten", "compacted"))
        own = [hold.id for hold in holds if source_of(hold.paths[0]) == self._config.name]
        if own and self._policy == "relearn":
            self._ledger.decide("release", own)

    def identify(self, checks: list[FileCheck], now_s: float) -> None:
        """Record which of the files are not new, but renamed, rewritten or compacted."""
        policy, renames = self._policy, self.renames
        pieces = {check.path: piece for check in checks if (piece := check.result.complete)}
        disagreeing = {check.path: check for check in checks if check.stat and not check.agrees}
        if policy != "relearn":
            for path, check in list(disagreeing.items()):
                if not self._ledger.furthest(path) and (found := self._overlap(check)) and found.is_exact:
                    renames.set_aside([pieces[disagreeing.pop(path).path]], "compacted", "ignore", Moved())
            joined = self.compactions.among(list(pieces.values()), now_s, renames_known=False) if disagreeing else []
            self._hold_compacted(joined, checks)
            for piece in joined:
                disagreeing.pop(piece.path, None)

        def is_unrelated(piece: Piece, old: Piece) -> bool:
            # A table with no row in common but the same number of rows may be the old one with every cell edited.
            hashes, is_as_long = disagreeing[piece.path].result.hashes, piece.rows == old.rows_through > 2
            return hashes is not None and not hashes.continues(old.sketch) and not (is_as_long and piece.header != 0)

        files = [(pieces[path], check.stat) for path, check in disagreeing.items() if check.stat]
        reordered = [each for each in files if self._is_reordered(each[0])]
        renames.reconcile(reordered, "ignore", is_unrelated)
        renames.reconcile([each for each in files if each not in reordered], policy, is_unrelated)
        if policy != "relearn":
            self._hold_compacted(self.compactions.among(list(pieces.values()), now_s, renames_known=True), checks)

    def set_repeats_aside(self, check: FileCheck) -> None:
        """Record the file's first rows that repeat another file's, and hold the rest if it overlaps a known file."""
        if (piece := check.result.complete) is None or check.stat is None:
            return
        # A file without rows can only repeat its own compressed twin, as `gzip --keep` leaves one.
        if piece.header is None and not piece.sketch and not (self.has_packed or self._ledger.repeats(piece.path)):
            return
        self._repeats.record(piece, check.stat)
        if self._policy == "relearn" or not (rest := list(piece.without(self._ledger.taken(piece.path)))):
            return
        is_offered = any(offer != UNREQUESTED for _, offer, _ in self._unlearnt.of_file(piece.path))
        if not is_offered and (found := self._overlap(check)):
            others = ", ".join(path.split("/", 2)[2] if path.startswith("/") else path for path in found.paths[:3])
            policy = "ignore" if found.is_exact else self._policy
            self.renames.set_aside(rest, "compacted", policy, Moved(), f"it has rows of {others} among others")

    def _is_reordered(self, piece: Piece) -> bool:
        """Whether the file has exactly the rows that were learnt from its path."""
        old = self._ledger.furthest(piece.path, firm=True)
        if old is None or not old.sketch or any(self._ledger.unlearnt(old.whole)):
            return False
        return piece.rows == old.rows_through and Sketch.of(piece.sketch) == Sketch.of(old.sketch)

    def _hold_compacted(self, pieces: list[Piece], checks: list[FileCheck]) -> None:
        """Of files that replaced deleted ones, skip those that have exactly their rows, and hold the others."""
        paths = {piece.path for piece in pieces}
        found = {check.path: self._overlap(check) for check in checks if check.path in paths}
        exact = [piece for piece in pieces if (overlap := found[piece.path]) and overlap.is_exact]
        self.renames.set_aside(exact, "compacted", "ignore", Moved())
        others, detail = [each for each in pieces if each not in exact], "it took the place of files that are learnt"
        self.renames.set_aside(others, "compacted", self._policy, Moved(), detail)

    def _overlap(self, check: FileCheck) -> Overlap | None:
        piece, hashes = check.result.complete, check.result.hashes
        if piece is None or hashes is None or check.stat is None:
            return None
        return self._repeats.overlap(piece, check.stat, hashes, self._sketches)

    @cached_property
    def _sketches(self) -> SketchIndex:
        return SketchIndex(self._files.database, self._ledger.sketches())

    def _similar_files(self, lead: str) -> list[Piece]:
        """The known files of this source that have this lead, the longest first."""
        paths = (path for path in self._ledger.alike(lead) if source_of(path) == self._config.name)
        found = {path: known for path in paths if (known := self._ledger.furthest(path))}
        for piece in self._files.with_lead(lead):
            if piece.path not in found or piece.checked > found[piece.path].checked:
                found[piece.path] = piece
        return sorted(found.values(), key=lambda piece: -piece.checked)
