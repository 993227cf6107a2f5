"""Plans an update that cannot start from the head: which version it starts from, and what it must learn again."""

from collections.abc import Iterator
from typing import NamedTuple

from tacl.config.model import ModelConfig
from tacl.core.provenance import Restart
from tacl.errors import TaclError
from tacl.sources.pieces import Piece
from tacl.sources.relearning import Relearning, relearning
from tacl.store import ModelStore, candidates
from tacl.store.ledger import Ledger


class RestartPlan(NamedTuple):
    restart: Restart
    # One for each source that gives each row once. A source that is given whole needs nothing more than usual.
    sources: list[Relearning]

    def pieces(self) -> Iterator[Piece]:
        return (piece for source in self.sources for piece in source.pieces)

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces())


def must_restart(ledger: Ledger, *, from_scratch: bool) -> bool:
    head = ledger.state.head
    return head is not None and (from_scratch or ledger.exclusions.rules_out(head))


def plan_restart(model: ModelConfig, store: ModelStore, ledger: Ledger, *, from_scratch: bool) -> RestartPlan | None:
    """The plan for an update from scratch or after an exclusion, or None if the update simply starts from the head.

    After an exclusion, it raises TaclError if more than half of the data to learn again is gone.
    """
    if not must_restart(ledger, from_scratch=from_scratch):
        return None
    once = [source for source in model.sources if not source.gives_all]
    base = None if from_scratch else _last_clean_version(store, ledger)
    sources = [relearning(source, ledger, after=base) for source in once]
    if base and any(source.needs_all for source in sources):
        base, sources = None, [relearning(source, ledger, after=None) for source in once]
    if base is None and model.start_from and store.version(1, ledger.last).is_imported:
        base = 1
    for config, source in zip(once, sources, strict=True):
        if not from_scratch and source.missing_rows > sum(piece.rows for piece in source.pieces):
            raise TaclError(
                f"it must be retrained because of an exclusion, but most of the data to learn again is gone from "
                f"{config.shown}, such as {source.missing[0].path.rpartition('/')[2]}; put that back, "
                f'or run "tacl submit {store.name} --from-scratch" to train on what is left'
            )
    restart = Restart(
        cause="asked" if from_scratch else "exclusion",
        base=base,
        missing_rows=sum(source.missing_rows for source in sources),
    )
    return RestartPlan(restart, sources)


def go_back(version: int, store: ModelStore, ledger: Ledger) -> None:
    """Return to a clean version, because all that was learnt since is excluded.

    That data is not held, so undoing the exclusion makes it new data again.
    """
    state = ledger.state
    if version == state.live or version in state.waiting:
        later = min(each for each in state.waiting if each > version)
        candidates.reject(store, later, by="tacl", reason="all that it added is excluded")
        ledger.refresh()
        return
    hold = store.roll_back(version).number
    ledger.refresh()
    ledger.decide("release", [each.id for each in ledger.holds() if each.id == hold])


def _last_clean_version(store: ModelStore, ledger: Ledger) -> int | None:
    """The head's latest ancestor that no exclusion rules out and that still has its files."""
    number, last = ledger.state.head, ledger.last
    while number and last and number >= last.state.oldest_kept:
        version = store.version(number, last)
        if not ledger.exclusions.rules_out(number) and store.keeps_files(version, last):
            return number
        number = version.base
    return None
