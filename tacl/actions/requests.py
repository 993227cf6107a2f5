"""What pipelines and servers do: ask for an update, wait for it, and report a model's quality."""

import math
import re
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tacl.actions.context import Context, Name, Waits, WaitSeconds
from tacl.bus import keys
from tacl.bus.log import Log
from tacl.bus.messages import Quality, message, new_id
from tacl.core.backoff import backoff_s
from tacl.core.domain import Outcome
from tacl.core.events import Requested
from tacl.core.outcomes import ended_well
from tacl.core.units import Seconds
from tacl.errors import Lost, Refused, TaclError, Unreachable

# The cause of a request from scratch, as the history shows it.
FROM_SCRATCH = "from scratch"
MAX_KEY_LENGTH = 200
MAX_METRICS = 100
LONGEST_POLL_S = 0.5
# How often a wait checks that Redis still has its request, and how long a failover may take.
RECHECK_S, FAILOVER_S = 1.0, 45.0


class RequestState(Struct):
    """A request has succeeded if it made a version or a candidate, or if its model had nothing new to learn."""

    request: str
    state: Literal["open", "succeeded", "failed"] = "open"
    outcome: Outcome | None = None


class SchedulerState(Struct):
    is_running: bool


def submit(
    context: Context,
    model: str,
    key: str | None = None,
    within: str | float | None = None,
    params: dict[str, Any] | None = None,
    from_scratch: bool = False,
    wait_s: WaitSeconds = 0,
) -> Waits[RequestState]:
    """Ask for the model to learn all its unlearnt data. The request is safe in Redis once this returns.

    `within` is a bound, as seconds or such as "10m". `params` reach the trainer as TACL_PARAMS. A repeat with the same
    `key`, up to a week after the request ended, is the same request, and must have the same `params`. If that request
    failed, was rejected or was cancelled, the repeat asks again. With `from_scratch`, the trainer starts from nothing
    instead of the live version, and gets again all that the model has learnt.
    """
    context.require_model(model)
    if key is not None and not (0 < len(key) <= MAX_KEY_LENGTH and key.isprintable()):
        raise TaclError(f"a key must be 1 to {MAX_KEY_LENGTH} printable characters, not {key[:250]!r}")
    try:
        within_s = None if within is None else float(Seconds(within))
    except ValueError as error:
        raise TaclError(f"within: {error}") from None
    cause = (FROM_SCRATCH if from_scratch else "submit") + f" by {context.by}" * context.is_remote
    try:
        request = Requested(
            new_id(), model, cause=cause, within_s=within_s, params=plain_params(params), from_scratch=from_scratch
        )
    except ValueError as error:
        raise TaclError(str(error)) from None
    name = yield from _append(context, request, key)
    if not wait_s:
        return RequestState(name)
    try:
        return (yield from wait(context, name, wait_s))
    except Unreachable:  # The caller must still learn the id.
        return RequestState(name)


def wait(context: Context, request: Name, wait_s: WaitSeconds = 0) -> Waits[RequestState]:
    """Say how a request ended, or that it is still open. A wait lasts through an outage of Redis."""
    if ":" in request:  # The id of a request with a key begins with its model.
        context.require_access(re.split("[:@]", request)[:1])
    bus, give_up_s, polls = context.bus, time.monotonic() + wait_s, 0
    recheck_s = min(time.monotonic() + RECHECK_S, give_up_s)
    while True:
        try:
            if outcome := bus.outcomes([request]).get(request):
                if not context.may_see(outcome.model):
                    raise _unknown(request)
                return RequestState(request, "succeeded" if ended_well(outcome) else "failed", outcome)
            if time.monotonic() >= recheck_s:
                recheck_s = time.monotonic() + RECHECK_S
                if not bus.knows(request):
                    raise _unknown(request)
        except Unreachable as error:
            if isinstance(error, Refused) or time.monotonic() >= give_up_s:
                raise
        if (left_s := give_up_s - time.monotonic()) <= 0:
            return RequestState(request)
        polls += 1
        yield min(backoff_s(polls, 0.01, LONGEST_POLL_S, factor=1.2), left_s)


def scheduler(context: Context) -> SchedulerState:
    """Say whether a scheduler leads the pool. Requests are kept while none does."""
    return SchedulerState(Log(context.bus.connection).has_leader())


def report_quality(
    context: Context, model: str, metrics: dict[Name, float], version: Annotated[int, Meta(ge=0)] | None = None
) -> None:
    """Report the metrics that a server has measured for a version of the model."""
    context.require_model(model)
    context.bus.report_quality(model, Quality(plain_metrics(metrics), version))


def plain_params(params: object) -> dict[str, Any]:
    """The parameters as a trainer will read them from JSON."""
    try:
        plain = msgspec.json.decode(msgspec.json.encode(params or {}), type=dict[str, Any])
        msgspec.msgpack.encode(plain)
    except (TypeError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise TaclError(f"params must be a JSON object: {error}") from None
    return plain


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The metrics as Python's own floats, such as from NumPy's."""
    try:
        numbers = {str(name): float(value) for name, value in metrics.items()}
    except (TypeError, ValueError) as error:
        raise TaclError(f"metrics must be numbers: {error}") from None
    if not 0 < len(numbers) <= MAX_METRICS or not all(map(math.isfinite, numbers.values())):
        raise TaclError(f"a report takes 1 to {MAX_METRICS} finite numbers, not {str(numbers)[:200]}")
    return numbers


def _append(context: Context, request: Requested, key: str | None) -> Waits[str]:
    """Put the request in the log, trying again through a failover, and return its id."""
    bus, give_up_s = context.bus, time.monotonic() + FAILOVER_S
    while True:
        try:
            context.require_own_pool()
            if key is not None:
                return keys.submit(bus, key, request)
            bus.append(message(request))
            return request.id
        except Unreachable as error:
            # The last try may have landed. Another under the same id is the same request.
            if isinstance(error, Refused) or not bus.connection.has_answered or time.monotonic() > give_up_s:
                raise
        yield LONGEST_POLL_S


def _unknown(request: str) -> Lost:
    return Lost(
        f"Redis has no request {request}: it has lost data, or the request ended over a week ago "
        'or was never made; "tacl history" shows what was published, so submit again if need be'
    )
