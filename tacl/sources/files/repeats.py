"""Keeps rows that stand in several files from being learnt from more than one of them."""

import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tacl.sources.files import names
from tacl.sources.files.sketches import TELLING, Index, RowHashes, Sketch
from tacl.sources.files.tree import Stat, Tree
from tacl.sources.pieces import Piece, Range, joined
from tacl.sources.protocol import CatalogContext
from tacl.sources.unlearnt import UNREQUESTED
from tacl.store.records import Repeat, Repeated


class Overlap(NamedTuple):
    """Known files whose rows are in another file. If `is_exact`, they are learnt, and it has just their rows."""

    paths: list[str]
    is_exact: bool


class Repeats:
    """The file in which rows were first seen owns them. Methods that write raise Overtaken if the ledger was behind.

    `relatives` gives the known files that have a lead, whether or not they are still there.
    """

    def __init__(
        self,
        context: CatalogContext,
        tree: Tree,
        stat_of: Callable[[str], Stat | None],
        relatives: Callable[[str], Iterable[Piece]],
    ) -> None:
        self._ledger, self._unlearnt, self._tree = context.ledger, context.unlearnt, tree
        self._stat_of, self._relatives = stat_of, relatives

    def settle(self, piece: Piece, stat: Stat) -> None:
        """Record which of a file's first rows repeat another file's, as in a copy or a cumulative export."""
        ledger, path = self._ledger, piece.path
        before = ledger.repeats(path)
        repeats = [Repeat(part, each.origin) for each in before for part in self._covered(each)]
        freed = tuple(dict.fromkeys(each.origin for each in before if each not in repeats))
        offered = [each.range for each, offer, _ in self._unlearnt.of_file(path) if offer != UNREQUESTED]
        settled = [*ledger.taken(path, repeats=False), *offered, *(each.piece.range for each in repeats)]
        for other in self._relatives(piece.lead) if any(piece.without(settled)) else ():
            if shared := self._shared_start(piece, stat, other):
                for origin, part in self._owners(other.path):
                    for own in _within(shared, part).without(settled) if origin != path else ():
                        repeats.append(Repeat(own, origin))
                        settled.append(own.range)
                settled = joined(settled)
        if repeats != before:
            ledger.commit(Repeated(path=path, repeats=tuple(repeats), freed=freed))

    def overlap(self, piece: Piece, stat: Stat, hashes: RowHashes, index: Index) -> Overlap | None:
        """With files that it does not simply begin with."""
        rows, found, whole = hashes.rows, [], []
        # Where rows have few possible values, the share that comes twice in one file also comes in others by chance.
        counts = np.unique(rows, return_counts=True)[1]
        chance = 1 - int((counts == 1).sum()) / max(len(rows), 1)
        for other in (each for lead in index.leads_in(rows) for each in self._relatives(lead)):
            sketch = Sketch.of(other.sketch)
            if other.path == piece.path or not sketch.is_telling or not self._counts(other, piece):
                continue
            hits = int(np.isin(sketch.rows, rows).sum())
            if hits == len(sketch.rows):
                whole.append(other)
            # Files that begin alike share a row, if only a log's first line.
            is_start = other.lead == piece.lead
            is_telling = hits >= (2 if is_start else TELLING * len(sketch.rows)) + chance * len(sketch.rows)
            if is_telling and not (is_start and self._is_nested(piece, stat, other)):
                found.append(other.path)
        if not found:
            return None
        total = sum(Sketch.of(other.sketch).total for other in whole) % 2**32
        is_same = total == Sketch.of(piece.sketch).total and sum(other.rows_through for other in whole) == piece.rows
        return Overlap(found, is_same and not any(any(self._ledger.unlearnt(other.whole)) for other in whole))

    def _counts(self, other: Piece, piece: Piece) -> bool:
        """A later file that is itself held for overlapping is no reason to hold this one."""
        if _are_other_partitions(other.path, piece.path) and self._stat_of(other.path):
            return False
        if self._ledger.taken(other.path):
            return other.written_s <= piece.written_s or not self._ledger.is_held_as(other.path, "compacted")
        return bool(self._unlearnt.of_file(other.path)) and self._stat_of(other.path) is not None

    def _is_nested(self, piece: Piece, stat: Stat, other: Piece) -> bool:
        shared = self._shared_start(piece, stat, other)
        return shared is not None and shared.checked == min(piece.checked, other.checked)

    def _shared_start(self, piece: Piece, stat: Stat, other: Piece) -> Piece | None:
        """The rows at the start of this file that are also at the start of the other."""
        tree, path = self._tree, piece.path
        if other.path == path or other.header != piece.header or _are_other_partitions(other.path, path):
            return None
        # Equal files whose rows are not counted may be labels of different images, and are all wanted.
        if not piece.sketch and piece.header is None and names.unpacked(path) != names.unpacked(other.path):
            return None
        if other.checked >= piece.checked and (
            other.fingerprint == piece.fingerprint or tree.contains(piece, other.path, self._stat_of(other.path))
        ):
            return piece
        earlier = [other] if other.checked < piece.checked else []
        for known in [*earlier, *self._ledger.before(other.path, min(piece.checked, other.checked - 1))]:
            if tree.contains(known, path, stat):
                return replace(known.whole, path=path, stamp="")
        return None

    def _owners(self, path: str) -> Iterator[tuple[str, Range]]:
        for each in self._ledger.repeats(path):
            yield from ((each.origin, part.range) for part in self._covered(each))
        yield from ((path, part) for part in self._ledger.taken(path, repeats=False))
        if (stat := self._stat_of(path)) is not None:
            pieces = (piece for piece, _, _ in self._unlearnt.of_file(path))
            yield from ((path, piece.range) for piece in pieces if self._tree.contains(piece, path, stat))

    def _covered(self, repeat: Repeat) -> list[Piece]:
        """The parts that their origin still answers for: they are learnt or held there, or can still be."""
        piece, origin, unlearnt = repeat.piece, repeat.origin, self._unlearnt
        known = self._ledger.furthest(origin)
        taken = self._ledger.taken(origin, repeats=False) if known and known.lead == piece.lead else []
        if not (left := [part.range for part in piece.without(taken)]):
            return [piece]
        if any(
            offer != UNREQUESTED and offer not in unlearnt.failed_offers for _, offer, _ in unlearnt.of_file(origin)
        ):
            return [piece]
        if self._tree.contains(replace(piece, stamp=""), origin, self._stat_of(origin)):
            theirs = self._ledger.repeats(origin)
            left = [each.piece.range for each in theirs if each.origin == piece.path]
        return list(piece.without(left))


def _within(piece: Piece, part: Range) -> Piece:
    """It has no rows if the two do not meet."""
    first, last = (
        max(piece.range, part, key=lambda each: each.rows_before),
        min(piece.range, part, key=lambda each: each.rows_through),
    )
    return piece.cut(Range(first.start, last.end, first.rows_before, last.rows_through))


def _are_other_partitions(path: str, other: str) -> bool:
    """A partition's folder adds columns to its rows, so equal lines in two partitions are different rows."""
    own, theirs = ({part for part in posixpath.dirname(each).split("/") if "=" in part} for each in (path, other))
    return bool(own - theirs) and bool(theirs - own)
