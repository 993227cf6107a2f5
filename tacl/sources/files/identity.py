"""Tells a new file from one that was renamed, rewritten or compacted, and records what it finds."""

from collections.abc import Callable, Iterable
from typing import Literal

import structlog

from tacl.bus.messages import new_id
from tacl.sources.files import names
from tacl.sources.files.content import digest
from tacl.sources.files.tree import Stat, Tree
from tacl.sources.pieces import Piece, source_of
from tacl.store.ledger import Ledger
from tacl.store.records import Adopted, AnyChange, Held, Moved

log = structlog.get_logger()

Policy = Literal["hold", "relearn", "ignore"]


class Identity:
    """Raises Overtaken if the ledger was behind; it has then caught up."""

    def __init__(self, ledger: Ledger, tree: Tree, stat_of: Callable[[str], Stat | None]) -> None:
        self._ledger, self._tree, self._stat_of = ledger, tree, stat_of

    def agrees(self, piece: Piece, stat: Stat) -> bool:
        """Whether all that the ledger knows of this file's content stands under its path, and nothing else does."""
        known = self._ledger.furthest(piece.path)
        if known and not self._tree.contains(known, piece.path, stat):
            return False
        return bool(known and known.checked == stat.size) or self._origin(piece, stat, known) is None

    def mend(self, files: list[tuple[Piece, Stat]], policy: Policy, is_fresh: Callable[[Piece, Piece], bool]) -> None:
        """Bring the ledger in line with files that it does not agree with.

        `is_fresh` tells whether a file has nothing to do with the one that was at its path.
        """
        gone = f"/{self._ledger.number + 1}/"
        displaced: dict[str, bool] = {}  # Whether what stood at the path must not be learnt twice.
        origins: dict[str, str] = {}
        mended = []
        for piece, stat in files:
            firm = self._ledger.furthest(piece.path, firm=True)
            valid = firm if firm and self._tree.contains(firm, piece.path, stat) else None
            origin = self._origin(piece, stat, valid)
            if valid and not origin:
                mended.append(piece.path)
                continue
            if self._ledger.furthest(piece.path):
                displaced[piece.path] = firm is not None and not is_fresh(piece, firm)
            if origin:
                origins.setdefault(origin, piece.path)
        moves = [(path, gone + path) for path in displaced]
        moves += [(gone + old if old in displaced else old, new) for old, new in origins.items()]
        # A log that was rotated has passed its rows on, and starts afresh.
        explained = {*origins, *origins.values()}
        rewritten = [piece for piece, _ in files if displaced.get(piece.path) and piece.path not in explained]
        self.set_aside(
            rewritten,
            "rewritten",
            policy,
            Moved(moves=tuple(moves), mended=tuple(mended)),
            "it may have changed rows that are learnt",
        )

    def set_aside(
        self,
        pieces: list[Piece],
        reason: Literal["rewritten", "compacted"],
        policy: Policy,
        noticed: Moved,
        detail: str = "",
    ) -> None:
        """Do as the policy says with data that may repeat what was learnt, in one record with `noticed`."""
        change: AnyChange = noticed
        history = self._ledger.history
        if policy != "relearn" and (data := history.write_pieces(f"data/{new_id()}.jsonl", pieces)):
            if policy == "hold":
                change = Held(reason=reason, data=data, detail=detail, moves=noticed.moves, mended=noticed.mended)
            else:
                change = Adopted(data=data, moves=noticed.moves, mended=noticed.mended)
        if change != Moved():
            self._ledger.commit(change)
        if isinstance(change, Held):
            name = history.name
            log.warning("data held", model=name, reason=reason, files=_first(pieces), see=f"tacl held {name}")

    def _origin(self, piece: Piece, stat: Stat, own: Piece | None) -> str | None:
        """A known file that this one begins with, and that is no longer where it was.

        If the file has entries of its `own`, only a longer past of the same path counts: a copy over it had stalled.
        """
        for path in self._candidates(piece, stat):
            known = self._ledger.furthest(path)
            if known is None or path == piece.path or source_of(path) != source_of(piece.path):
                continue
            if own and not (known.checked > own.checked and path.split("/", 2)[::2] == ["", piece.path]):
                continue
            if not path.startswith("/") and self._tree.contains(known, path, self._stat_of(path)):
                continue
            if self._tree.contains(known, piece.path, stat):
                return path
        return None

    def _candidates(self, piece: Piece, stat: Stat) -> list[str]:
        """Format 1 of the store knew an object by its ETag, and any packed file by its packed bytes."""
        found = self._ledger.alike(piece.lead)
        if self._tree.is_atomic:
            found += self._ledger.alike(digest(stat.stamp.encode()))
        if piece.header is not None or names.is_packed(piece.path):
            found += self._ledger.of_size(stat.size)
        return found


def _first(pieces: Iterable[Piece]) -> list[str]:
    return [piece.path for piece, _ in zip(pieces, range(5), strict=False)]
