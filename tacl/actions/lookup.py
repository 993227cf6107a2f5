"""From what a person types to the update, or the period, that is meant."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Annotated

from msgspec import Meta

from tacl.actions.context import Context
from tacl.core.units import Seconds, show_names
from tacl.errors import NotFound, TaclError
from tacl.views.explain import records_of_update
from tacl.views.history.records import LegRecord, RequestRecord

# Only a random id may be cut short. The start of a key could be another key.
ID_PREFIX = re.compile(r"[0-9a-f]{4,}")

Moment = Annotated[str, Meta(max_length=100, description='A time back such as "7d", or a date such as "2025-03-01".')]


def find_update(context: Context, name: str) -> tuple[list[RequestRecord], list[LegRecord]]:
    """The requests and legs of one update. `name` is an id, the start of one, or a model for its latest update."""
    reader = context.history()
    if is_model(context, name):
        queue = reader.state.models[name].lane if name in reader.state.models else []
        past = reader.find(
            lambda each: each.model == name and not each.trial and (not queue or each.update == queue[0]), 1
        )
        if not past.requests:
            raise NotFound(
                f'model "{name}" has had no request yet; "tacl status {name}" says what its trigger waits for'
            )
        return records_of_update(past.requests[-1].id, past.legs, past.requests)
    past = reader.find(
        lambda each: (_matches(each.id, name) or _matches(each.update, name)) and context.may_see(each.model), 1
    )
    ids = {own: each.update for each in past.requests for own in (each.id, each.update)}
    return records_of_update(full_id(context, name, ids, "request or update"), past.legs, past.requests)


def is_model(context: Context, name: str) -> bool:
    """Whether the config or the scheduler has a model of this name that the caller may see."""
    return context.may_see(name) and (name in context.config.models or name in context.history().state.models)


def full_id(context: Context, name: str, ids: dict[str, str], what: str) -> str:
    """The key of `ids` that starts with `name`. Several may match, if `ids` maps them to the same value."""
    if name in ids:
        return name
    found = {ids[own]: own for own in ids if _matches(own, name)}
    if len(found) > 1:
        raise TaclError(f"{name!r} is the start of several ids: {few(found.values())}")
    if not found:
        raise NotFound(
            f"no model and no {what} is called {name!r}; "
            f'the models are {few(context.visible_models())}, and "tacl history" lists ids'
        )
    return found.popitem()[1]


def few(names: Iterable[str]) -> str:
    """The first names, and how many more there are."""
    return show_names(list(names), 8) or "none"


def period_s(since: str | None, until: str | None, now_s: float) -> tuple[float, float]:
    """The start and the end that --since and --until name. A date without a time zone is in local time."""
    from_s = 0.0 if since is None else _moment_s("--since", since, now_s)
    to_s = now_s if until is None else min(_moment_s("--until", until, now_s), now_s)
    if from_s >= to_s:
        raise TaclError(f"--since {since} is not before {'now' if to_s == now_s else f'--until {until}'}")
    return from_s, to_s


def _moment_s(option: str, text: str, now_s: float) -> float:
    with suppress(ValueError, OverflowError, OSError):
        return max(datetime.fromisoformat(text.strip()).timestamp(), 0.0)
    with suppress(ValueError):
        if text.strip()[-1:].isalpha():
            return max(now_s - Seconds(text), 0.0)
    raise TaclError(f'{option}: {text!r} is neither a time back such as "7d" nor a date such as "2025-03-01 14:00"')


def _matches(own: str, name: str) -> bool:
    return own == name or (own.startswith(name) and bool(ID_PREFIX.fullmatch(name)))
