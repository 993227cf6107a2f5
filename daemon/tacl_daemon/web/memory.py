"""What the pages keep of the store, so that a browser left open does not keep reading it."""

import time
from collections.abc import Callable, Hashable
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from tacl.errors import TaclError
from tacl.store import Store
from tacl.store.archive import Archive
from tacl.store.records import Record
from tacl.views.history.chronicle import RECENT
from tacl.views.history.rates import rates_of
from tacl.views.history.records import Digest, LegRecord, RequestRecord, joined
from tacl.views.history.totals import Rates
from tacl.views.status import LiveVersion, live_versions
from tacl_daemon.web.scene import Scene

T = TypeVar("T")

REACH_S = 7 * 86_400
LIVE_S, LONGEST_LIVE_S, RATES_S, RETRY_S = 15.0, 600.0, 600.0, 30.0
SHOWN_RECORDS, MOST_KEPT = 100, 500


class Past(NamedTuple):
    """Oldest first, with what is open at the end. Nothing since `from_s` is missing."""

    from_s: float
    legs: list[LegRecord]
    requests: list[RequestRecord]


class Memory:
    """One for each term of leadership. `problems` are those of the calls since it was last cleared."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.problems = scene, list[str]()
        self._store = Store(scene.config.store) if scene.config else None
        self._kept: dict[Hashable, tuple[float, Any, str]] = {}
        self._lives: dict[str, tuple[float, object, LiveVersion | None]] = {}
        self._earlier: Digest | None = None

    def past(self, also: str) -> Past:
        """Of a very long queue it has the oldest updates, and that which `also` names."""
        scene = self.scene
        if self._earlier is None:
            self._earlier = self._cached("archive", 0.0, self._read_archive, None)
        with scene.lock:
            now_s, chronicle = scene.now_s(), scene.chronicle
            own = Digest(0.0, list(chronicle.recent_legs), list(chronicle.recent_requests))
            running, updates = chronicle.running_legs(now_s), dict(islice(scene.state.updates.items(), RECENT))
            if named := scene.state.updates.get(scene.state.requests.get(also, also)):
                updates[named.id] = named
        whole = joined([self._earlier, own]) if self._earlier and self._earlier.requests else own
        legs, requests = whole.legs[-RECENT:], whole.requests[-RECENT:]
        from_s = max([now_s - REACH_S, *(kept[0].end_s or 0.0 for kept in (legs, requests) if len(kept) == RECENT)])
        return Past(from_s, legs + running, requests + chronicle.open_requests(updates.values()))

    def rates(self, past: Past) -> Rates:
        config, now_s = self.scene.config, self.scene.now_s()
        if config is None or not (config.report.cost or config.report.carbon):
            return self.scene.rates or rates_of(None, past.legs, past.from_s, now_s)
        span_s = now_s - REACH_S, now_s + 86_400
        return self._cached(("rates", id(config)), RATES_S, lambda: rates_of(config, past.legs, *span_s), Rates())

    def lives(self, names: list[str], past: Past, oldest_s: float) -> dict[str, LiveVersion | None]:
        """A new version is seen at once, and a rollback once what was read is `oldest_s` old."""
        if self._store is None:
            published = (each for each in past.requests if each.version and each.end_s)
            return {each.model: LiveVersion(each.version or 0, each.end_s or 0.0, {}) for each in published}
        view, clock_s = self.scene.view, time.monotonic()
        self._lives = {name: kept for name, kept in self._lives.items() if clock_s - kept[0] < LONGEST_LIVE_S}
        news = {name: view.models[name].tally.published_s if view and name in view.models else None for name in names}
        kept = {name for name in names if (own := self._lives.get(name)) and clock_s - own[0] < oldest_s}
        stale = [name for name in names if name not in kept or self._lives[name][1] != news[name]]
        for name, live in live_versions(self._store, stale, self.problems).items():
            self._lives[name] = clock_s, news[name], live
        return {name: self._lives[name][2] for name in names}

    def records(self, name: str, live: LiveVersion | None) -> list[Record]:
        """The model's latest, oldest first."""

        def read() -> list[Record]:
            model = self._store.model(name) if self._store else None
            last = model.last() if model else None
            return list(model.records(after=max(last.number - SHOWN_RECORDS, 0))) if model and last else []

        return self._cached(("records", name, live and live.since_s), 4 * LIVE_S, read, [])

    def _read_archive(self) -> Digest:
        digests, count = [], 0
        config = self.scene.config
        for digest in Archive(config).digests(self.scene.now_s() - REACH_S) if config else ():
            digests.append(digest)
            if (count := count + max(len(digest.legs), len(digest.requests))) >= 2 * RECENT:
                break
        return joined(reversed(digests))

    def _cached(self, key: Hashable, for_s: float, read: Callable[[], T], otherwise: T) -> T:
        clock_s = time.monotonic()
        self._kept = {key: kept for key, kept in list(self._kept.items())[-MOST_KEPT:] if kept[0] > clock_s}
        if key not in self._kept:
            try:
                self._kept[key] = clock_s + for_s, read(), ""
            except (OSError, TaclError) as error:
                self._kept[key] = clock_s + RETRY_S, otherwise, str(error)
        value: T = self._kept[key][1]
        self.problems += filter(None, [self._kept[key][2]])
        return value
