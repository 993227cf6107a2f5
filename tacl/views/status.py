"""Builds the status from the reports of the scheduler, the watcher and the store."""

import time
from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.config import Config
from tacl.core.units import show_duration, show_names
from tacl.store import Store
from tacl.views.conditions import NEEDS_ATTENTION, WATCHER_MISSING_S, ModelFacts, Trouble, about_candidates, judge
from tacl.views.data import DataView, Waiting
from tacl.views.live import LiveVersion, StoreView, store_views
from tacl.views.scheduler import ClassView, ModelView, SchedulerView, UpdateView

# For this long after a scheduler began to lead, missing workers and watchers are taken to be starting too.
STARTING_S = 20.0
# A scheduler counts as hung if its view is older than this.
HUNG_S = 60.0


class WatcherHeartbeat(Struct, frozen=True):
    """When a watcher last reported on a model. It is timed on Redis's clock, since the watcher's may be wrong."""

    has_source: bool
    # The watcher's own time on its last report, and the time on Redis's clock when that report was first seen.
    shown_s: float | None = None
    heard_s: float | None = None

    def after(self, data: DataView | None, now_s: float) -> "WatcherHeartbeat":
        """This heartbeat, updated with the watcher's current report on the model."""
        if data is None:
            return self if self.shown_s is not None else WatcherHeartbeat(self.has_source, shown_s=0.0)
        if data.shown_s == self.shown_s:
            return self
        # A report that already existed at the first look can only be dated by the watcher's own clock.
        return WatcherHeartbeat(
            self.has_source, data.shown_s, min(data.shown_s, now_s) if self.shown_s is None else now_s
        )


class Health(Struct):
    """What the leading scheduler knows outside its state machine. It goes to Redis beside the scheduler's view."""

    leading_since_s: float = 0.0
    # What is wrong with tacl itself, such as a config that cannot be loaded, a sentence each.
    problems: list[str] = []
    watches: dict[str, WatcherHeartbeat] = {}
    # By model, what the scheduler finds wrong with the store.
    store_errors: dict[str, str] = {}
    recipe_digests: dict[str, str] = {}
    # By model: the id of the recipe that an update would run now.
    recipe_ids: dict[str, str] = {}
    # Measured on the clock of the scheduler's views, which runs fast in a demo.
    hung_after_s: float = HUNG_S


class Reports(NamedTuple):
    """What each part last said. `data` and `stored` are by model."""

    view: SchedulerView | None
    health: Health
    data: Mapping[str, DataView]
    # None if the reader has no store. Live versions are then inferred from the scheduler's and the watcher's reports.
    stored: Mapping[str, StoreView] | None


class ModelStatus(Struct):
    """One model's status. `live`, `requests` and `data` are None if there is no version, scheduler or watcher."""

    name: str
    live: LiveVersion | None
    requests: ModelView | None
    data: DataView | None
    # The worst of `conditions`, which are all the states that hold.
    condition: str
    conditions: list[str]
    troubles: list[Trouble]
    # Its candidates that wait for a person or a canary.
    waiting: Waiting | None = None

    @property
    def needs_attention(self) -> bool:
        return self.condition in NEEDS_ATTENTION

    @property
    def new_data(self) -> str | None:
        """A description of the data that is in no open request, or None if the source has not been scanned."""
        if (data := self.data) is None or data.scanned_s is None:
            return f"waits for {data.waits_for}" if data and data.upstream else None
        parts = [str(data.unrequested)] if data.unrequested else []
        if data.failed:
            again = f" within {show_duration(max(data.retry_s - data.shown_s, 0))}" if data.retry_s else ""
            parts.append(f'{data.failed} to try again{again}, or on "tacl retry {self.name}"')
        parts = parts or ["none"]
        if data.unfinished_files:
            first = "".join(f" ({path}: {why})" for path, why in list(data.unfinished.items())[:1])
            parts.append(f"{data.unfinished_files:,} unfinished{first}")
        if data.ignored_files:
            first = ", ".join(f"{path}: {why}" for path, why in list(data.ignored.items())[:3])
            parts.append(f"{data.ignored_files:,} ignored ({first})")
        if data.waits_for and (data.unrequested or not data.failed):
            parts.append(f"waits for {data.waits_for}")
        return "; ".join(parts)


class Status(Struct):
    """`problems` is empty while tacl itself runs as it should. A model's own troubles are with the model."""

    at_s: float
    problems: list[str]
    models: dict[str, ModelStatus]
    updates: list[UpdateView] = []
    phases: dict[str, int] = {}
    classes: list[ClassView] = []
    page_url: str | None = None
    metrics_url: str | None = None
    # The parts that a scheduler which has just started has not heard from yet, a sentence each.
    starting: list[str] = []


def gather(bus: Bus | None, config: Config | None, only: Sequence[str] | None = None) -> Status:
    """Read the current status. Without a bus it reads only the store, and without a config only Redis."""
    now_s, view, health, data, led = time.time(), None, Health(), {}, False
    names = list(config.models) if config else []
    if bus:
        now_s, led = bus.now_s(), Log(bus.connection).has_leader()
        view = bus.views(["scheduler"], SchedulerView).get("scheduler")
        health = (bus.views(["health"], Health).get("health") if led else None) or health
        if led and (view is None or now_s - view.at_s > STARTING_S):
            # A leader that hangs loses its lease, so these views are an earlier leader's, and this one is starting.
            view, health = None, Health(now_s)
        names = list(dict.fromkeys([*names, *(view.models if view else ())]))
        data = {each.model: each for each in bus.views([f"watcher:{name}" for name in names], DataView).values()}
        # Which models need a watcher goes by the leader's config, if there is a leader.
        health.watches = watches_of(None if led and view else config, health.watches, data, now_s)
    names = list(only or names)
    upstream = [each for name in names if name in data for each in data[name].upstream]
    stored = store_views(Store(config.store), list(dict.fromkeys([*names, *upstream]))) if config else None
    status = assess(Reports(view, health, data, stored), now_s, names, led=led)
    if bus and not led:
        age = f", and these figures are {show_duration(max(now_s - view.at_s, 0))} old" if view else ""
        status.problems.insert(0, f'no scheduler is running{age}; requests are kept until "tacl scheduler" starts')
    if only:
        status.updates = [update for update in status.updates if update.model in only]
    return status


def watches_of(
    config: Config | None, known: Mapping[str, WatcherHeartbeat], data: Mapping[str, DataView], now_s: float
) -> dict[str, WatcherHeartbeat]:
    """Update the heartbeats of the config's models that need a watcher or, with no config, of the `known` models."""
    if config:
        known = {
            name: known[name]
            if name in known and known[name].has_source == bool(model.data)
            else WatcherHeartbeat(bool(model.data))
            for name, model in config.models.items()
            if model.data
            or model.after
            or model.trigger.cron
            or model.trigger.quality
            or model.trigger.auto
            or (model.gate and model.gate.canary)
        }
    return {name: watch.after(data.get(name), now_s) for name, watch in known.items()}


def assess(reports: Reports, now_s: float, names: Sequence[str] | None = None, *, led: bool = True) -> Status:
    """The status of these models, by default the scheduler's. Without a working leader, no model's state is known."""
    view, health = reports.view, reports.health
    status = Status(now_s, [], {})
    starting = led and now_s - health.leading_since_s < STARTING_S
    if view:
        status.updates, status.phases, status.classes = view.updates, view.phases, view.classes
    if led and view and now_s - view.at_s > health.hung_after_s:
        status.problems.append(f"the scheduler has done nothing for {show_duration(now_s - view.at_s)}; restart it")
        led = False
    if led and view and view.url:
        status.page_url, status.metrics_url = view.url, f"{view.url}metrics"
    status.problems += health.problems
    silences_s = {name: inf if own.heard_s is None else now_s - own.heard_s for name, own in health.watches.items()}
    unwatched = [name for name, silence_s in silences_s.items() if silence_s >= WATCHER_MISSING_S]
    if starting:
        status.starting += [f"waiting for {'a worker' if view else 'the scheduler'} to start"] * (not status.classes)
        status.starting += ["waiting for the watcher to start"] * bool(unwatched)
    else:
        status.problems += ['there is no worker; start "tacl worker"'] * (led and not status.classes)
        status.problems += [f'no watcher looks after {show_names(unwatched, 5)}; start "tacl watch"'] * bool(unwatched)
    for name in (view.models if view else ()) if names is None else names:
        requests, data = view.models.get(name) if view else None, reports.data.get(name)
        stored = _stored(reports, name, requests)
        if led and requests:
            watch = health.watches.get(name)
            has_source = watch is not None and watch.has_source
            silence_s, digest = silences_s.get(name), health.recipe_digests.get(name)
            recipe_id = health.recipe_ids.get(name, "")
            facts = ModelFacts(name, now_s, requests, data, stored, silence_s, has_source, starting, digest, recipe_id)
            conditions, troubles = judge(facts._replace(upstream=_upstream(reports, data)))
        else:
            conditions, troubles = ["unknown"], _last_known_troubles(requests, data, stored)
        live = stored.live if stored and reports.stored is not None else None
        status.models[name] = ModelStatus(name, live, requests, data, conditions[0], conditions, troubles)
        if stored and stored.waiting:
            status.models[name].waiting = stored.waiting
            if not (led and requests):
                troubles.append(Trouble("candidate", about_candidates(name, stored.waiting, None)))
    if unreadable := [name for name in status.models if (own := (reports.stored or {}).get(name)) and own.error]:
        status.problems.append(f'the store has a fault in {show_names(unreadable, 5)}; see "tacl doctor"')
    return status


def _upstream(reports: Reports, data: DataView | None) -> dict[str, int | None]:
    """The live version of each upstream model. The store is preferred, since the watcher may lag behind it."""
    seen, stored = data.upstream if data else {}, reports.stored or {}
    return seen | {name: view.live.version for name in seen if (view := stored.get(name)) and view.live}


def _stored(reports: Reports, name: str, requests: ModelView | None) -> StoreView | None:
    if reports.stored is not None:
        stored = reports.stored.get(name)
    else:
        published_s, data = requests.tally.published_s if requests else None, reports.data.get(name)
        if published_s is None and data and data.has_live_version:  # The scheduler does not hear of promotions.
            published_s = data.shown_s
        live = None if published_s is None else LiveVersion(0, published_s, {})
        stored = StoreView(live, rejections_in_a_row=data.rejections_in_a_row if data else 0)
        stored.waiting = data.waiting if data else None
    if (error := reports.health.store_errors.get(name)) and not (stored and stored.error):
        return replace(stored or StoreView(), error=error)
    return stored


def _last_known_troubles(requests: ModelView | None, data: DataView | None, stored: StoreView | None) -> list[Trouble]:
    details = requests.error if requests else "", stored.error if stored else "", *(data.alerts if data else ())
    return [Trouble("unknown", detail) for detail in details if detail]
