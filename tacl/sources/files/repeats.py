"""Keeps rows that are in several files from being learnt from more than one of them."""

import math
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tacl.sources.files import names
from tacl.sources.files.sketches import RowHashes, Sketch, SketchIndex
from tacl.sources.files.tree import FileStat, Tree
from tacl.sources.pieces import Piece, RowRange, joined
from tacl.sources.protocol import CatalogContext
from tacl.sources.unlearnt import UNREQUESTED
from tacl.store.records import Repeat, Repeated

# Two files overlap if one has this share of the other's sampled rows, beyond the share that chance would give;
CLEAR_SHARE = 3 / 8
# or if it has fewer, but chance would give that many in any of the known files less often than this.
SIGNIFICANCE = 1e-3


class Overlap(NamedTuple):
    """The known files that share rows with a file. `is_exact`: it has just their rows, and all are learnt."""

    paths: list[str]
    is_exact: bool


class Repeats:
    """Rows belong to the file in which they were first seen. `record` raises Overtaken if the ledger was behind.

    `similar_files` returns the known files that have a lead, whether or not they still exist.
    """

    def __init__(
        self,
        context: CatalogContext,
        tree: Tree,
        stat_of: Callable[[str], FileStat | None],
        similar_files: Callable[[str], Iterable[Piece]],
    ) -> None:
        self._ledger, self._unlearnt, self._tree = context.ledger, context.unlearnt, tree
        self._stat_of, self._similar_files = stat_of, similar_files

    def record(self, piece: Piece, stat: FileStat) -> None:
        """Record which of a file's first rows repeat another file's, as in a copy or a cumulative export."""
        ledger, path = self._ledger, piece.path
        before = ledger.repeats(path)
        repeats = [Repeat(part, each.origin) for each in before for part in self._covered(each)]
        freed = tuple(dict.fromkeys(each.origin for each in before if each not in repeats))
        offered = [each.range for each, offer, _ in self._unlearnt.of_file(path) if offer != UNREQUESTED]
        accounted = [*ledger.taken(path, repeats=False), *offered, *(each.piece.range for each in repeats)]
        for other in self._similar_files(piece.lead) if any(piece.without(accounted)) else ():
            if shared := self._shared_start(piece, stat, other):
                for origin, part in self._owners(other.path):
                    for own in _within(shared, part).without(accounted) if origin != path else ():
                        repeats.append(Repeat(own, origin))
                        accounted.append(own.range)
                accounted = joined(accounted)
        if repeats != before:
            ledger.commit(Repeated(path=path, repeats=tuple(repeats), freed=freed))

    def overlap(self, piece: Piece, stat: FileStat, hashes: RowHashes, index: SketchIndex) -> Overlap | None:
        """The known files whose rows are in this one in any order, other than as a common beginning."""
        rows, found, whole = hashes.rows, [], []
        # Where rows have few possible values, the share that comes twice in one file also comes in others by chance.
        twice = len(rows) - int((np.unique(rows, return_counts=True)[1] == 1).sum())
        chance = twice / max(len(rows), 1)
        most_chance = (twice + 3 * math.sqrt(twice) + 0.5) / max(len(rows), 1) + len(rows) / 2**32
        matches = index.matches(rows)
        foreign_hits = matches.total() - matches[piece.lead]
        for other in (each for lead, _ in matches.most_common() for each in self._similar_files(lead)):
            sketch = Sketch.of(other.sketch)
            if other.path == piece.path or not sketch.has_distinct_rows or not self._may_conflict(other, piece):
                continue
            sample = list(set(sketch.rows))
            hits = int(np.isin(sample, rows).sum())
            if hits == len(sample):
                whole.append(other)
            # Files that begin alike share a row, if only a log's first line.
            is_start = other.lead == piece.lead
            is_clear = hits >= (2 if is_start else CLEAR_SHARE * len(sample)) + chance * len(sample)
            # The rate of hits in all other files is one more measure of chance.
            usual = max(foreign_hits - matches[other.lead], 0) / max(index.hashes - len(sample), 1)
            odds = _chance_of_hits(hits, len(sample), max(most_chance, usual)) * max(index.files, 1)
            is_overlap = is_clear or (hits > 1 and odds < SIGNIFICANCE)
            if is_overlap and not (is_start and self._is_nested(piece, stat, other)):
                found.append(other.path)
        if not found:
            return None
        total = sum(Sketch.of(other.sketch).total for other in whole) % 2**32
        is_same = total == Sketch.of(piece.sketch).total and sum(other.rows_through for other in whole) == piece.rows
        return Overlap(found, is_same and not any(any(self._ledger.unlearnt(other.whole)) for other in whole))

    def _may_conflict(self, other: Piece, piece: Piece) -> bool:
        """Whether rows shared with the other file are a reason to hold this one.

        They are not if the two are different partitions, if the other came later and is held for that overlap, or if
        it is held content that has been corrected in place and so will never be learnt.
        """
        if other.path.startswith("/") and not self._ledger.furthest(other.path, firm=True):
            return False
        if are_other_partitions(other.path, piece.path) and self._stat_of(other.path):
            return False
        if self._ledger.taken(other.path):
            return other.written_s <= piece.written_s or not self._ledger.is_held_as(other.path, "compacted")
        return bool(self._unlearnt.of_file(other.path)) and self._stat_of(other.path) is not None

    def _is_nested(self, piece: Piece, stat: FileStat, other: Piece) -> bool:
        """Whether one of the two files is the beginning of the other."""
        shared = self._shared_start(piece, stat, other)
        return shared is not None and shared.checked == min(piece.checked, other.checked)

    def _shared_start(self, piece: Piece, stat: FileStat, other: Piece) -> Piece | None:
        """The rows at the start of this file that are also at the start of the other."""
        tree, path = self._tree, piece.path
        if other.path == path or other.header != piece.header or are_other_partitions(other.path, path):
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

    def _owners(self, path: str) -> Iterator[tuple[str, RowRange]]:
        """The file's ranges of rows that are accounted for, each with the path of the file that they belong to."""
        for each in self._ledger.repeats(path):
            yield from ((each.origin, part.range) for part in self._covered(each))
        yield from ((path, part) for part in self._ledger.taken(path, repeats=False))
        if (stat := self._stat_of(path)) is not None:
            pieces = (piece for piece, _, _ in self._unlearnt.of_file(path))
            yield from ((path, piece.range) for piece in pieces if self._tree.contains(piece, path, stat))

    def _covered(self, repeat: Repeat) -> list[Piece]:
        """The parts of a repeat that its origin still accounts for: they are learnt or held there, or still can be."""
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


def _chance_of_hits(hits: int, tries: int, chance: float) -> float:
    """The probability of at least that many hits, if each try hits with this chance."""
    chance = min(chance, 1.0)
    return sum(
        math.comb(tries, each) * chance**each * (1 - chance) ** (tries - each) for each in range(hits, tries + 1)
    )


def _within(piece: Piece, part: RowRange) -> Piece:
    """The part of the piece that lies in the range. It has no rows if they do not meet."""
    first, last = (
        max(piece.range, part, key=lambda each: each.rows_before),
        min(piece.range, part, key=lambda each: each.rows_through),
    )
    return piece.cut(RowRange(first.start, last.end, first.rows_before, last.rows_through))


def are_other_partitions(path: str, other: str) -> bool:
    """A partition's folder adds columns to its rows, so equal lines in two partitions are different rows."""
    own, theirs = ({part for part in posixpath.dirname(each).split("/") if "=" in part} for each in (path, other))
    return bool(own - theirs) and bool(theirs - own)
