"""The pieces that are complete but neither learnt nor held, each under the offer that it is in."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import astuple

from tacl.sources.pieces import Piece
from tacl.store.scratch import AMOUNT, COLUMNS, SLOTS, scratch_database
from tacl.views.data import Amount

UNREQUESTED = ""

_SCHEMA = f"""
CREATE TABLE pieces ({COLUMNS}, offer, since_s);
CREATE INDEX by_path ON pieces (path);
CREATE INDEX by_offer ON pieces (offer, path, start)
"""


class Unlearnt:
    def __init__(self) -> None:
        self._db = scratch_database(_SCHEMA)
        self._totals: dict[str, tuple[Amount, float | None]] = {}

    def of_file(self, path: str) -> list[tuple[Piece, str, float]]:
        """Each piece with its offer, and since when it has waited."""
        found = self._db.execute(f"SELECT {COLUMNS}, offer, since_s FROM pieces WHERE path = ?", (path,))
        return [(Piece(*row[:-2]), row[-2], row[-1]) for row in found]

    def replace(self, path: str, old: list[tuple[Piece, str, float]], new: list[tuple[Piece, str, float]]) -> None:
        if old != new:
            if old:
                self._db.execute("DELETE FROM pieces WHERE path = ?", (path,))
            self._insert((*astuple(piece), offer, since_s) for piece, offer, since_s in new)
            for _, offer, _ in (*old, *new):
                self._totals.pop(offer, None)

    def add(self, offer: str, pieces: Iterable[Piece], since_s: float) -> None:
        self._insert((*astuple(piece), offer, since_s) for piece in pieces)
        self._totals.pop(offer, None)

    def pieces(self, offer: str = UNREQUESTED) -> Iterator[Piece]:
        """In the order of their paths."""
        found = self._db.execute(f"SELECT {COLUMNS} FROM pieces WHERE offer = ? ORDER BY path, start", (offer,))
        return (Piece(*row) for row in found)

    def paths(self, offer: str) -> Iterator[str]:
        return (path for (path,) in self._db.execute("SELECT DISTINCT path FROM pieces WHERE offer = ?", (offer,)))

    def tables_in(self, prefix: str) -> list[str]:
        """The unrequested files of several rows whose paths start so."""
        query = "SELECT path FROM pieces WHERE offer = ? AND path BETWEEN ? AND ? AND rows_through > 1"
        return [path for (path,) in self._db.execute(query, (UNREQUESTED, prefix, prefix + "\U0010ffff"))]

    def amount(self, offer: str = UNREQUESTED) -> Amount:
        return self._total(offer)[0]

    def oldest_s(self) -> float | None:
        return self._total(UNREQUESTED)[1]

    def move(self, offer: str, to: str, *, files: int = -1) -> None:
        """Pass an offer's pieces to another: all of them, or those of its first `files` files."""
        first = "SELECT DISTINCT path FROM pieces WHERE offer = ?1 ORDER BY path LIMIT ?3"
        self._db.execute(f"UPDATE pieces SET offer = ?2 WHERE offer = ?1 AND path IN ({first})", (offer, to, files))
        self._totals.pop(offer, None)
        self._totals.pop(to, None)

    def drop(self, offer: str) -> None:
        self._db.execute("DELETE FROM pieces WHERE offer = ?", (offer,))
        self._totals.pop(offer, None)

    def _insert(self, rows: Iterable[tuple[Any, ...]]) -> None:
        self._db.executemany(f"INSERT INTO pieces VALUES ({SLOTS}, ?, ?)", rows)

    def _total(self, offer: str) -> tuple[Amount, float | None]:
        if offer not in self._totals:
            query = f"SELECT {AMOUNT}, min(since_s) FROM pieces WHERE offer = ?"
            *amount, oldest_s = self._db.execute(query, (offer,)).fetchone()
            self._totals[offer] = Amount(*amount), oldest_s
        return self._totals[offer]
