"""Tracks the requests that the watcher makes for a model, and retries the data of those that fail.

An offer is such a request together with the watcher's notes on it. Offers are kept in Redis, so that another watcher
can take over. If training fails on an offer's data but succeeds on other data, the watcher bisects that data to find
the bad file, and holds only that file.
"""

from collections.abc import Callable
from dataclasses import dataclass

import structlog
from msgspec.structs import replace

from tacl.bus import Bus
from tacl.bus.messages import message, new_id
from tacl.core.backoff import backoff_s
from tacl.core.domain import Outcome, Value
from tacl.core.events import Requested
from tacl.sources.source_set import SourceSet
from tacl.sources.unlearnt import UNREQUESTED, Unlearnt
from tacl.store import ModelStore
from tacl.store.history import Overtaken
from tacl.store.records import Held, safe
from tacl.views.data import Amount, Extent
from tacl_daemon.releases.chains import FOR_UPSTREAM

log = structlog.get_logger()

FIRST_PAUSE_S, LONGEST_PAUSE_S = 15.0, 3600.0
# Until another update has shown that the trainer works, failed data is split into at most this many offers.
MOST_UNPROVEN_PARTS = 4
# When more offers than that have failed, one of them is retried this often.
PROBE_S = 300.0
# An outcome is kept for days, so an offer this old that has none is sent again, which is harmless.
RESEND_S = 86_400.0

# Takes a request and the time. Returns the request with its energy allowance, or None if its budget is used up.
Admit = Callable[[Requested, float], Requested | None]


class Offer(Value, frozen=True):
    """A request of the watcher's, with what is needed to retry it."""

    request: Requested
    offered_s: float
    failures: int = 0
    # `failed_after` is the model's latest version when this data last failed. The data is `suspect` if a later
    # version was trained before this try, so that another failure is the data's fault.
    failed_after: int | None = None
    suspect: bool = False
    # What each source that is trained on as a whole held, and whether to train even if that has not changed.
    extents: dict[str, Extent] = {}
    forced: bool = False


@dataclass
class _FailedOffer:
    offer: Offer
    retry_s: float
    error: str


class Offers:
    """A model's open and failed offers. Changes are made in memory first, and `sync` repeats them in Redis."""

    def __init__(self, store: ModelStore, bus: Bus, sources: SourceSet | None, admit: Admit | None = None) -> None:
        self._admit = admit or (lambda request, _: replace(request, most_j=None))
        self._store, self._bus, self._sources = store, bus, sources
        self._unlearnt = sources.unlearnt if sources else Unlearnt()
        self.open: dict[str, Offer] = {}
        self.failed: dict[str, _FailedOffer] = {}
        self._ended: set[str] = set()
        # Offers from before this watcher started, which may have failed long ago.
        self._inherited: set[str] = set()
        self._probe_s = 0.0
        self.is_synced = False

    def amount(self, *, failed: bool) -> Amount:
        offers = [failure.offer for failure in self.failed.values()] if failed else self.open.values()
        return sum(map(self._amount, offers), Amount())

    def _amount(self, offer: Offer) -> Amount:
        """The offer's data. An offer for deleted or changed rows has no new pieces, and counts as one file."""
        changed = Amount(1, int(offer.request.samples or 0)) if offer.extents and not offer.forced else Amount()
        return self._unlearnt.amount(offer.request.id) or changed

    @property
    def retry_s(self) -> float | None:
        """When failed data is next offered again, if nothing else happens."""
        soonest_s = min((failure.retry_s for failure in self.failed.values()), default=None)
        return soonest_s and max(soonest_s, self._probe_s if len(self.failed) > MOST_UNPROVEN_PARTS else 0.0)

    @property
    def asked(self) -> dict[str, Extent] | None:
        """What the sources held for the latest request that is not over."""
        offers = [*(failure.offer for failure in self.failed.values()), *self.open.values()]
        return max(reversed(offers), key=lambda offer: offer.offered_s).extents if offers else None

    def make(
        self, cause: str, news: Amount, now_s: float, *, name: str | None = None, for_upstream: bool = False
    ) -> None:
        """Ask for an update with all unrequested data. `news` is what has made the trigger fire.

        A request that is made `for_upstream` trains nothing if another update has meanwhile had the same inputs.
        """
        if self._sources:
            self._sources.seal()
        request = Requested(
            name or new_id(), self._store.name, batch=FOR_UPSTREAM if for_upstream else None, cause=cause
        )
        self._open(Offer(request, now_s, forced=not news and not for_upstream), UNREQUESTED, news.rows)

    def sync(self, now_s: float) -> None:
        """Read outcomes and other watchers' offers, retry failed offers, and send those that Redis does not have."""
        model = self._store.name
        noted = self._bus.offers(model, Offer)
        adopted = noted.keys() - self.open.keys() - self.failed.keys() - self._ended
        for name in adopted:
            self._adopt(name, noted[name], now_s)
        outcomes = self._bus.outcomes(list(self.open))
        if self._sources and outcomes:
            self._sources.ledger.refresh()  # The ledger must include the records behind these outcomes.
        for name, outcome in outcomes.items():
            self._conclude(name, outcome, now_s)
        self._inherited.clear()
        for name in list(self.failed):
            self._reconsider(name, now_s, forgotten=name not in noted)
        for name, offer in list(self.open.items()):
            if name not in noted or (name in adopted and now_s - offer.offered_s > RESEND_S):
                self._send(name, offer, now_s, is_known=name in noted)
        self._bus.withdraw(model, *self._ended)
        for name in list(self._ended):
            self._store.remove_batch(name)
            self._ended.remove(name)
        if not self.is_synced:
            self._sweep(now_s)
        self.is_synced = True

    def _send(self, name: str, offer: Offer, now_s: float, *, is_known: bool) -> None:
        if request := offer.request if is_known else self._admit(offer.request, now_s):
            self.open[name] = offer = replace(offer, request=request)
            self._bus.offer(self._store.name, name, offer, message(request))
        else:
            self._unlearnt.move(name, UNREQUESTED)
            del self.open[name]
            self._ended.add(name)

    def _open(self, offer: Offer, source: str, changed_rows: float, *, files: int = -1) -> None:
        name = offer.request.id
        if self._sources:
            self._unlearnt.move(source, name, files=files)
            failed = [*self.failed, *(each for each, other in self.open.items() if other.failures), source]
            skip = [each for each in dict.fromkeys(failed) if each != UNREQUESTED]
            try:
                batch = self._sources.write_batch(name, name, offer.offered_s, skip=skip, forced=offer.forced)
            except OSError:
                self._unlearnt.move(name, source)
                raise
            samples = min(
                max(batch.new.amount.rows if batch.new else 0, changed_rows * (files < 0 and not batch.rows_once)),
                batch.rows,
            )
            request = replace(offer.request, batch=name, samples=samples, old_samples=batch.rows - samples)
            offer = replace(offer, request=request, extents={each: batch.extents[each] for each in batch.whole})
        self.open[name] = offer

    def _adopt(self, name: str, offer: Offer, now_s: float) -> None:
        if self._sources and offer.request.batch and self._store.files.exists(key := self._store.batch_key(name)):
            self._unlearnt.drop(name)
            self._unlearnt.add(name, self._store.pieces(key), now_s)
            self._sources.touch(self._unlearnt.paths(name))
        self.open[name] = offer
        self._inherited.add(name)

    def _conclude(self, name: str, outcome: Outcome, now_s: float) -> None:
        offer = self.open.pop(name)
        if self._sources is None or offer.request.batch is None:
            self._ended.add(name)
            return
        self._sources.touch(self._unlearnt.paths(name))
        # A refusal by the scheduler is also called rejected, but has no update.
        if outcome.status in ("published", "candidate") or (outcome.status == "rejected" and outcome.update):
            self._end(name)
            return
        pause_s = backoff_s(offer.failures + 1, FIRST_PAUSE_S, LONGEST_PAUSE_S) * (name not in self._inherited)
        last_version = self._sources.ledger.state.last_version
        after = last_version if offer.failed_after is None or offer.suspect else offer.failed_after
        offer = replace(offer, failures=offer.failures + 1, failed_after=after)
        if outcome.status != "failed":
            offer = replace(offer, failed_after=None, suspect=False)
        self.failed[name] = _FailedOffer(offer, now_s + pause_s, outcome.reason)
        self._unlearnt.failed_offers.add(name)
        if not offer.suspect:
            log.warning("data will be offered again", model=outcome.model, request=name, in_s=round(pause_s))

    def _reconsider(self, name: str, now_s: float, *, forgotten: bool) -> None:
        """Decide what to do with a failed offer: leave it, retry it, split it in two, or hold its one file."""
        assert self._sources is not None
        if self._sources.scanned_s is None or self._sources.backlog_s == 0:
            return  # Its files may have changed.
        failure, files = self.failed[name], self._unlearnt.amount(name).files
        offer, has_changed = failure.offer, name in self._unlearnt.changed_offers
        at_fault = offer.suspect and not has_changed
        proven = offer.failed_after is not None and self._sources.ledger.state.last_version > offer.failed_after
        if at_fault and files == 1:
            if not self._hold(name, failure.error):
                return
        elif files or self._is_only_offer_for_change(offer):
            if self._sources.obstacle(now_s):
                return
            if not (at_fault or proven or has_changed or forgotten or self._may_probe(failure, now_s)):
                return
            may_split = offer.failures > 1 and len(self.failed) + len(self.open) < MOST_UNPROVEN_PARTS
            halve = files > 1 and (
                at_fault or (may_split and not proven and not has_changed and offer.failed_after is not None)
            )
            again = replace(offer, offered_s=now_s, suspect=proven and not at_fault and not has_changed)
            for part in (files // 2, -1) if halve else (-1,):
                request = replace(offer.request, id=new_id(), cause="retry")
                self._open(replace(again, request=request), name, offer.request.samples or 0, files=part)
        del self.failed[name]
        self._end(name)

    def _is_only_offer_for_change(self, offer: Offer) -> bool:
        """Whether this offer, which has no new pieces, is the only one for a change such as deleted files."""
        assert self._sources is not None
        is_latest = bool(offer.extents) and self.asked is offer.extents and not offer.forced
        return is_latest and any(
            self._sources.changed(source, None) for source in offer.extents if source in self._sources.catalogs
        )

    def _may_probe(self, failure: _FailedOffer, now_s: float) -> bool:
        """Whether to retry now. Many failures suggest a broken trainer, so the offers then retry one at a time."""
        if now_s < failure.retry_s:
            return False
        if len(self.failed) + len(self.open) > MOST_UNPROVEN_PARTS:
            if now_s < self._probe_s:
                return False
            self._probe_s = now_s + PROBE_S
        return True

    def _hold(self, name: str, error: str) -> bool:
        assert self._sources is not None
        paths = list(self._unlearnt.paths(name))
        if data := self._store.write_pieces(f"data/{new_id()}.jsonl", self._unlearnt.pieces(name)):
            try:
                self._sources.ledger.commit(Held(reason="failed", data=data, detail=error[-2000:]))
            except Overtaken:
                self._store.files.remove(data.key)
                return False
            name = self._store.name
            log.warning("data held", model=name, reason="failed", files=paths, see=f"tacl held {name}")
        return True

    def _end(self, name: str) -> None:
        self._unlearnt.drop(name)
        self._ended.add(name)
        self._unlearnt.failed_offers.discard(name)
        self._unlearnt.changed_offers.discard(name)

    def _sweep(self, now_s: float) -> None:
        """Remove the batches of offers that were never sent, or that Redis has lost."""
        wanted = {safe(name) for name in (*self.open, *self.failed)}
        for name, written_s in self._store.files.list("batches").items():
            if name.partition(".")[0] not in wanted and now_s - written_s > RESEND_S:
                self._store.files.remove(f"batches/{name}")
