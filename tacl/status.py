"""What the scheduler, the watcher and the store say, put together."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec import Struct

from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.config import Config
from tacl.data_view import DataView
from tacl.errors import TaclError
from tacl.store import Store
from tacl.views import ClassView, ModelView, SchedulerView, UpdateView

WATCHER_SILENT_S = 60.0


class LiveVersion(Struct):
    version: int
    since_s: float
    metrics: dict[str, float]


class ModelStatus(Struct):
    """A part is None where it is not known: no version yet, no scheduler, no watcher."""

    live: LiveVersion | None
    requests: ModelView | None
    data: DataView | None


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


def gather(bus: Bus | None, config: Config | None) -> Status:
    """With no bus, only the store is read. With no config, only Redis."""
    status, view, data = Status(time.time(), [], {}), None, {}
    names = list(config.models) if config else []
    if bus:
        status.at_s = bus.now_s()
        view = bus.views(["scheduler"], SchedulerView).get("scheduler")
        names = list(dict.fromkeys([*names, *(view.models if view else ())]))
        data = bus.views([f"watcher:{name}" for name in names], DataView)
        if not Log(bus.connection).has_leader():
            status.problems.append('no scheduler is running; requests are kept until "tacl scheduler" starts')
        elif view and not view.classes:
            status.problems.append('there is no worker; start "tacl worker"')
        heard = {each.model for each in data.values() if status.at_s - each.shown_s < WATCHER_SILENT_S}
        if (
            unwatched := [name for name, model in config.models.items() if model.data and name not in heard]
            if config
            else []
        ):
            status.problems.append(f'no watcher looks after {", ".join(unwatched[:5])}; start "tacl watch"')
    if view:
        status.updates, status.phases, status.classes = view.updates, view.phases, view.classes
        status.page_url, status.metrics_url = view.url, view.url and f"{view.url}metrics"
    with ThreadPoolExecutor(16) as pool:
        lives = pool.map(partial(_live, Store(config.store) if config else None, status.problems), names)
    for name, live in zip(names, lives, strict=True):
        status.models[name] = ModelStatus(live, view.models.get(name) if view else None, data.get(f"watcher:{name}"))
    return status


def _live(store: Store | None, problems: list[str], name: str) -> LiveVersion | None:
    if store is None:
        return None
    model = store.model(name)
    try:
        last = model.last()
        if last is None or last.standing.live is None:
            return None
        version = model.version(last.standing.live, last)
        return LiveVersion(version.version, model.record(last.standing.live_since).at_s, version.metrics)
    except (OSError, TaclError) as error:
        problems.append(f"cannot read the versions of {name}: {error}")
        return None
