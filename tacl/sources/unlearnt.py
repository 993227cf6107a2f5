"""The pieces that are complete but neither learnt nor held. Each belongs to an offer (a request), or is UNREQUESTED."""

import math
from collections.abc import Callable, Iterable, Iterator

from tacl.sources.pieces import Piece, source_of
from tacl.store.scratch import decode_piece, encode_piece, scratch_database
from tacl.views.data import Amount

UNREQUESTED = ""

# A piece is kept encoded, beside the few of its fields that queries need. That makes a million of them much faster.
_SCHEMA = """
CREATE TABLE pieces (path, start, rows_through, rows, bytes, piece, offer, since_s, source);
CREATE INDEX by_path ON pieces (path);
CREATE INDEX by_offer ON pieces (offer, path, start)
"""
_INSERT = "INSERT INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
_TOTALS = """
SELECT source, min(since_s), count(DISTINCT path), sum(rows), sum(bytes) FROM pieces WHERE offer = ? GROUP BY source
"""

# A piece, the name of its offer, and since when the piece has waited.
Entry = tuple[Piece, str, float]


def _row(piece: Piece, offer: str, since_s: float, source: str) -> tuple[object, ...]:
    size = piece.end - piece.start
    return piece.path, piece.start, piece.rows_through, piece.rows, size, encode_piece(piece), offer, since_s, source


class Unlearnt:
    """A table of such pieces for all of one model's sources."""

    def __init__(self) -> None:
        self._db = scratch_database(_SCHEMA)
        self._totals: dict[str, dict[str, tuple[Amount, float]]] = {}
        # The offers that have failed, and those among them in which a file has changed since the failure.
        self.failed_offers: set[str] = set()
        self.changed_offers: set[str] = set()
        # Whether any piece was ever in an offer. If not, a file that was never read has no pieces to look up.
        self.has_offered = False

    def of_file(self, path: str) -> list[Entry]:
        found = self._db.execute("SELECT piece, offer, since_s FROM pieces WHERE path = ?", (path,))
        return [(decode_piece(piece), offer, since_s) for piece, offer, since_s in found]

    def replace(self, path: str, old: list[Entry], new: list[Entry]) -> None:
        """Replace the file's entries. `old` must be what `of_file` returns."""
        if old != new:
            if old:
                self._db.execute("DELETE FROM pieces WHERE path = ?", (path,))
            for piece, offer, since_s in new:
                self._db.execute(_INSERT, _row(piece, offer, since_s, source_of(path)))
            for _, offer, _ in (*old, *new):
                self._totals.pop(offer, None)

    def add(self, offer: str, pieces: Iterable[Piece], since_s: float) -> None:
        self.has_offered = True
        self._db.executemany(_INSERT, (_row(piece, offer, since_s, source_of(piece.path)) for piece in pieces))
        self._totals.pop(offer, None)

    def add_unrequested(self, source: str, pieces: list[tuple[Piece, float]]) -> None:
        """Add one piece each for files that have none yet, with the time since which it has waited."""
        self._db.executemany(_INSERT, [_row(piece, UNREQUESTED, since_s, source) for piece, since_s in pieces])
        # Adding to the totals saves counting all pieces again after each slice of a large source.
        if pieces and (totals := self._totals.get(UNREQUESTED)) is not None:
            amount, oldest_s = totals.get(source, (Amount(), math.inf))
            rows, size = sum(each.rows for each, _ in pieces), sum(each.end - each.start for each, _ in pieces)
            totals[source] = amount + Amount(len(pieces), rows, size), min(oldest_s, *(each for _, each in pieces))

    def pieces(self, offer: str = UNREQUESTED) -> Iterator[Piece]:
        """The offer's pieces, in the order of their paths."""
        found = self._db.execute("SELECT piece FROM pieces WHERE offer = ? ORDER BY path, start", (offer,))
        return (decode_piece(piece) for (piece,) in found)

    def paths(self, offer: str) -> Iterator[str]:
        return (path for (path,) in self._db.execute("SELECT DISTINCT path FROM pieces WHERE offer = ?", (offer,)))

    def paths_of(self, source: str) -> list[str]:
        return [path for (path,) in self._db.execute("SELECT DISTINCT path FROM pieces WHERE source = ?", (source,))]

    def tables_in(self, prefix: str) -> list[str]:
        """The paths with this prefix of unrequested files that have more than one row."""
        query = "SELECT path FROM pieces WHERE offer = ? AND path BETWEEN ? AND ? AND rows_through > 1"
        return [path for (path,) in self._db.execute(query, (UNREQUESTED, prefix, prefix + "\U0010ffff"))]

    def amount(self, offer: str = UNREQUESTED) -> Amount:
        return sum((amount for amount, _ in self.by_source(offer).values()), Amount())

    def by_source(self, offer: str = UNREQUESTED) -> dict[str, tuple[Amount, float]]:
        """For each source, the offer's amount and the time since which its oldest piece has waited."""
        if offer not in self._totals:
            found = self._db.execute(_TOTALS, (offer,))
            self._totals[offer] = {source: (Amount(*amount), since_s) for source, since_s, *amount in found}
        return self._totals[offer]

    def move(self, offer: str, to: str, *, files: int = -1) -> None:
        """Move an offer's pieces to another offer: all of them, or those of its first `files` files."""
        self.has_offered = True
        totals = self._totals.get(offer) if files < 0 and not self.by_source(to) else None
        if files < 0:
            self._db.execute("UPDATE pieces SET offer = ?2 WHERE offer = ?1", (offer, to))
        else:
            first = "SELECT DISTINCT path FROM pieces WHERE offer = ?1 ORDER BY path LIMIT ?3"
            self._db.execute(f"UPDATE pieces SET offer = ?2 WHERE offer = ?1 AND path IN ({first})", (offer, to, files))
        self._totals.pop(offer, None)
        self._totals.pop(to, None)
        if totals is not None:
            self._totals[to] = totals

    def drop(self, offer: str) -> None:
        self._db.execute("DELETE FROM pieces WHERE offer = ?", (offer,))
        self._totals.pop(offer, None)

    def drop_files(self, is_unwanted: Callable[[str], bool], source: str) -> None:
        unwanted = [(path,) for path in self.paths_of(source) if is_unwanted(path)]
        self._db.executemany("DELETE FROM pieces WHERE path = ?", unwanted)
        self._totals.clear()

    def forget(self, source: str) -> None:
        self._db.execute("DELETE FROM pieces WHERE source = ?", (source,))
        self._totals.clear()
