"""Brings an earlier list of data up to date with later records of files that were renamed, replaced or copied."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from tacl.sources.pieces import Piece
from tacl.store.records import AnyChange, Noticed, Repeated


def followed(pieces: Iterable[Piece], changes: Sequence[AnyChange]) -> Iterator[Piece]:
    """The pieces under the paths that their files have after these changes."""
    origins: dict[str, str] = {}
    left: set[str] = set()
    for old, new in (move for change in changes if isinstance(change, Noticed) for move in change.moves):
        if old in origins or old not in left:
            origins[new] = origins.pop(old, old)
        left.add(old)
    now = {origin: path for path, origin in origins.items()}
    return (replace(piece, path=now[piece.path], stamp="") if piece.path in now else piece for piece in pieces)


def became_repeats(pieces: Iterable[Piece], changes: Sequence[AnyChange]) -> bool:
    """Whether these changes say that some of the pieces' rows are to be learnt from another file."""
    repeats = [change for change in changes if isinstance(change, Repeated)]
    if not repeats:
        return False
    claimed = {change.path: [each.piece.range for each in change.repeats] for change in repeats}
    freed = {origin for change in repeats for origin in change.freed}
    return any(each.path in freed or list(each.without(claimed.get(each.path, ()))) != [each] for each in pieces)
