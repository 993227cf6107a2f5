"""Keeps a model's part of the store bounded: expired versions, old logs and what ended updates left."""

import time
from collections.abc import Callable

from tacl.domain import TRIAL_PREFIX
from tacl.store import ModelStore
from tacl.store.ledger import Ledger
from tacl.store.records import Version, safe

KEPT_LOGS = 200
# An update's folder is a leftover once the scheduler has not had it open for this long.
LEFTOVER_S = 600.0
_EXPIRED = "expired.json"


class Upkeep:
    def __init__(self, store: ModelStore, ledger: Callable[[], Ledger]) -> None:
        self._store, self._ledger = store, ledger
        self._expired: int | None = None
        self._strays: set[str] = set()
        self._next_sweep_s = 0.0

    def discard(self, update: str) -> None:
        self._clear(safe(update))

    def tend(self, open_updates: set[str]) -> None:
        self._expire()
        if time.monotonic() >= self._next_sweep_s:
            self._sweep(open_updates)
            self._next_sweep_s = time.monotonic() + LEFTOVER_S

    def _clear(self, name: str) -> None:
        """The update's own folder goes last, since by it a sweep finds what a crash has left."""
        files, result = self._store.files, self._ledger().result_of(name)
        if isinstance(result, Version):
            for attempt in files.list(f"outputs/{name}"):
                if f"outputs/{name}/{attempt}" != result.folder:
                    files.remove(f"outputs/{name}/{attempt}")
        else:
            files.remove(f"outputs/{name}")
        files.remove(f"updates/{name}")

    def _expire(self) -> None:
        store, last = self._store, self._store.last()
        if self._expired is None:
            self._expired = store.read(_EXPIRED, int) or 0
        for version in range(self._expired + 1, last.standing.oldest_kept if last else 0):
            store.files.remove(f"versions/{version}")
            store.files.remove(store.version(version, last).folder.rpartition("/")[0])
            store.write(_EXPIRED, version)
            self._expired = version

    def _sweep(self, open_updates: set[str]) -> None:
        files = self._store.files
        strays = files.list("updates").keys() - map(safe, open_updates)
        for name in strays & self._strays:
            self._clear(name)
        self._strays = strays - self._strays
        logs = files.list("logs")
        trials = {name for name in logs if name.startswith(TRIAL_PREFIX)}
        for kind in (trials, logs.keys() - trials):
            for name in sorted(kind, key=logs.__getitem__)[:-KEPT_LOGS]:
                files.remove(f"logs/{name}")
