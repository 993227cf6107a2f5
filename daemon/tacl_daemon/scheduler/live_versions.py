"""Follows each model's live version in the store, so that no page or scrape ever waits for the store."""

import threading
import time
from collections.abc import Mapping

from tacl.store import Store
from tacl.views.live import StoreView, store_views

# Without news of a change, each model is read this often, but no more than so many in a second.
AGAIN_S, MOST_A_SECOND = 5.0, 10
BATCH, STUCK_S = 64, 30.0


class LiveVersions:
    def __init__(self, store: Store) -> None:
        self._store = store
        # By model. Other threads may look a model up at any time, but must not iterate.
        self.views: dict[str, StoreView] = {}
        self._news: Mapping[str, object] = {}
        # By model, the news at its last reading and the time of that, the longest ago first.
        self._read: dict[str, tuple[object, float]] = {}
        self._wake = threading.Event()
        self._reading_since_s: float | None = None

    def note(self, news: Mapping[str, object]) -> None:
        """Take a token for each model that changes when it may have a new record.

        Models with a changed one are read at once.
        """
        if news != self._news:
            self._news = news
            self._wake.set()

    def errors(self) -> dict[str, str]:
        since_s = self._reading_since_s
        if since_s is not None and time.monotonic() - since_s > STUCK_S:
            return dict.fromkeys(self._news, f"the store at {self._store.url} does not answer")
        return {name: view.error for name in self._news if (view := self.views.get(name)) and view.error}

    def run(self, over: threading.Event) -> None:
        routine_s = 0.0
        while not over.is_set():
            self._wake.wait(1.0)
            self._wake.clear()
            news, clock_s = self._news, time.monotonic()
            for name in self._read.keys() - news.keys():
                del self._read[name], self.views[name]
            names = [name for name in news if name not in self._read or self._read[name][0] != news[name]]
            if clock_s >= routine_s:
                routine_s = clock_s + 1.0
                names += [name for name, (_, at_s) in self._read.items() if clock_s - at_s > AGAIN_S][:MOST_A_SECOND]
            for first in range(0, len(names), BATCH):
                self._reading_since_s = time.monotonic()
                for name, view in store_views(self._store, names[first : first + BATCH]).items():
                    self._read.pop(name, None)
                    self.views[name], self._read[name] = view, (news[name], clock_s)
            self._reading_since_s = None
