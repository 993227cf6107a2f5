"""Cancelling and retrying requests, pausing models and draining workers.

With `confirm`, an action checks its names against the scheduler's state, and returns once the scheduler has acted.
Without it, the action only appends to the log, which needs no tacl.toml.
"""

import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from tacl.actions import requests
from tacl.actions.context import Context, Name, Names, Waits, WaitSeconds
from tacl.actions.lookup import few, find_update, full_id, is_model
from tacl.bus.messages import message
from tacl.core.backoff import backoff_s
from tacl.core.domain import Outcome
from tacl.core.events import Cancelled, Drained, Paused
from tacl.errors import NotFound, TaclError, Unreachable
from tacl.machine import State
from tacl.store.ledger import Ledger
from tacl.views.data import Hold
from tacl.views.history.records import UNSERVED

CONFIRM_S = 10.0


class Cancellation(Struct):
    """How each request ended. One that was being published already is not cancelled."""

    outcomes: list[Outcome] = []
    # How many other requests had merged with these and start again, and of which models.
    restarted: int = 0
    restarted_models: list[str] = []
    # The models whose watcher will ask for the same data again.
    watched_models: list[str] = []


class Retry(Struct):
    """The new request's id, and the held data that counts as new again."""

    request: str
    released: list[Hold]


class PausedModel(Struct):
    model: str
    is_paused: bool
    # A leg that runs goes on. None without `confirm`.
    is_training: bool | None = None


class DrainedWorker(Struct):
    worker: str
    is_drained: bool
    # It is still running a leg. None without `confirm`.
    is_busy: bool | None = None


def cancel(context: Context, names: Names, confirm: bool = True) -> Waits[Cancellation]:
    """Cancel open requests, and stop their training. Their data stays unlearnt.

    A name is a model, for all its open requests, or the start of an update's or a request's id. Without `confirm`, it
    is a request's whole id, and no outcome is waited for.
    """
    by = context.by if context.is_remote else ""
    if context.caller.team is not None:
        # Only the scheduler's state says whose an open request is, so it must have read one that was just submitted.
        known = [name for name in names if context.bus.knows(name) and not context.bus.outcomes([name])]
        yield from _wait_until(
            context, lambda state: all(each in state.requests or context.bus.outcomes([each]) for each in known)
        )
    if not confirm:
        own = [name for name in names if context.caller.team is None or _is_visible(context, name)]
        context.bus.append(*(message(Cancelled(request, by)) for request in own))
        return Cancellation()
    ids = list(dict.fromkeys(request for name in names for request in _open_requests(context, name)))
    state = context.history().state
    updates = [state.updates[name] for name in {state.requests[each] for each in ids if each in state.requests}]
    merged = {each.id for update in updates for each in update.requests}.difference(ids)
    result = Cancellation(
        restarted=len(merged),
        restarted_models=sorted({update.model for update in updates}) if merged else [],
        watched_models=sorted({update.model for update in updates if any(each.batch for each in update.requests)}),
    )
    context.bus.append(*(message(Cancelled(request, by)) for request in ids))
    if not requests.scheduler(context).is_running:
        raise Unreachable("no scheduler is running; it is cancelled when one starts")
    give_up_s = time.monotonic() + CONFIRM_S
    for request in ids:
        ended = yield from requests.wait(context, request, max(give_up_s - time.monotonic(), 0))
        if ended.outcome is None:
            raise TaclError("too late: it is being published, and the store is slow to answer")
        result.outcomes.append(ended.outcome)
    return result


def retry(context: Context, name: Name) -> Waits[Retry]:
    """Ask again for an update that came to nothing, with its bound and parameters, and any data held for failing.

    The name is a model, for its last update, or the start of an id.
    """
    if names_model := name in context.config.models and context.may_see(name):
        reader = context.history()
        ended = reader.find(lambda each: each.model == name and each.end_s is not None and not each.trial, 1).requests
        if not ended:
            raise TaclError(f'no update of "{name}" has ended yet; "tacl submit {name}" asks for one')
        failed = ended[-1]
    else:
        failed = find_update(context, name)[0][0]
    context.require_model(failed.model)
    ledger = Ledger(context.store.model(failed.model))
    ledger.refresh()
    holds = [hold.id for hold in ledger.holds() if hold.reason == "failed"]
    if failed.trial:
        raise TaclError(f"{failed.id} is a tuning trial, and its search has counted it as it ended")
    if failed.status not in UNSERVED and not (holds and names_model):
        how = "is still open" if failed.end_s is None else f"was {failed.status}"
        raise TaclError(
            f"update {failed.update} {how}, so there is nothing to retry; "
            f'"tacl submit {failed.model}" asks for a new one'
        )
    released = ledger.decide("release", holds, context.by)
    within_s = None if failed.due_s is None else round(failed.due_s - failed.arrival_s, 3)
    from_scratch = failed.cause.partition(" by ")[0] == requests.FROM_SCRATCH
    again = yield from requests.submit(
        context, failed.model, within=within_s, params=failed.params, from_scratch=from_scratch
    )
    return Retry(again.request, released)


def pause(context: Context, models: Names, confirm: bool = True) -> Waits[list[PausedModel]]:
    """Start no more training of these models. A running leg goes on, requests gather, and their bounds run on."""
    return (yield from _set_paused(context, models, paused=True, confirm=confirm))


def resume(context: Context, models: Names, confirm: bool = True) -> Waits[list[PausedModel]]:
    """Let paused models train again."""
    return (yield from _set_paused(context, models, paused=False, confirm=confirm))


def drain(
    context: Context, workers: Names, undo: bool = False, wait_s: WaitSeconds = 0, confirm: bool = True
) -> Waits[list[DrainedWorker]]:
    """Let workers end their legs, and give them no more, also after they restart. `undo` gives them work again.

    With `confirm`, a name may be a pattern such as "host7-*", and `wait_s` waits for all of them to be idle.
    """
    bus = context.bus  # If tacl is not running, say that, and not that a worker is unknown.
    names = _workers_matching(context.history().state, workers) if confirm else workers
    bus.append(*(message(Drained(name, drained=not undo)) for name in names))
    if not confirm:
        return [DrainedWorker(name, not undo) for name in names]

    def busy(state: State) -> set[str]:
        return {name for name in names if name in state.workers and state.workers[name].attempts}

    yield from _confirm(context, lambda state: all((name in state.drained) != undo for name in names))
    yield from _wait_until(context, lambda state: undo or not busy(state), wait_s)
    working = busy(context.history().state)
    return [DrainedWorker(name, not undo, name in working) for name in names]


def _set_paused(context: Context, models: Sequence[str], *, paused: bool, confirm: bool) -> Waits[list[PausedModel]]:
    for name in models:
        context.require_model(name)
    bus = context.bus  # If tacl is not running, say that, and not that a model is unknown.
    if confirm and (unknown := sorted(set(models) - context.history().state.models.keys())):
        raise TaclError(
            f'the scheduler has not loaded model "{unknown[0]}" yet; try again once "tacl status" shows its state'
        )
    bus.append(*(message(Paused(name, paused=paused)) for name in dict.fromkeys(models)))
    if not confirm:
        return [PausedModel(name, paused) for name in models]
    yield from _confirm(
        context, lambda state: all(state.models[name].paused == paused for name in models if name in state.models)
    )
    training = {update.model for update in context.history().state.updates.values() if update.attempt}
    return [PausedModel(name, paused, name in training) for name in models]


def _open_requests(context: Context, name: str) -> list[str]:
    """The ids of the requests that a name stands for. Where a request and its update share an id, it is the request."""
    if is_model(context, name):
        own = (each for each in context.history().state.updates.values() if each.model == name and not each.trial)
        return [request.id for update in own for request in update.requests]
    if context.bus.knows(name) and (context.caller.team is None or _is_visible(context, name)):
        return [name]
    updates = {own: each for own, each in context.history().state.updates.items() if context.may_see(each.model)}
    open_ids = {request.id: request.id for update in updates.values() for request in update.requests}
    ids = open_ids | {own: own for own in updates} | {update.requests[0].id: own for own, update in updates.items()}
    name = full_id(context, name, ids, "open request")
    return [name] if name in open_ids else [request.id for request in updates[name].requests]


def _is_visible(context: Context, request: str) -> bool:
    """Whether the request, open or ended, is of a model that the caller may see."""
    state = context.history().state
    if request in state.requests:
        return context.may_see(state.updates[state.requests[request]].model)
    return any(context.may_see(each.model) for each in context.bus.outcomes([request]).values())


def _workers_matching(state: State, patterns: Sequence[str]) -> list[str]:
    known = dict.fromkeys([*state.workers, *state.drained])
    found: dict[str, None] = {}
    for pattern in patterns:
        matching = [pattern] if pattern in known else [name for name in known if fnmatchcase(name, pattern)]
        if not matching:
            raise NotFound(f"no worker is called {pattern!r}; there are {few(known)}")
        found |= dict.fromkeys(matching)
    return list(found)


def _confirm(context: Context, has_acted: Callable[[State], bool]) -> Waits[None]:
    """Return once the scheduler's state shows the change, or raise."""
    if not requests.scheduler(context).is_running:
        raise Unreachable("no scheduler is running; this is noted, and takes effect when one starts")
    if not (yield from _wait_until(context, has_acted)):
        raise TaclError(f'the scheduler has not acted on it within {CONFIRM_S:g}s; "tacl status" shows whether it does')


def _wait_until(context: Context, condition: Callable[[State], bool], wait_s: float = CONFIRM_S) -> Waits[bool]:
    """Return whether the scheduler's state met the condition in time."""
    give_up_s, polls = time.monotonic() + wait_s, 0
    while not condition(context.history().state):
        if time.monotonic() >= give_up_s:
            return False
        polls += 1
        yield backoff_s(polls, 0.015, requests.LONGEST_POLL_S, factor=1.5)
    return True
