"""Fixes the version that an update starts from and the data that it gets. Only here is it decided which data is new."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, filterfalse, groupby

from msgspec.structs import replace

from tacl.bus.messages import new_id
from tacl.config.model import ModelConfig
from tacl.core.domain import REMEMBER_S, SCORING_PREFIX
from tacl.core.events import Concluded, Pinned
from tacl.core.instructions import Pin
from tacl.sources.excluding import has_only_excluded_rows, hold_copies
from tacl.sources.patterns import Patterns
from tacl.sources.pieces import Piece, RowRange, joined, source_of
from tacl.sources.protocol import Outdated
from tacl.sources.unlearnt import Unlearnt
from tacl.store import ModelStore, records
from tacl.store.history import Overtaken
from tacl.store.ledger import Ledger
from tacl.store.records import Batch, Listing, Moved, Pinning
from tacl.system import remote
from tacl_daemon.releases import chains
from tacl_daemon.releases.measuring import NothingToLearn, measure
from tacl_daemon.releases.publishing import conclusion
from tacl_daemon.releases.restarting import RestartPlan, go_back, must_restart, plan_restart
from tacl_daemon.releases.searches import pin_search


def pin(
    pin: Pin, model: ModelConfig, store: ModelStore, ledger: Ledger, store_url: str, upstream: dict[str, int]
) -> Pinned | Concluded:
    """Write the update's pinning, once, or say why the update ends here.

    `upstream` has the live version of each model that this one comes after.
    """
    is_due = chains.has_changed(upstream, store, ledger)

    def choose() -> Pinning | Concluded:
        if model.data is None:
            is_only_for_upstream = not pin.everything and set(pin.batches) == {chains.FOR_UPSTREAM}
            if is_only_for_upstream and ledger.state.head and not is_due:
                return conclusion(pin.update, store.version(ledger.state.head, ledger.last))
            plan = plan_restart(model, store, ledger, from_scratch=pin.from_scratch)
            return Pinning(pin.update, ledger.number, ledger.state.head, restart=plan.restart if plan else None)
        # Only a search's first trial, or a request from before an upgrade, comes without a batch.
        names = None if pin.everything else tuple(dict.fromkeys(pin.batches))
        while True:
            try:
                may_be_empty = is_due or must_restart(ledger, from_scratch=pin.from_scratch)
                names = names or (measure(pin.update, model, store, ledger, store_url, may_be_empty=may_be_empty)[0],)
                return _DataSelection(pin, names, model, store, ledger).make(upstream_changed=is_due)
            except NothingToLearn as reason:
                return reason.cancel(pin.update)
            except Outdated as reason:
                if not pin.everything:
                    return Concluded(pin.update, "outdated", reason=str(reason))
                names = None
            except Overtaken:
                continue

    if pin.update.startswith(SCORING_PREFIX):  # The watcher has pinned it.
        return _store_pinning(
            pin, store.pinning(pin.update) or Concluded(pin.update, "cancelled", reason="its data is gone"), store
        )
    if pin.search is not None:
        return _store_pinning(pin, pin_search(pin.search, model, store, ledger, choose, upstream), store)
    if result := ledger.result_of(pin.update, since_s=time.time() - REMEMBER_S):
        return conclusion(pin.update, result)
    found = store.pinning(pin.update)
    # An old update's id may be reused once the scheduler has forgotten it. "stale" makes the scheduler pick a new id.
    if ledger.result_of(pin.update) or (found and found.parent != ledger.state.head):
        return Concluded(pin.update, "stale")
    chosen = found or choose()
    if found is None and isinstance(chosen, Pinning):
        chosen = replace(chosen, recipe_digest=model.recipe_digest(), train_on=model.train_on, upstream=upstream)
    return _store_pinning(pin, chosen, store)


def _store_pinning(pin: Pin, choice: Pinning | Concluded, store: ModelStore) -> Pinned | Concluded:
    if isinstance(choice, Concluded):
        return choice
    found = store.pin(replace(choice, update=pin.update))
    listed = sum(listing.amount.rows for listing in (found.old, found.new) if listing)
    return Pinned(pin.update, found.rows or listed or None)


class _DataSelection:
    """Works out an update's data from its requests' batches, less what has been learnt since they were listed.

    It raises Outdated if a later record makes a batch unreliable, and the data is then listed again.
    """

    def __init__(self, pin: Pin, names: Iterable[str], model: ModelConfig, store: ModelStore, ledger: Ledger) -> None:
        self._pin, self._update, self._model, self._store, self._ledger = pin, pin.update, model, store, ledger
        self._whole = {source.name for source in model.sources if source.gives_all}
        self._pieces, self._batches = Unlearnt(), list[Batch]()
        windows_s = {source.name: source.window_s for source in model.sources if source.window_s}
        for name in names:
            batch = store.read(store.batch_key(name, "json"), Batch)
            if batch and set(batch.whole) == self._whole and batch.windows_s == windows_s:
                self._batches.append(batch)
            elif batch or "/" in name or store.files.has_file(store.batch_key(name)):
                raise Outdated("its list of data is from before a change of the config or of tacl")
            # Otherwise the watcher has removed the batch, because its request has ended.

    def make(self, *, upstream_changed: bool) -> Pinning | Concluded:
        ledger, store, pieces = self._ledger, self._store, self._pieces
        if not self._batches:
            return Concluded(self._update, "cancelled", reason="its data has been deleted, changed or held since")
        last, folder = self._batches[-1], f"{store.update_key(self._update)}/{new_id()}"
        excluded = ledger.exclusions.paths
        if any(batch.excluded != excluded for batch in self._batches):
            raise Outdated("data has been excluded or readmitted")
        try:
            for batch in self._batches:
                self._add_new(batch)
            if self._whole:
                self._add_snapshot(last)
        except FileNotFoundError:
            raise Outdated("its list of data is gone") from None
        is_unchanged = all(self._is_in_live_version(source, last) for source in self._whole)
        plan = plan_restart(self._model, store, ledger, from_scratch=self._pin.from_scratch)
        is_forced = plan or upstream_changed or any(batch.forced for batch in self._batches)
        if not pieces.amount("new") and is_unchanged and not is_forced:
            return self._nothing_new()
        rejected = [hold.id for hold in ledger.holds() if hold.reason == "rejected"]
        present, withheld = set(last.rejected), ledger.withheld() if rejected else {}
        for hold in rejected:
            # A batch says which rejected files still exist, but only for holds that are older than it is.
            there = (each for each in ledger.held(hold) if hold > last.after or each.path in present)
            unlearnt = chain.from_iterable(map(ledger.unlearnt, filter(self._is_given_once, there)))
            pieces.add("new", (part for each in unlearnt for part in each.without(withheld.get(each.path, ()))), 0)
        pieces.add("old", plan.pieces() if plan else (), 0)
        self._drop_excluded(excluded)
        new = store.write_pieces(f"{folder}-new.jsonl", _without_overlaps(pieces.pieces("new")))
        old = store.write_pieces(f"{folder}-old.jsonl", _without_overlaps(pieces.pieces("old")))
        if plan and not new and not old:
            return self._nothing_left(plan)
        if not new and not old and (self._whole or not upstream_changed):
            return self._nothing_new()
        place = self._model.data if isinstance(self._model.data, str) else None
        has_window = any(extent.since_s is not None for extent in last.extents.values())
        once = sum(own.rows for source, (own, _) in pieces.by_source("new").items() if source not in self._whole)
        return Pinning(
            self._update,
            ledger.number,
            ledger.state.head,
            place and remote.shown(place),
            new,
            old,
            tuple(rejected),
            extents=last.extents,
            rows=once + (plan.rows if plan else 0) + last.rows - last.rows_once if has_window else None,
            restart=plan.restart if plan else None,
            excluded=excluded,
        )

    def _drop_excluded(self, excluded: tuple[str, ...]) -> None:
        """Rejected data may have been excluded since, and a table's pieces may have only excluded rows."""
        pieces, sources = self._pieces, self._model.sources
        for source in sources if excluded else ():
            pieces.drop_files(Patterns(excluded).match, source.name)
        # A source that is given whole may have had a copy of the excluded rows before they were excluded.
        is_first_since = self._ledger.exclusions.changed_at > self._ledger.state.head_since
        older = filterfalse(self._is_given_once, pieces.pieces("old")) if is_first_since else ()
        if hold_copies(chain(pieces.pieces("new"), older), sources, self._ledger):
            raise Outdated("some of its data has excluded rows, and is held")
        if has_only_excluded_rows(chain(pieces.pieces("new"), pieces.pieces("old")), excluded, sources, self._store):
            if passed_over := self._store.write_pieces(f"data/{new_id()}.jsonl", pieces.pieces("new")):
                self._ledger.commit(records.Adopted(data=passed_over))
            pieces.drop("new")
            pieces.drop("old")

    def _nothing_left(self, plan: RestartPlan) -> Concluded:
        """A restart has no data. If all that was learnt since a clean version is excluded, that version goes live."""
        base = plan.restart.base
        if base is None or plan.restart.cause == "asked" or self._pin.search:
            return Concluded(self._update, "failed", reason="no data is left to train on: it is excluded or deleted")
        go_back(base, self._store, self._ledger)
        return self._served_by(base)

    def _served_by(self, version: int) -> Concluded:
        """End the update without training, because this live version or waiting candidate already serves it."""
        if version in self._ledger.state.waiting:
            return conclusion(self._update, self._store.version(version))
        return Concluded(self._update, "published", version)

    def _read(self, listing: Listing | None) -> Iterator[Piece]:
        return self._store.pieces(listing.key) if listing else iter(())

    def _is_given_once(self, piece: Piece) -> bool:
        return source_of(piece.path) not in self._whole

    def _is_in_live_version(self, source: str, batch: Batch) -> bool:
        live = self._ledger.live_extents.get(source)
        return live is not None and live.digest == batch.extents[source].digest

    def _add_new(self, batch: Batch) -> None:
        """Add the batch's pieces of the sources that give each row once, unless they are learnt or held by now."""
        ledger = self._ledger
        changes = [self._store.record(number).change for number in range(batch.after + 1, ledger.number + 1)]
        moved = {path for change in changes if isinstance(change, records.Noticed) for path in chain(*change.moves)}
        paths_by_lead: dict[str, set[str]] = {}
        for piece in ledger.added_since(batch.after):
            paths_by_lead.setdefault(piece.lead, set()).add(piece.path)
        if batch.after > ledger.number:
            raise Outdated("the store has gone back")

        def unclaimed(piece: Piece) -> Iterator[Piece]:
            known = ledger.furthest(piece.path) if changes else None
            # Another update may have learnt these rows under another name, or other rows under this one.
            if piece.path in moved or (known and known.lead != piece.lead):
                raise Outdated(f"{piece.path} has been renamed or rewritten")
            if not known and paths_by_lead.get(piece.lead):
                raise Outdated(f"{piece.path} may have been learnt under another name")
            return piece.without(ledger.taken(piece.path))

        self._pieces.add(
            "new", chain.from_iterable(map(unclaimed, filter(self._is_given_once, self._read(batch.new)))), 0
        )

    def _add_snapshot(self, batch: Batch) -> None:
        """Add all the data of the sources that the trainer gets whole, divided into new pieces and learnt ones."""
        ledger, pieces = self._ledger, self._pieces
        self._record_overwrites(batch)
        skipped = self._failed_ranges(batch)
        for piece in self._read(batch.snapshot):
            for part in piece.without(skipped.get(piece.path, ())):
                # A table that is given whole has no `lead` digest, and no entries in the ledger.
                new = list(ledger.unlearnt(part)) if part.lead else []
                pieces.add("new", new, 0)
                pieces.add("old", part.without(each.range for each in new), 0)
        for later in chain(
            ledger.added_since(batch.after), *(self._read(each.new) for each in self._batches[:-1] if each.forced)
        ):
            if self._is_given_once(later) or later.path in batch.replaced or skipped.get(later.path):
                continue
            if all(own.rows_through < later.rows_through for own, _, _ in pieces.of_file(later.path)):
                raise Outdated(f"{later.path} is not in its list of data")
        for source in self._whole:
            live, own = ledger.live_extents.get(source), batch.extents[source]
            if (
                live
                and (live.version or 0) > (own.version or 0)
                and max(ledger.state.live_since, ledger.state.head_since) > batch.after
            ):
                raise Outdated("the live version has read a later version of the table")
        for number in range(batch.after + 1, ledger.number + 1):
            if isinstance(self._store.record(number).change, records.Rollback | records.Decided):
                raise Outdated("data has been held or released")

    def _failed_ranges(self, batch: Batch) -> dict[str, list[RowRange]]:
        """By file, the rows that other requests have failed on, which are left out so that the rest can be learnt.

        Nothing is left out if fewer than half of the live version's rows would remain.
        """
        had = sum(extent.rows for extent in self._ledger.live_extents.values())
        if batch.skipped is None or 2 * (batch.rows - batch.skipped.amount.rows) < had:
            return {}
        own: dict[str, list[RowRange]] = {}
        for piece in chain.from_iterable(self._read(each.new) for each in self._batches):
            own.setdefault(piece.path, []).append(piece.range)
        skipped: dict[str, list[RowRange]] = {}
        for piece in chain.from_iterable(map(self._ledger.unlearnt, self._read(batch.skipped))):
            skipped.setdefault(piece.path, []).extend(part.range for part in piece.without(own.get(piece.path, ())))
        return skipped

    def _record_overwrites(self, batch: Batch) -> None:
        """Record that files were overwritten after another update learnt them, so that their content counts as new."""
        ledger, replaced = self._ledger, set(batch.replaced)
        later = {piece.path for piece in ledger.added_since(batch.after)} & replaced if replaced else set()
        pieces = (piece for piece in self._read(batch.snapshot) if piece.path in later) if later else ()
        paths = {
            each.path
            for each in pieces
            if (known := ledger.furthest(each.path)) and known.fingerprint != each.fingerprint
        }
        if paths:
            ledger.commit(Moved(moves=tuple((path, f"/{ledger.number + 1}/{path}") for path in sorted(paths))))

    def _nothing_new(self) -> Concluded:
        """End an update that has no data: as published if another has learnt that data, and else as cancelled."""
        head = self._ledger.state.head
        with suppress(FileNotFoundError):
            asked = chain.from_iterable(self._read(batch.new) for batch in self._batches)
            if head and not any(chain.from_iterable(map(self._ledger.unlearnt, asked))):
                return self._served_by(head)
        return Concluded(self._update, "cancelled", reason="its data has been deleted, changed or held since")


def _without_overlaps(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Remove the overlaps between batches. Pieces are not joined, since each has the fingerprint of its own reading."""
    for _, group in groupby(pieces, key=lambda piece: piece.path):
        taken: list[RowRange] = []
        for piece in group:
            yield from piece.without(taken)
            taken = joined([*taken, piece.range])
