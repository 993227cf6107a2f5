"""Tells a new file from one that was renamed or rewritten, and records that in the ledger."""

from collections.abc import Callable
from typing import Literal

import structlog

from tacl.bus.messages import new_id
from tacl.sources.files import names
from tacl.sources.files.content import digest
from tacl.sources.files.tree import FileStat, Tree
from tacl.sources.patterns import Patterns
from tacl.sources.pieces import Piece, source_of
from tacl.store.ledger import Ledger
from tacl.store.records import Adopted, AnyChange, Held, Moved

log = structlog.get_logger()

Policy = Literal["hold", "relearn", "ignore"]


class RenameDetector:
    """The methods that write raise Overtaken if the ledger was behind. It has then caught up."""

    def __init__(self, ledger: Ledger, tree: Tree, stat_of: Callable[[str], FileStat | None], gives_all: bool) -> None:
        self._ledger, self._tree, self._stat_of, self._gives_all = ledger, tree, stat_of, gives_all

    def agrees(self, piece: Piece, stat: FileStat) -> bool:
        """Whether the file has what the ledger has for its path, and is not a known file under a new name."""
        known = self._ledger.furthest(piece.path)
        if known and not self._tree.contains(known, piece.path, stat):
            return False
        return bool(known and known.checked == stat.size) or self._origin(piece, stat, known) is None

    def reconcile(
        self, files: list[tuple[Piece, FileStat]], policy: Policy, is_unrelated: Callable[[Piece, Piece], bool]
    ) -> None:
        """Record the renames and rewrites that explain files which the ledger does not agree with.

        `is_unrelated` takes a file and the earlier one at its path, and tells whether they have no rows in common.
        """
        gone = f"/{self._ledger.number + 1}/"
        # By overwritten path, whether the new file may repeat learnt rows of the old one.
        displaced: dict[str, bool] = {}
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
                displaced[piece.path] = firm is not None and not is_unrelated(piece, firm)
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
        """Hold, skip or pass pieces that may repeat learnt rows, by the policy. `noticed` joins the same record."""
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
            log.warning(
                "data held",
                model=name,
                reason=reason,
                files=[piece.path for piece in pieces[:5]],
                see=f"tacl held {name}",
            )

    def _origin(self, piece: Piece, stat: FileStat, own: Piece | None) -> str | None:
        """The old path of a renamed file: a known file that this one begins with, and that is no longer there.

        If the ledger has entries for the file's `own` path, only a longer, earlier content of that path counts. That
        happens when a copy over the file had stalled, and has now gone on.
        """
        for path in self._candidates(piece, stat):
            known = self._ledger.furthest(path)
            if known is None or path == piece.path or source_of(path) != source_of(piece.path):
                continue
            if own and not (known.checked > own.checked and path.split("/", 2)[::2] == ["", piece.path]):
                continue
            if not path.startswith("/") and self._tree.contains(known, path, self._stat_of(path)):
                continue
            if self._tree.contains(known, piece.path, stat) and not self._only_quotes_excluded(piece, known):
                return path
        return None

    def _only_quotes_excluded(self, piece: Piece, known: Piece) -> bool:
        """Whether a file begins with an excluded one and has further rows, which a rename would exclude unseen.

        Where rows are learnt once, a file that has grown and is gone from its old path is a rotated log.
        """
        if piece.checked == known.checked or not Patterns(self._ledger.exclusions.paths).match(known.path):
            return False
        return self._gives_all or (not known.path.startswith("/") and self._tree.stat(known.path) is not None)

    def _candidates(self, piece: Piece, stat: FileStat) -> list[str]:
        """Known paths that may have had this content.

        Format 1 of the store identified an object by its ETag, and a packed file by its packed bytes.
        """
        found = self._ledger.alike(piece.lead)
        if self._tree.is_atomic:
            found += self._ledger.alike(digest(stat.stamp.encode()))
        if piece.header is not None or names.is_packed(piece.path):
            found += self._ledger.of_size(stat.size)
        return found
