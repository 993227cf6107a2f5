"""The pieces that are complete but neither learnt nor held. Each belongs to an offer (a request), or is UNREQUESTED."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import astuple

from tacl.sources.pieces import Piece, source_of
from tacl.store.scratch import AMOUNT, COLUMNS, SLOTS, scratch_database
from tacl.views.data import Amount

UNREQUESTED = ""

_SCHEMA = f"""
CREATE TABLE pieces ({COLUMNS}, offer, since_s, source);
CREATE INDEX by_path ON pieces (path);
CREATE INDEX by_offer ON pieces (offer, path, start)
"""
_INSERT = f"INSERT INTO pieces VALUES ({SLOTS}, ?, ?, ?)"

# A piece, the name of its offer, and since when the piece has waited.
Entry = tuple[Piece, str, float]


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
        found = self._db.execute(f"SELECT {COLUMNS}, offer, since_s FROM pieces WHERE path = ?", (path,))
        return [(Piece(*row[:-2]), row[-2], row[-1]) for row in found]

    def replace(self, path: str, old: list[Entry], new: list[Entry]) -> None:
        """Replace the file's entries. `old` must be what `of_file` returns."""
        if old != new:
            if old:
                self._db.execute("DELETE FROM pieces WHERE path = ?", (path,))
            for piece, offer, since_s in new:
                self._db.execute(_INSERT, (*astuple(piece), offer, since_s, source_of(path)))
            for _, offer, _ in (*old, *new):
                self._totals.pop(offer, None)

    def add(self, offer: str, pieces: Iterable[Piece], since_s: float) -> None:
        self.has_offered = True
        self._db.executemany(_INSERT, ((*astuple(piece), offer, since_s, source_of(piece.path)) for piece in pieces))
        self._totals.pop(offer, None)

    def pieces(self, offer: str = UNREQUESTED) -> Iterator[Piece]:
        """The offer's pieces, in the order of their paths."""
        found = self._db.execute(f"SELECT {COLUMNS} FROM pieces WHERE offer = ? ORDER BY path, start", (offer,))
        return (Piece(*row) for row in found)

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
            query = f"SELECT source, min(since_s), {AMOUNT} FROM pieces WHERE offer = ? GROUP BY source"
            found = self._db.execute(query, (offer,))
            self._totals[offer] = {source: (Amount(*amount), since_s) for source, since_s, *amount in found}
        return self._totals[offer]

    def move(self, offer: str, to: str, *, files: int = -1) -> None:
        """Move an offer's pieces to another offer: all of them, or those of its first `files` files."""
        self.has_offered = True
        if files < 0:
            self._db.execute("UPDATE pieces SET offer = ?2 WHERE offer = ?1", (offer, to))
        else:
            first = "SELECT DISTINCT path FROM pieces WHERE offer = ?1 ORDER BY path LIMIT ?3"
            self._db.execute(f"UPDATE pieces SET offer = ?2 WHERE offer = ?1 AND path IN ({first})", (offer, to, files))
        self._totals.pop(offer, None)
        self._totals.pop(to, None)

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
