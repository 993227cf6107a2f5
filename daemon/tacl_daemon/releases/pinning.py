"""Fixes an update's parent and data. Here alone it is decided that a piece of data is new."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby

from msgspec.structs import replace

from tacl.bus.messages import new_id
from tacl.config.model import ModelConfig
from tacl.core.domain import REMEMBER_S
from tacl.core.events import Concluded, Pinned
from tacl.core.instructions import Pin
from tacl.errors import TaclError
from tacl.sources.pieces import Piece, Range, joined
from tacl.sources.reader import DOUBT_S, SETTLE_S, SHRUNK_S
from tacl.sources.source import Source, Stat
from tacl.store import ModelStore
from tacl.store.ledger import Ledger
from tacl.store.records import Pinning
from tacl.system import remote
from tacl_daemon.releases.freezing import frozen
from tacl_daemon.releases.publishing import conclusion
from tacl_daemon.watcher.catalogue.catalog import Catalog
from tacl_daemon.watcher.catalogue.identity import Identity
from tacl_daemon.watcher.catalogue.unlearnt import Unlearnt


def pin(pin: Pin, model: ModelConfig, store: ModelStore, ledger: Ledger, store_url: str) -> Pinned | Concluded:
    def choose() -> Pinning | Concluded:
        if model.data is None:
            return Pinning(pin.update, ledger.number, ledger.standing.live)
        return _Choice(pin, model, store, ledger, store_url).make()

    if pin.search is not None:
        return _keep(pin, frozen(pin.search, model, store, choose), store)
    if result := ledger.result_of(pin.update, since_s=time.time() - REMEMBER_S):
        return conclusion(pin.update, result)
    found = store.pinning(pin.update)
    # An id may come again once the scheduler has forgotten it. "Stale" makes it draw another.
    if ledger.result_of(pin.update) or (found and found.parent != ledger.standing.live):
        return Concluded(pin.update, "stale")
    chosen = found or choose()
    if found is None and isinstance(chosen, Pinning):
        chosen = replace(chosen, recipe_digest=model.recipe_digest())
    return _keep(pin, chosen, store)


def _keep(pin: Pin, choice: Pinning | Concluded, store: ModelStore) -> Pinned | Concluded:
    if isinstance(choice, Concluded):
        return choice
    found = store.pin(replace(choice, update=pin.update))
    listings = [listing for listing in (found.old, found.new) if listing]
    return Pinned(pin.update, sum(listing.amount.rows for listing in listings) if listings else None)


class _Choice:
    def __init__(self, pin: Pin, model: ModelConfig, store: ModelStore, ledger: Ledger, store_url: str) -> None:
        assert model.data is not None
        self._pin, self._model, self._store, self._ledger, self._store_url = pin, model, store, ledger, store_url
        self._source = Source(str(model.data), marker=model.marker, store=store_url)
        self._folder = f"{store.update_key(pin.update)}/{new_id()}"
        self._asked = Unlearnt()
        self._unfinished = ""
        self._patient_until_s = time.monotonic() + SHRUNK_S

    def make(self) -> Pinning | Concluded:
        pin, model, ledger, source = self._pin, self._model, self._ledger, self._source
        if not source.exists():
            raise TaclError(f"the scheduler finds nothing at {source.place}; it must see the data as the watcher does")
        for batch in pin.batches:
            with suppress(FileNotFoundError):  # Its watcher has heard that the request ended.
                self._asked.add("asked", self._store.pieces(self._store.batch_key(batch)), 0)
        if pin.everything:
            self._asked.add("asked", self._scan(), 0)
        # No record is read from here on, so that the choice is that of one state.
        uses_old = model.train_on != "new"
        stat_of = source.stats(self._asked.amount("asked").files + ledger.learnt_rows * uses_old)
        self._asked.add("new", self._new(stat_of), 0)
        rejected = [hold.id for hold in ledger.holds() if hold.reason == "rejected"]
        if not self._asked.amount("new") and not pin.everything:
            return self._nothing_new()
        for hold in rejected:
            pieces = chain.from_iterable(map(ledger.unlearnt, ledger.held(hold)))
            self._asked.add("new", self._present(pieces, stat_of), 0)
        new = self._store.write_pieces(f"{self._folder}-new.jsonl", _merged(self._asked.pieces("new")))
        old = None
        if uses_old:
            learnt = ledger.learnt(None if model.window_s is None else time.time() - model.window_s)
            old = self._store.write_pieces(f"{self._folder}-old.jsonl", self._present(learnt, stat_of))
        if not new and not old:
            reason = f"there is no {'' if uses_old else 'new '}data in {remote.shown(source.place)}{self._unfinished}"
            return Concluded(pin.update, "cancelled", reason=reason)
        return Pinning(pin.update, ledger.number, ledger.standing.live, source.place, new, old, tuple(rejected))

    def _scan(self) -> Iterator[Piece]:
        """All unlearnt data. Files that were copied in just before the request get a moment to settle."""
        catalog = Catalog(self._ledger, self._model, self._store_url)
        for _ in catalog.scan():
            pass
        began_s = time.time()
        while (due_s := catalog.due_s) < began_s + SETTLE_S * 1.5 + DOUBT_S * (not catalog.unlearnt.amount()):
            time.sleep(max(due_s - time.time(), 0))
            catalog.examine(time.time())
        troubles = catalog.troubles(unreadable=False)[1] | catalog.troubles(unreadable=True)[1]
        self._unfinished = "".join(f"; {path}: {why}" for path, why in troubles.items())
        if any(hold.reason != "rejected" for hold in self._ledger.holds()):
            self._unfinished += f'; "tacl held {self._pin.model}" lists what is held'
        return catalog.unlearnt.pieces()

    def _new(self, stat_of: Callable[[str], Stat | None]) -> Iterator[Piece]:
        """A file that was renamed or rewritten since its batch was made is left for the watcher to sort out."""
        identity = Identity(self._ledger, self._source, stat_of)
        for piece in self._present(self._asked.pieces("asked"), stat_of):
            parts = list(piece.without(self._ledger.taken(piece.path)))
            with suppress(FileNotFoundError, PermissionError):
                if parts and (stat := stat_of(piece.path)) and identity.agrees(piece, stat):
                    yield from parts

    def _present(self, pieces: Iterable[Piece], stat_of: Callable[[str], Stat | None]) -> Iterator[Piece]:
        source, pause_s = self._source, 3 * SETTLE_S if self._model.settle is None else self._model.settle
        for piece in pieces:
            with suppress(FileNotFoundError, PermissionError):
                while source.wants(piece.path) and (stat := stat_of(piece.path)):
                    if source.contains(piece, piece.path, stat):
                        yield piece
                        break
                    # A longer copy may be on its way over it, and the model must not lack its rows for that.
                    is_changing = (
                        source.is_near and stat.size < piece.checked and time.time() < stat.changed_s + pause_s
                    )
                    if not is_changing or time.monotonic() > self._patient_until_s:
                        break
                    time.sleep(0.1)

    def _nothing_new(self) -> Concluded:
        live = self._ledger.standing.live
        left = chain.from_iterable(map(self._ledger.unlearnt, self._asked.pieces("asked")))
        if live and self._asked.amount("asked") and not any(left):
            return Concluded(self._pin.update, "published", live)
        return Concluded(self._pin.update, "cancelled", reason="its data has been deleted, changed or held since")


def _merged(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Each row once, though batches may overlap. Rows that were read at different times keep their own."""
    for _, group in groupby(pieces, key=lambda piece: piece.path):
        taken: list[Range] = []
        for piece in group:
            yield from piece.without(taken)
            taken = joined([*taken, piece.range])
