"""Finds the data that a model has learnt once, so that it can be learnt again from scratch or from an older version."""

from typing import NamedTuple

from tacl.config.data import SourceConfig
from tacl.sources.files.sketches import Sketch
from tacl.sources.files.source import Files
from tacl.sources.kinds import open_source
from tacl.sources.patterns import Patterns
from tacl.sources.pieces import Piece, source_of
from tacl.store.ledger import Ledger


class Relearning(NamedTuple):
    pieces: list[Piece]
    # Learnt pieces whose files are gone, and how many of their rows no other file makes up for.
    missing: list[Piece]
    missing_rows: int = 0
    # Some rows are now in a file that may also have rows of older versions, so only a start from scratch is right.
    needs_all: bool = False


def relearning(config: SourceConfig, ledger: Ledger, *, after: int | None) -> Relearning:
    """What the live version has learnt of a source since version `after`, less what is excluded or gone.

    A file that took the place of learnt ones, as by a compaction, stands in for them.
    """
    source, is_excluded = open_source(config), Patterns(ledger.exclusions.paths).match
    entries = [entry for entry in ledger.entries("state = 'learnt'") if source_of(entry[0].path) == config.name]
    wanted = [piece for piece, version in entries if version and version > (after or 0) and not is_excluded(piece.path)]
    stand_ins = [piece for piece, version in entries if version is None and not is_excluded(piece.path)]
    if not isinstance(source, Files):
        # A table's rows are looked up as they are fetched. Only what it learnt as loose files is out of reach.
        increments = [piece for piece in (*wanted, *stand_ins) if _is_increment(piece)]
        loose = [piece for piece in wanted if not _is_increment(piece)]
        needs_all = any(map(_is_increment, stand_ins))
        return Relearning(increments, loose, sum(piece.rows for piece in loose), needs_all)

    tree, stat_of = source.tree, source.tree.stats(len(wanted))

    def is_there(piece: Piece) -> bool:
        return not piece.path.startswith("/") and tree.contains(piece, piece.path, stat_of(piece.path))

    pieces, missing = list[Piece](), list[Piece]()
    for piece in wanted:
        if is_there(piece):
            pieces.append(piece)
        elif not (copies := _copies(piece, ledger)) or not is_there(copies[0]) or is_excluded(copies[0].path):
            missing.append(piece)
        else:
            pieces += copies
    stand_ins = list(filter(is_there, stand_ins)) if missing else []
    if stand_ins:
        # A copy of files that are still there would double their rows, and one of excluded files would restore those.
        others = (*pieces, *(piece for piece, _ in entries if is_excluded(piece.path)))
        seen = {row for piece in others for row in Sketch.of(piece.sketch).rows}
        stand_ins = [piece for piece in stand_ins if seen.isdisjoint(Sketch.of(piece.sketch).rows)]
    missing_rows = max(sum(piece.rows for piece in missing) - sum(piece.rows for piece in stand_ins), 0)
    return Relearning(pieces + stand_ins, missing if missing_rows else [], missing_rows, bool(stand_ins))


def _is_increment(piece: Piece) -> bool:
    return piece.lead in (f"{piece.fingerprint}rows", f"{piece.fingerprint}changed")


def _copies(piece: Piece, ledger: Ledger) -> list[Piece]:
    """The same rows in another file that repeats them, if there is one."""
    for path in ledger.repeating(piece.path):
        repeats = (each.piece for each in ledger.repeats(path) if each.origin == piece.path)
        if found := [each for each in repeats if each.rows_through >= piece.rows_through]:
            return [found[0].cut(piece.range)] if found[0].rows_before <= piece.rows_before else []
    return []
