"""What the pages read from the store and the archive. It is cached, since an open page is renewed every second."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple, TypeVar

import msgspec
from cachetools import TLRUCache

from tacl.actions.provenance import VersionDetails, describe
from tacl.errors import TaclError
from tacl.store import Store
from tacl.store.archive import Archive
from tacl.store.records import Record, Version
from tacl.views.history.rates import currency_of, rates_of
from tacl.views.history.recorder import RECENT
from tacl.views.history.records import Digest, LegRecord, RentalRecord, RequestRecord, joined
from tacl.views.history.totals import Rates
from tacl.worth.journal import KEY, ScoreJournal
from tacl_daemon.web.leader_state import LeaderState
from tacl_daemon.web.versions import VersionEntry

T = TypeVar("T")

HISTORY_S = 7 * 86_400
STORED_S, RATES_S, RETRY_S, SCORES_S = 600.0, 600.0, 30.0, 5.0
SHOWN_RECORDS, SHOWN_FILES, MOST_KEPT = 100, 3, 500


class RecentHistory(NamedTuple):
    """The legs, requests and rentals since `from_s`, oldest first, followed by those that are still open."""

    from_s: float
    legs: list[LegRecord]
    requests: list[RequestRecord]
    rentals: Sequence[RentalRecord] = ()


class PageData:
    """It lasts as long as this scheduler leads. A read that fails adds its error to `problems`, for the page."""

    def __init__(self, leader: LeaderState) -> None:
        self.leader, self.problems = leader, list[str]()
        self._store = Store(leader.config.store) if leader.config else None
        # By key: for how long it is kept, the value, and the error of a failed read.
        self._kept: TLRUCache[Hashable, tuple[float, Any, str]] = TLRUCache(MOST_KEPT, _expiry_s)
        self._earlier: Digest | None = None

    def past(self, also: str) -> RecentHistory:
        """The last week's history. Of a very long queue it has only the oldest updates, and the one `also` names."""
        leader = self.leader
        if self._earlier is None:
            self._earlier = self._cached("archive", 0.0, self._read_archive, None)
        with leader.lock:
            now_s, recorder = leader.now_s(), leader.recorder
            own = Digest(0.0, list(recorder.recent_legs), list(recorder.recent_requests))
            own.rentals, rented = list(recorder.recent_rentals), recorder.open_rentals(now_s)
            running, updates = recorder.running_legs(now_s), dict(islice(leader.state.updates.items(), RECENT))
            if named := leader.state.updates.get(leader.state.requests.get(also, also)):
                updates[named.id] = named
        whole = joined([self._earlier, own]) if self._earlier and self._earlier.requests else own
        legs, requests = whole.legs[-RECENT:], whole.requests[-RECENT:]
        from_s = max([now_s - HISTORY_S, *(kept[0].end_s or 0.0 for kept in (legs, requests) if len(kept) == RECENT)])
        requests += recorder.open_requests(updates.values())
        return RecentHistory(from_s, legs + running, requests, whole.rentals + rented)

    def rates(self, past: RecentHistory) -> Rates:
        config, now_s = self.leader.config, self.leader.now_s()
        if config is None:
            return self.leader.rates or Rates(currency=currency_of(past.legs))
        span_s = now_s - HISTORY_S, now_s + 86_400
        key = "rates", msgspec.json.encode(config.report)
        rates = self._cached(key, RATES_S, lambda: rates_of(config, (), *span_s), Rates())
        # Only the config's tables are kept. The legs' currency changes with the legs.
        return rates if rates.cost else rates._replace(currency=currency_of(past.legs))

    def records(self, name: str, last: int) -> list[Record]:
        """The model's latest records, up to number `last`, oldest first."""

        def read() -> list[Record]:
            numbers = range(max(last - SHOWN_RECORDS, 0) + 1, last + 1)
            return [self._store.model(name).record(number) for number in numbers] if self._store else []

        return self._cached(("records", name, last), STORED_S, read, [])

    def journal(self, name: str) -> ScoreJournal | None:
        def read() -> ScoreJournal | None:
            return self._store.model(name).read(KEY, ScoreJournal) if self._store else None

        return self._cached(("journal", name), SCORES_S, read, None)

    def version(self, name: str, number: int) -> Version | None:
        def read() -> Version | None:
            return self._store.model(name).version(number) if self._store else None

        return self._cached(("version", name, number), STORED_S, read, None)

    def provenance(self, name: str, number: int) -> VersionDetails | None:
        def read() -> VersionDetails | None:
            last = self._store.model(name).last() if self._store else None
            is_there = last is not None and 1 <= number <= last.state.last_version
            return describe(self._store.model(name), number) if self._store and is_there else None

        return self._cached(("provenance", name, number), SCORES_S, read, None)

    def files(self, name: str, entry: VersionEntry) -> list[str]:
        """The first few of the files that a version's new data came from."""
        if self._store is None or entry.trained is None or (data := entry.trained.data) is None:
            return []
        model = self._store.model(name)

        def read() -> list[str]:
            paths = (path for path, _ in groupby(piece.path for piece in model.pieces(data.key)))
            return list(islice(paths, SHOWN_FILES))

        return self._cached(("files", name, data.key), STORED_S, read, [])

    def _read_archive(self) -> Digest:
        digests, count = [], 0
        config = self.leader.config
        for digest in Archive(config).digests(self.leader.now_s() - HISTORY_S) if config else ():
            digests.append(digest)
            if (count := count + max(len(digest.legs), len(digest.requests))) >= 2 * RECENT:
                break
        return joined(reversed(digests))

    def _cached(self, key: Hashable, for_s: float, read: Callable[[], T], otherwise: T) -> T:
        if (kept := self._kept.get(key)) is None:
            try:
                kept = for_s, read(), ""
            except (OSError, TaclError) as error:
                kept = RETRY_S, otherwise, str(error)
            self._kept[key] = kept
        value: T = kept[1]
        self.problems += filter(None, [kept[2]])
        return value


def _expiry_s(_key: Hashable, kept: tuple[float, Any, str], now_s: float) -> float:
    return now_s + kept[0]
