"""What the scheduler's log tells: past and open updates, why each waits or ran where it did, and the workers."""

import time
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from tacl.actions.context import Context, Name, Names, Waits
from tacl.actions.lookup import Moment, find_update, period_s
from tacl.errors import Unreachable
from tacl.estimates import predictions
from tacl.views import explain as explanations
from tacl.views.explain import Explanation
from tacl.views.forecasts import Forecast
from tacl.views.history.records import RequestRecord
from tacl.views.history.updates import UpdateRecord, updates_of
from tacl.views.scheduler import ListingRequest, SchedulerView, WorkerView, name_order, worker_views
from tacl.views.worth import WorthView

FORECAST_S, POLL_S = 6.0, 0.1


class Explained(Struct):
    """`worth` is there for a model whose trigger is automatic. `update` is None if that has asked for nothing yet."""

    update: Explanation | None
    worth: WorthView | None = None


class WorkerList(Struct):
    at_s: float
    workers: list[WorkerView]


def explain(context: Context, name: Name) -> Waits[Explained]:
    """Say why an update waits or ran where it did, when it ends, and what a looser bound would save.

    The name is a model, for its present or last update, or the start of an update's or a request's id.
    """
    worth = _automatic_trigger(context, name)
    if worth and not context.history().find(lambda each: each.model == name and not each.trial, 1).requests:
        return Explained(None, worth)
    requests, legs = find_update(context, name)
    forecast = None
    if requests[0].end_s is None:
        forecast = yield from _forecast(context, requests[0].update)
        # The update may have gone on meanwhile.
        requests, legs = find_update(context, requests[0].id)
    reader = context.history()
    told = explanations.explain(reader.state, requests, legs, reader.now_s(), forecast)
    if requests[0].end_s is None and not reader.has_scheduler():
        told.summary = f"No scheduler is running, so nothing moves. When one last did: {told.summary}"
    told.summary = context.without_other_teams(told.summary)
    told.legs = [replace(leg, why=context.without_other_teams(leg.why)) for leg in told.legs]
    return Explained(told, worth)


def history(
    context: Context,
    models: Names = (),
    last: Annotated[int, Meta(ge=1, le=10**6)] = 20,
    since: Moment | None = None,
    trouble: bool = False,
    trials: bool = False,
) -> list[UpdateRecord]:
    """List the latest updates: how each ended, what it took and where it ran.

    `trouble` keeps only the late, failed and rejected. `trials` lists tuning trials in place of updates.
    """
    context.require_access(models)
    reader, named = context.history(), set(models)

    def wanted(request: RequestRecord) -> bool:
        troubled = request.late or request.status in ("failed", "rejected")
        is_named = request.model in named if named else context.may_see(request.model)
        return request.trial == trials and is_named and (troubled or not trouble)

    past = reader.find(wanted, last, period_s(since, None, reader.now_s())[0])
    updates = updates_of(past.legs, past.requests)[-last:]
    for name in () if updates else models:
        context.require_model(name)
    return updates


def workers(context: Context) -> WorkerList:
    """List the workers, and what each is doing."""
    reader = context.history()
    if not reader.has_scheduler():
        raise Unreachable(
            'no scheduler is running, so it is not known which workers are; start "tacl up" or "tacl scheduler"'
        )
    state = reader.state
    views = sorted(worker_views(state, {}), key=lambda each: name_order(each.id))
    away = [WorkerView(name, "", "drained, away") for name in state.drained if name not in state.workers]
    return WorkerList(reader.now_s(), views + away)


def _automatic_trigger(context: Context, name: str) -> WorthView | None:
    """What the watcher last said of the model, if its trigger is automatic."""
    model = context.config.models.get(name)
    if model is None or not model.trigger.auto or not context.may_see(name):
        return None
    found = context.bus.views([f"worth:{name}"], WorthView) if context.config.has_redis else {}
    return found.get(f"worth:{name}") or WorthView('no watcher looks after it; start "tacl up" or "tacl watch"')


def _forecast(context: Context, update_id: str) -> Waits[Forecast | None]:
    """Get an update's plan from the leader, which publishes those of urgent updates and any that it is asked for."""
    reader = context.history()
    update, bus = reader.state.updates.get(update_id), reader.bus
    if update is None or bus is None or update.phase in ("resting", "publishing"):
        return None
    if not predictions.modes(reader.state, update) or not reader.has_scheduler():
        return None
    request, give_up_s, is_listed = update.requests[0].id, time.monotonic() + FORECAST_S, False
    while time.monotonic() < give_up_s:
        view = bus.views(["scheduler"], SchedulerView).get("scheduler")
        own = next((each for each in view.updates if each.id == update_id), None) if view else None
        if own and own.plan:
            return own.plan
        if own is None and (is_listed or bus.outcomes([request])):
            break
        if own and not is_listed:  # An update far down a long queue has no plan yet.
            give_up_s, is_listed = min(give_up_s, time.monotonic() + FORECAST_S / 4), True
        if own is None:
            bus.show({"question": ListingRequest(bus.now_s(), [update_id])})
        yield POLL_S
    return None
