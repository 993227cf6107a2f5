"""Recognises an excluded file's rows in other files, as after a copy or a compaction, from a sample of their hashes."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from msgspec.structs import replace

from tacl.config.data import SourceConfig
from tacl.core.units import Seconds
from tacl.errors import TaclError
from tacl.sources.files import names, rows
from tacl.sources.files.reader import LONG_DOUBT_S, FileReader, FileState
from tacl.sources.files.repeats import are_other_partitions
from tacl.sources.files.row_summary import RowSummary
from tacl.sources.files.sketches import RowHashes, Sketch
from tacl.sources.files.tree import Tree
from tacl.sources.pieces import Piece

# An exclusion must be recorded promptly, so files that have not been sampled after this long go without a sample.
SAMPLING_S = 20.0
# Fewer hashes in common may be chance.
FEWEST_HITS = 2


def samples_of(paths: Iterable[str], tree: Tree, config: SourceConfig) -> Iterator[Piece]:
    """A piece with a sketch for each of the files that has rows and can be read."""
    reader, stop_s = FileReader(tree, _hashing(config)), time.monotonic() + SAMPLING_S
    for path in paths:
        if time.monotonic() > stop_s:
            return
        if names.kind_of(path) == "other" and not (config.lines or names.may_be_json(path)):
            continue
        with suppress(OSError, TaclError):
            stat = tree.stat(path)
            piece = stat and reader.read(FileState(path, stat, LONG_DOUBT_S, LONG_DOUBT_S), None).complete
            if piece and piece.sketch:
                yield piece


def copies_among(
    pieces: Iterable[Piece], samples: Sequence[Piece], tree: Tree, config: SourceConfig
) -> dict[Piece, str]:
    """The pieces that have, alone or together, all sampled rows of an excluded file, each with that file's path.

    A file with no more rows than the excluded one, and not the same rows, is taken for its correction.
    """
    sketches = {each: sketch for each in samples if (sketch := Sketch.of(each.sketch)).has_distinct_rows}
    owners: dict[int, list[Piece]] = {}
    for sample, sketch in sketches.items():
        for row in sketch.rows:
            owners.setdefault(row, []).append(sample)
    wanted, oldest_s = np.fromiter(owners, np.uint32), min((each.written_s for each in sketches), default=np.inf)
    # For each excluded file, the pieces that have some of its sampled rows, and those rows.
    hits: dict[Piece, dict[Piece, set[int]]] = {}
    totals: dict[Piece, int] = {}
    # A copy is never older than its original. Buckets round times to seconds.
    for piece in (each for each in pieces if each.written_s >= oldest_s - 1):
        hashes = _hashes_of(piece, tree, config)
        distinct = np.unique(hashes.rows)
        if 3 * len(distinct) < piece.rows:
            continue  # Rows with so few possible values are in every file.
        for row in distinct[np.isin(distinct, wanted)].tolist():
            for sample in owners[row]:
                hits.setdefault(sample, {}).setdefault(piece, set()).add(row)
            totals[piece] = totals.get(piece) or Sketch.of(hashes.sketch("")).total
    copies: dict[Piece, str] = {}
    for sample, by_piece in hits.items():
        sharing = [
            piece
            for piece, found in by_piece.items()
            if len(found) >= FEWEST_HITS and not are_other_partitions(piece.path, sample.path)
        ]
        has_all = set().union(*map(by_piece.__getitem__, sharing)).issuperset(sketches[sample].rows)
        is_same = sum(map(totals.__getitem__, sharing)) % 2**32 == sketches[sample].total
        if has_all and (is_same or sum(piece.rows for piece in sharing) > sample.rows_through):
            copies |= dict.fromkeys(sharing, sample.path)
    return copies


def _hashing(config: SourceConfig) -> SourceConfig:
    """Settings under which a file's rows are hashed as soon as it is read."""
    return replace(config, train_on="new", time=None, marker=None, settle=Seconds(0))


def _hashes_of(piece: Piece, tree: Tree, config: SourceConfig) -> RowHashes:
    """Empty for a file without rows, or one that cannot be read, which the worker's fetch then reports."""
    summary, kind = RowSummary(_hashing(config)), names.kind_of(piece.path)
    if piece.header is not None or kind == "parquet":
        with suppress(FileNotFoundError, EOFError, TaclError), tree.open(piece.path) as opened:
            if piece.header is None:
                summary.add_parquet(opened)
            else:
                kind = kind if kind != "other" else "json" if names.may_be_json(piece.path) else "text"
                layout = rows.layout_of(opened.file.read(piece.header + rows.HEAD_BYTES), kind, config.header)
                opened.file.seek(piece.start)
                add_lines = partial(summary.add_lines, layout=layout)
                add_lines(layout.filled([layout.count(opened.file, piece.end - piece.start, add_lines)[2]]))
    return summary.hashes or RowHashes()
