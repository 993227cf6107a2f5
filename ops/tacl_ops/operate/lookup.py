"""From what a person types to the update that is meant."""

import re
import time
from collections.abc import Iterable

from tacl.config import Config
from tacl.errors import TaclError
from tacl.estimates import outlook
from tacl.views.explain import Explanation, explain, story_of
from tacl.views.history.reader import Reader
from tacl.views.history.records import LegRecord, RequestRecord
from tacl.views.scheduler import Forecast, Question, SchedulerView
from tacl.views.worth import WorthView

# Only a random id may be cut short. The start of a key could be another key.
PREFIX = re.compile(r"[0-9a-f]{4,}")
FORECAST_S, POLL_S = 6.0, 0.1


def story(reader: Reader, config: Config, name: str) -> tuple[list[RequestRecord], list[LegRecord]]:
    """Of a model's present update or else its last; or of the one that an id, or the start of one, names."""
    state = reader.state
    if name in config.models or name in state.models:
        lane = state.models[name].lane if name in state.models else []
        past = reader.find(
            lambda each: each.model == name and not each.trial and (not lane or each.update == lane[0]), 1
        )
        if not past.requests:
            raise TaclError(
                f'model "{name}" has had no request yet; "tacl status {name}" says what its trigger waits for'
            )
        return story_of(past.requests[-1].id, past.legs, past.requests)
    past = reader.find(lambda each: _begins(each.id, name) or _begins(each.update, name), 1)
    ids = {own: each.update for each in past.requests for own in (each.id, each.update)}
    return story_of(completed(name, ids, "request or update", config), past.legs, past.requests)


def completed(name: str, ids: dict[str, str], what: str, config: Config) -> str:
    """The id that starts so. Several may, if `ids` says that they stand for the same thing."""
    if name in ids:
        return name
    found = {ids[own]: own for own in ids if _begins(own, name)}
    if len(found) > 1:
        raise TaclError(f"{name!r} is the start of several ids: {few(found.values())}")
    if not found:
        raise TaclError(
            f"no model and no {what} is called {name!r}; "
            f'the models are {few(config.models)}, and "tacl history" lists ids'
        )
    return found.popitem()[1]


def explained(reader: Reader, config: Config, name: str) -> Explanation:
    requests, legs = story(reader, config, name)
    forecast = _forecast(reader, requests[0].update) if requests[0].end_s is None else None
    return explain(reader.state, requests, legs, reader.now_s(), forecast)


def worth_of(reader: Reader, config: Config, name: str) -> WorthView | None:
    """The watcher's last word on a model whose trigger is automatic."""
    if name not in config.models or not config.models[name].trigger.auto:
        return None
    found = reader.bus.views([f"worth:{name}"], WorthView) if reader.bus else {}
    return found.get(f"worth:{name}") or WorthView('no watcher looks after it; start "tacl up" or "tacl watch"')


def few(names: Iterable[str]) -> str:
    listed = list(names)
    return (", ".join(listed[:8]) or "none") + f" and {len(listed) - 8:,} more" * (len(listed) > 8)


def _begins(own: str, name: str) -> bool:
    return own == name or (own.startswith(name) and bool(PREFIX.fullmatch(name)))


def _forecast(reader: Reader, update_id: str) -> Forecast | None:
    """Only the leader has the plan. It shows that of the most urgent updates, and of those that it is asked about."""
    update, bus = reader.state.updates[update_id], reader.bus
    planned = update.phase not in ("resting", "publishing") and outlook.modes(reader.state, update)
    if bus is None or not planned or not reader.has_scheduler():
        return None
    give_up_s, listed = time.monotonic() + FORECAST_S, False
    while time.monotonic() < give_up_s:
        view = bus.views(["scheduler"], SchedulerView).get("scheduler")
        own = next((each for each in view.updates if each.id == update_id), None) if view else None
        if own and own.plan:
            return own.plan
        if own is None and (listed or bus.outcomes([update.requests[0].id])):
            break
        if own and not listed:  # An update far down a long queue has no plan yet.
            give_up_s, listed = min(give_up_s, time.monotonic() + FORECAST_S / 4), True
        if own is None:
            bus.show({"question": Question(bus.now_s(), [update_id])})
        time.sleep(POLL_S)
    return None
