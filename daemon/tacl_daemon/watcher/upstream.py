"""Decides when a model is retrained because a model that it comes `after` has another live version.

The decision follows from the store, so a restart or the loss of Redis neither loses a change nor answers it twice.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from tacl.bus import Bus
from tacl.config.model import ModelConfig
from tacl.core.backoff import backoff_s
from tacl.core.units import show_names
from tacl.store import Store
from tacl.store.records import Record, Trained
from tacl.store.upstream import last_trained, live_versions, was_trained_with
from tacl.views.data import DataView

# The pause before a request that has failed is made again. It doubles with each failure.
FIRST_PAUSE_S, LONGEST_PAUSE_S = 15.0, 3600.0

# Returns all models of the current config.
AllModels = Callable[[], Mapping[str, ModelConfig]]


class _Results(NamedTuple):
    """A model's live version, its newest waiting candidate and the result of its latest update, as of record `last`."""

    last: Record | None = None
    live: Trained | None = None
    candidate: Trained | None = None
    latest: Trained | None = None

    def has_had(self, upstream: Mapping[str, int | None]) -> bool:
        """An update that was rejected, awaits approval or was rolled back counts too, or it would run for ever."""
        return any(was_trained_with(each, upstream) for each in (self.live, self.candidate, self.latest))


class UpstreamWatch:
    """Call `look` to bring the attributes up to date."""

    def __init__(self, name: str, store: Store, bus: Bus, all_models: AllModels) -> None:
        self._name, self._store, self._bus, self._all_models = name, store, bus, all_models
        # The live version of each upstream model.
        self.versions: dict[str, int | None] = {}
        # Whether no update has had these versions, and no open request may yet get them.
        self.is_behind = False
        # The upstream models that are about to be retrained themselves. Waiting for them saves an update.
        self.awaited: list[str] = []
        self._results: dict[str, _Results] = {}
        self._results_when_behind: dict[str, Trained | None] = {}
        self._requests, self._retry_s = 0, 0.0

    @property
    def names(self) -> str:
        return _names(list(self.versions))

    @property
    def obstacle(self) -> str:
        """What the model must wait for before any update, if anything."""
        missing = [name for name, version in self.versions.items() if version is None]
        return f"the first version of {_names(missing)}" if missing else ""

    @property
    def has_failed(self) -> bool:
        """Whether a request for these versions has ended without a result."""
        return self.is_behind and self._requests > 0

    @property
    def waits_for(self) -> str:
        return f"{_names(self.awaited)} to be retrained first" if self.awaited else ""

    def look(self, model: ModelConfig, now_s: float, *, has_open_request: bool) -> None:
        versions = live_versions(self._store, model.upstreams.values())
        if versions != self.versions:
            self.versions, self._requests, self._retry_s = versions, 0, 0.0
        own = self._read(self._name)
        self.is_behind = not (has_open_request or self.obstacle or own.has_had(versions))
        if has_open_request and self._requests:
            self._retry_s = now_s + backoff_s(self._requests, FIRST_PAUSE_S, LONGEST_PAUSE_S)
        if not self.is_behind:
            self.awaited, self._results_when_behind = [], {}
            return
        # Each upstream is awaited for one update at most, so that a chain whose head keeps changing still moves.
        unchanged = [name for name in versions if was_trained_with(own.latest, {name: versions[name]})]
        latest = {name: self._read(name).latest for name in unchanged}
        self._results_when_behind = latest | self._results_when_behind
        self.awaited = [
            name for name in unchanged if latest[name] == self._results_when_behind[name] and self._is_due(name)
        ]

    def cause(self, now_s: float) -> str:
        """Why to ask for an update now, or ""."""
        if not self.is_behind or self.awaited or now_s < self._retry_s:
            return ""
        live = self._results[self._name].live
        changed = [name for name, version in self.versions.items() if not was_trained_with(live, {name: version})]
        return "upstream: " + ", ".join(f"{name} v{self.versions[name]}" for name in changed[:3])

    def requested(self, now_s: float) -> None:
        self.is_behind, self._requests, self._retry_s = False, self._requests + 1, now_s + FIRST_PAUSE_S

    def _is_due(self, name: str) -> bool:
        """Whether this model, or any that it comes after, is to be retrained for its upstream and has not failed to."""
        models, todo, seen = self._all_models(), [name], set[str]()
        while todo:
            if (current := todo.pop()) in seen or current not in models or not models[current].after:
                continue
            seen.add(current)
            upstreams = list(models[current].upstreams.values())
            if not self._read(current).has_had(live_versions(self._store, upstreams)):
                views = self._bus.views([f"watcher:{current}"], DataView).values()
                if not any(view.upstream_failed for view in views):
                    return True
            todo += upstreams
        return False

    def _read(self, name: str) -> _Results:
        store, known = self._store.model(name), self._results.get(name, _Results())
        if (last := store.last()) is None:
            known = _Results()
        elif last != known.last:
            # A store that was restored from a backup is read anew.
            is_later = known.last and known.last.number < last.number and store.record(known.last.number) == known.last
            before = known if is_later else _Results()
            latest = last_trained(store, last, after=before.last.number if before.last else 0) or before.latest
            numbers = last.state.live, last.state.head
            live, head = (store.version(number, last) if number else None for number in numbers)
            known = _Results(last, live, head, latest)
        self._results[name] = known
        return known


def _names(models: list[str]) -> str:
    return show_names([f'"{name}"' for name in models], 3)
