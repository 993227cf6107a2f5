"""Admits and cancels requests, notices missed bounds, and applies the config's model policies."""

from heapq import heappush

from msgspec.structs import replace

from tacl.core.domain import NEVER, REMEMBER_S, Outcome
from tacl.core.events import Cancelled, Configured, Paused, Requested, TariffChanged
from tacl.core.instructions import Instruction, Notice, Replan, Settle
from tacl.estimates import predictions
from tacl.machine import rentals, teams, updates
from tacl.machine.state import Model, Request, State, Update

MAX_OPEN_REQUESTS = 1_000_000
RECENT_ARRIVALS = 32
# A request for an unknown model waits this long, because the scheduler may not have reloaded the config yet.
EARLY_S = 5.0
# Machines join one by one, so a gang is rejected as too large only if there are still too few after this long.
GANG_GRACE_S = 300.0


def on_configured(state: State, event: Configured) -> list[Instruction]:
    todo: list[Instruction] = []
    if removed := state.models.keys() - event.models.keys():
        for update in [update for update in state.updates.values() if update.model in removed]:
            when = " while it was being published, so the store may have its version" * (update.phase == "publishing")
            todo += updates.end(state, update, "cancelled", reason=f"its model was taken out of tacl.toml{when}")
        for name in removed:
            del state.models[name]
    for name, policy in event.models.items():
        model = state.models.setdefault(name, Model(policy))
        if (model.policy.epochs is None, model.policy.workers) != (policy.epochs is None, policy.workers):
            _retire_profiles(state, name)
        model.policy = policy
    state.costs = event.costs
    teams.recount(state)
    todo += rentals.configure(state, event.pools)
    early, state.early = state.early, {}
    for arrival_s, request in early.values():
        if request.model in state.models:
            todo += _admit(state, request, arrival_s)
        elif state.now_s - arrival_s >= EARLY_S:
            todo += _refuse(request, f'the scheduler\'s tacl.toml has no model "{request.model}"')
        else:
            state.early[request.id] = arrival_s, request
    return [*todo, Replan(None)]


def _retire_profiles(state: State, name: str) -> None:
    """Start a model's profiles afresh, because gaining or losing the hook, or resizing its gang, changes epoch times.

    Open updates keep the old profiles under another name.
    """
    former = f"{name}/former"
    state.models[name].movable = True
    if name in state.profiles:
        state.profiles[former] = state.profiles.pop(name)
    if name in state.accuracy:
        state.accuracy[former] = state.accuracy.pop(name)
    for update in state.updates.values():
        if update.profile == name:
            update.profile, update.requests = former, [replace(each, profile=former) for each in update.requests]


def on_tariff_changed(state: State, event: TariffChanged) -> list[Instruction]:
    state.tariff = event.tariff
    return [Replan(None)]


def on_paused(state: State, event: Paused) -> list[Instruction]:
    model = state.models.get(event.model)
    if model is None or model.paused == event.paused:
        return []
    model.paused = event.paused
    return [Replan(None)]


def on_requested(state: State, event: Requested) -> list[Instruction]:
    ended_s = state.ended.get(event.id, state.ended_before.get(event.id, -NEVER))
    if event.id in state.requests or event.id in state.early or state.now_s - ended_s < REMEMBER_S:
        return []
    if len(state.requests) + len(state.early) >= MAX_OPEN_REQUESTS:
        return _refuse(event, f"{MAX_OPEN_REQUESTS:,} requests are open already")
    if event.model not in state.models:
        state.early[event.id] = state.now_s, event
        return []
    return _admit(state, event, state.now_s)


def needs_config(state: State, now_s: float) -> bool:
    """Whether a request has waited EARLY_S for its model, so that a Configured event must admit or reject it."""
    return bool(state.early) and now_s - next(iter(state.early.values()))[0] >= EARLY_S


def _admit(state: State, event: Requested, arrival_s: float) -> list[Instruction]:
    model = state.models[event.model]
    policy = model.policy
    team, (weight, penalty) = policy.team, teams.priority_of(policy, event)
    if team and team.workers and (workers := event.workers or policy.workers) > team.workers:
        return _refuse(event, f'it needs {workers} workers, and team "{team.name}" may use {team.workers}')
    within_s = policy.within_s if event.within_s is None else event.within_s
    if event.trial:
        # Each trial has different parameters and times, so trials do not use the model's profiles.
        within_s, event = None, replace(event, alone=True, profile=f"{event.model}/trial")
    elif event.samples is not None:
        model.usual_samples = event.samples
    request = Request(
        id=event.id,
        model=event.model,
        arrival_s=arrival_s,
        due_s=NEVER if within_s is None else arrival_s + within_s,
        weight=weight,
        penalty=penalty,
        samples=model.usual_samples,
        old_samples=event.old_samples,
        batch=event.batch,
        epochs=event.epochs or policy.epochs,
        profile=event.profile or event.model,
        alone=event.alone,
        params=event.params,
        trial=event.trial,
        cause=event.cause,
        workers=event.workers or policy.workers,
        only_on=event.only_on,
        most_j=event.most_j,
        from_scratch=event.from_scratch,
    )
    state.tally_of(request).requests += 1
    if within_s is not None:
        heappush(state.timers, (request.missed_s, "bound", request.id))
    if not event.alone:
        model.recent_arrivals_s = [*model.recent_arrivals_s[1 - RECENT_ARRIVALS :], arrival_s]
        model.lane.append(request.id)
    if request.workers > 1:
        heappush(state.timers, (state.now_s + GANG_GRACE_S, "size", request.id))
    update = updates.create(state, request.id, [request])
    todo = updates.measure(update) if policy.has_data and event.batch is None and not event.trial else []
    # The model's running leg now delays this request too, so the planner may have to guarantee it.
    first = None if event.alone else state.updates[model.lane[0]].attempt
    return todo + (
        [Replan(first.leg.update), Replan(request.id)] if first and not first.leg.guaranteed else [Replan(request.id)]
    )


def on_size_checked(state: State, request_id: str) -> list[Instruction]:
    """Reject a gang that no class is large enough for."""
    update = state.updates.get(state.requests.get(request_id, ""))
    if update is None or update.sealed:
        return []
    suitable = [each for each in state.classes.values() if predictions.mismatch(state, update, each) is None]
    small = [f"{each.name} {why}" for each in suitable if (why := predictions.shortage(state, update, each))]
    if not small or len(small) < len(suitable):
        return []
    way_out = 'lower "workers", add workers, or give those on several hosts an "address"'
    reason = state.models[update.model].error = f"its gang is larger than the pool: {'; '.join(small)}; {way_out}"
    return updates.end(state, update, "rejected", reason=reason)


def on_bound_passed(state: State, request_id: str) -> list[Instruction]:
    update, request = _find(state, request_id)
    if update is None or request is None or request.missed_s > state.now_s:
        return []
    state.models[request.model].tally.missed += 1
    return [Notice("bound missed", request.model, request.id, f"its update is {update.phase}")]


def on_cancelled(state: State, event: Cancelled) -> list[Instruction]:
    if early := state.early.pop(event.request, None):
        return [Settle(Outcome(event.request, early[1].model, "cancelled", state.now_s - early[0]))]
    update, request = _find(state, event.request)
    if update is None or request is None or update.phase == "publishing":
        return []  # Too late to cancel: the version may be in the store already.
    others = [other for other in update.requests if other is not request]
    settled = updates.settle(
        state, request, "cancelled", reason=f"cancelled by {event.by}" if event.by else "cancelled on request"
    )
    return [settled, *updates.restart(state, update, [[other] for other in others])]


def _find(state: State, request_id: str) -> tuple[Update | None, Request | None]:
    if request_id not in state.requests:
        return None, None
    update = state.updates[state.requests[request_id]]
    return update, next(request for request in update.requests if request.id == request_id)


def _refuse(event: Requested, reason: str) -> list[Instruction]:
    return [Settle(Outcome(event.id, event.model, "rejected", latency_s=0.0, reason=reason))]
