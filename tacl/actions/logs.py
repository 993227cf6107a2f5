"""Trainers' logs, out of the store. A worker stores the log of a running leg every few seconds."""

from contextlib import suppress

from msgspec import Struct

from tacl.actions.context import Context, Name
from tacl.actions.lookup import find_update
from tacl.errors import NotFound, TaclError, Unreachable
from tacl.store import TrainerLog


class LegLog(Struct):
    update: str
    attempt: str
    text: str


class LogCursor(Struct):
    """Where a reader of the logs stands. Give these fields to the next call."""

    # The time of the latest change to a log, and how many logs have that time: S3 counts in whole seconds.
    after_s: float
    seen: int
    request: str | None = None
    update: str | None = None


class ChangedLogs(Struct):
    """Each log is whole. With `has_ended`, the update that was asked for will write no more."""

    logs: list[LegLog]
    has_ended: bool
    cursor: LogCursor


def logs(context: Context, model: str, update: Name | None = None) -> list[LegLog]:
    """Give what an update's trainer wrote, oldest leg first. `update` is an id or its start, by default the latest."""
    context.require_model(model)
    store = context.store.model(model)
    found = store.logs(update)
    if not found and update:
        with suppress(TaclError):
            _, legs = find_update(context, update)
            found = [log for own in dict.fromkeys(leg.update for leg in legs) for log in store.logs(own)]
        if not found:
            raise NotFound(f'model "{model}" has no log of an update {update!r}; leave the id out for the latest')
    if not found:
        raise NotFound(f'model "{model}" has no log yet; "tacl status" says when it will train')
    return _leg_logs(found)


def changed_logs(
    context: Context,
    model: str,
    update: Name | None = None,
    request: Name | None = None,
    after_s: float | None = None,
    seen: int = 0,
) -> ChangedLogs:
    """Give the logs that have changed since an earlier call, to follow a model or one of its updates.

    The first call gives at most `update`. Each later call gives the fields of the last answer's `cursor`.
    """
    context.require_model(model)
    if update and not request:
        first = find_update(context, update)[0][0]
        if first.model != model:
            raise TaclError(f'{update!r} is an update of "{first.model}", not of "{model}"')
        update, request = first.update, first.id
    has_ended = False
    if request:
        with suppress(Unreachable):
            # An update that starts again gets a new id.
            open_requests = context.history().state.requests
            update, has_ended = open_requests.get(request, update), request not in open_requests
    store = context.store.model(model)
    times_s = store.files.list("logs")
    latest_s = max(times_s.values(), default=0.0)
    cursor = LogCursor(latest_s, sum(at_s == latest_s for at_s in times_s.values()), request, update)
    updates: list[str | None] = []
    if has_ended or (cursor.after_s, cursor.seen) != (after_s, seen):
        if update or after_s is None:
            updates = [update]
        else:
            changed = sorted((file for file, at_s in times_s.items() if at_s >= after_s), key=times_s.__getitem__)
            updates = list(dict.fromkeys(file.partition(".")[0] for file in changed))
    return ChangedLogs(_leg_logs([log for own in updates for log in store.logs(own)]), has_ended, cursor)


def _leg_logs(found: list[TrainerLog]) -> list[LegLog]:
    return [LegLog(*log) for log in found]
