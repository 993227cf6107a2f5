"""What the scheduler, the watcher and the store say, put together."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Literal

from msgspec import Struct

from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.config import Config
from tacl.core.units import show_duration
from tacl.errors import TaclError
from tacl.store import Store
from tacl.store.files import Folder
from tacl.views.data import DataView
from tacl.views.scheduler import ClassView, ModelView, SchedulerView, UpdateView

WATCHER_SILENT_S = 60.0

Condition = Literal[
    "late", "failing", "paused", "at risk", "retrying", "check data", "updating", "fresh", "no version", "unknown"
]
BAD: tuple[Condition, ...] = ("late", "failing")
NEEDS_ATTENTION: tuple[Condition, ...] = (*BAD, "at risk", "retrying", "check data")


class LiveVersion(Struct):
    version: int
    since_s: float
    metrics: dict[str, float]


class ModelStatus(Struct):
    """A part is None where it is not known: no version yet, no scheduler, no watcher."""

    live: LiveVersion | None
    requests: ModelView | None
    data: DataView | None
    condition: Condition = "unknown"

    @property
    def troubles(self) -> list[str]:
        error = self.requests.error if self.requests else ""
        return [each for each in (error, *(self.data.alerts if self.data else ())) if each]

    @property
    def new_data(self) -> str | None:
        """What no open request covers."""
        if (data := self.data) is None or data.scanned_s is None:
            return None
        parts = [str(data.unrequested)] if data.unrequested else []
        if data.failed:
            again = f" within {show_duration(max(data.retry_s - data.shown_s, 0))}" if data.retry_s else ""
            parts.append(f'{data.failed} to try again{again}, or on "tacl retry"')
        parts = parts or ["none"]
        if data.unfinished_files:
            first = "".join(f" ({path}: {why})" for path, why in list(data.unfinished.items())[:1])
            parts.append(f"{data.unfinished_files:,} unfinished{first}")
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


def gather(bus: Bus | None, config: Config | None, only: Sequence[str] | None = None) -> Status:
    """With no bus, only the store is read. With no config, only Redis."""
    status, view, data, led = Status(time.time(), [], {}), None, {}, False
    names = list(config.models) if config else []
    if bus:
        status.at_s, led = bus.now_s(), Log(bus.connection).has_leader()
        view = bus.views(["scheduler"], SchedulerView).get("scheduler")
        names = list(dict.fromkeys([*names, *(view.models if view else ())]))
        data = {each.model: each for each in bus.views([f"watcher:{name}" for name in names], DataView).values()}
        if not led:
            age = f", and these figures are {show_duration(max(status.at_s - view.at_s, 0))} old" if view else ""
            status.problems.append(f'no scheduler is running{age}; requests are kept until "tacl scheduler" starts')
        status.problems += absentees(view if led else None, data, config, status.at_s)
    if view:
        status.updates, status.phases, status.classes = view.updates, view.phases, view.classes
    if view and view.url and led:
        status.page_url, status.metrics_url = view.url, f"{view.url}metrics"
    if only:
        names, status.updates = list(only), [update for update in status.updates if update.model in only]
    lives = live_versions(Store(config.store), names, status.problems) if config else {}
    for name in names:
        requests = view.models.get(name) if view else None
        model = status.models[name] = ModelStatus(lives.get(name), requests, data.get(name))
        model.condition = condition_of(model) if led else "unknown"
    return status


def absentees(view: SchedulerView | None, data: dict[str, DataView], config: Config | None, now_s: float) -> list[str]:
    """What to say of missing workers and watchers."""
    problems = ['there is no worker; start "tacl worker"'] if view and not view.classes else []
    heard = {name for name, each in data.items() if now_s - each.shown_s < WATCHER_SILENT_S}
    if unwatched := [
        name for name, model in (config.models if config else {}).items() if model.data and name not in heard
    ]:
        more = f" and {len(unwatched) - 5:,} more" if len(unwatched) > 5 else ""
        problems.append(f'no watcher looks after {", ".join(unwatched[:5])}{more}; start "tacl watch"')
    return problems


def condition_of(model: ModelStatus) -> Condition:
    """The first of `Condition` that holds."""
    if (own := model.requests) is None:
        return "unknown"
    holding: dict[Condition, object] = {
        "late": own.overdue,
        "failing": own.tally.unmet_s is not None,
        "paused": own.paused,
        "at risk": own.at_risk,
        "retrying": own.error and own.open_requests,
        "check data": model.data and model.data.alerts,
        "updating": own.open_requests,
        "fresh": model.live or own.tally.published_s is not None,
    }
    return next((condition for condition, holds in holding.items() if holds), "no version")


def live_versions(store: Store, names: list[str], problems: list[str]) -> dict[str, LiveVersion | None]:
    read = partial(_live, store, problems)
    if len(names) < 2 or isinstance(store.model(names[0]).files, Folder):
        return {name: read(name) for name in names}
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(16) as pool:
        return dict(zip(names, pool.map(read, names), strict=True))


def _live(store: Store, problems: list[str], name: str) -> LiveVersion | None:
    try:
        model = store.model(name)
        last = model.last()
        if last is None or last.standing.live is None:
            return None
        since = last if last.standing.live_since == last.number else model.record(last.standing.live_since)
        return LiveVersion(last.standing.live, since.at_s, model.version(last.standing.live, last).metrics)
    except (OSError, TaclError) as error:
        problems.append(f"cannot read the versions of {name}: {error}")
        return None
