"""Builds the answer of `tacl explain`: where an update ran and why, what it waits for, and what time would save."""

from math import inf

from msgspec import Struct
from msgspec.structs import replace

from tacl.core.domain import Energy
from tacl.core.units import show_duration, show_moment
from tacl.estimates import predictions
from tacl.machine.state import Request, State, Update
from tacl.machine.updates import update_for
from tacl.views.alternatives import Alternative, Saving, alternatives_of, savings_of
from tacl.views.forecasts import Forecast, ForecastLeg
from tacl.views.history.records import SERVED, LegRecord, RequestRecord
from tacl.views.pools import currency_of
from tacl.views.scheduler import is_past, update_view
from tacl.views.waiting import why_unusable


class Explanation(Struct):
    """`status` is the update's phase or outcome. A `start_s` or `end_s` later than `at_s` is a planned time."""

    at_s: float
    update: str
    model: str
    status: str
    summary: str
    start_s: float | None
    end_s: float | None
    due_s: float | None
    requests: list[RequestRecord]
    legs: list[LegRecord]
    planned: list[ForecastLeg]
    energy: Energy
    error: str
    # These three use today's profiles and workers, even for an update that has ended.
    ways: list[Alternative] = []
    obstacles: dict[str, str] = {}
    looser_bounds: list[Saving] = []
    # Its legs' share of their pools' rent, and the currency of that.
    rent: float = 0.0
    currency: str | None = None

    @property
    def is_late(self) -> bool:
        """Whether a request has missed its bound, or the update is planned to end after it."""
        planned = self.requests[0].end_s is None and is_past(self.end_s, self.due_s)
        return planned or any(request.late for request in self.requests)


def records_of_update(
    name: str, legs: list[LegRecord], requests: list[RequestRecord]
) -> tuple[list[RequestRecord], list[LegRecord]]:
    """The requests and legs of the latest update that has this id, or that serves a request with this id."""
    named = next((each for each in reversed(requests) if name in (each.id, each.update)), None)
    if named is None and (started := next((leg for leg in legs if leg.update == name), None)):
        named = next((each for each in reversed(requests) if each.id == started.request), None)
    if named is None:
        return [], []
    own = [each for each in requests if (each.update, each.end_s) == (named.update, named.end_s)]
    ids, from_s, to_s = {each.id for each in own}, min(each.arrival_s for each in own), named.end_s or inf
    return own, [leg for leg in legs if leg.request in ids and from_s <= leg.start_s <= to_s]


def explain(
    state: State, requests: list[RequestRecord], legs: list[LegRecord], now_s: float, forecast: Forecast | None
) -> Explanation:
    """Explain the update whose requests and legs `records_of_update` returned."""
    first = requests[0]
    explanation = Explanation(
        at_s=now_s,
        update=first.update,
        model=first.model,
        status=first.status,
        summary="",
        start_s=legs[0].start_s if legs else None,
        end_s=first.end_s,
        due_s=min((each.due_s for each in requests if each.due_s is not None), default=None),
        requests=[replace(each, params={}) for each in requests],
        legs=legs,
        planned=[],
        energy=sum((leg.energy for leg in legs), Energy()),
        error=first.reason,
        rent=sum(leg.rent for leg in legs),
        currency=currency_of(state),
    )
    if update := state.updates.get(first.update) if first.end_s is None else None:
        _describe_open(explanation, state, update, forecast)
    else:
        explanation.summary = _ending(explanation, first)
        update = (
            _rebuilt_update(requests, legs)
            if first.profile and first.model in state.models and not first.trial
            else None
        )
    if update:
        explanation.ways = alternatives_of(state, update)
        usable = {way.worker_class for way in explanation.ways}
        explanation.obstacles = {
            name: why_unusable(state, update, workers) for name, workers in state.classes.items() if name not in usable
        }
        explanation.looser_bounds = savings_of(state, update, update.due_s - first.arrival_s)
    return explanation


def remaining(state: State, update: Update, now_s: float, forecast: Forecast | None) -> list[ForecastLeg]:
    """The update's legs from now on, starting with the rest of the running one.

    Empty until it has a measured profile.
    """
    if forecast is None or predictions.is_unknown(state, update):
        return []
    legs = [leg for leg in forecast.legs if leg.end_s > now_s]
    if (attempt := update.attempt) is None or attempt.borrowed:
        return legs
    way, left = (attempt.worker_class, attempt.leg.power_limit_w), update.epochs - update.epochs_done
    mode = next((mode for mode in predictions.modes(state, update) if mode[:2] == way), None)
    end_s = forecast.end_s
    if legs and mode:
        left -= sum(leg.epochs for leg in legs)
        end_s = min(attempt.progress_s + max(left, 1) * mode.epoch_s + mode.handover_s, legs[0].start_s)
        if (legs[0].worker_class, legs[0].power_limit_w) == way and legs[0].start_s <= max(end_s, now_s):
            left, end_s = left + legs[0].epochs, legs.pop(0).end_s
    return [ForecastLeg(*way, now_s, max(end_s, now_s), max(left, 0)), *legs]


def _describe_open(explanation: Explanation, state: State, update: Update, forecast: Forecast | None) -> None:
    now_s = explanation.at_s
    view = update_view(state, update, now_s, forecast)
    explanation.planned, explanation.error = remaining(state, update, now_s, forecast), update.error
    explanation.start_s, explanation.end_s = explanation.start_s or view.start_s, view.end_s and max(view.end_s, now_s)
    sentences = [view.doing]
    if view.worker is None and view.start_s is not None and view.start_s > now_s:
        sentences.append(f"it {'goes on' if explanation.legs else 'starts'} {show_moment(view.start_s, now_s)}")
    if explanation.end_s is not None:
        margin = _margin_text(explanation.end_s, explanation.due_s)
        sentences.append(f"it should end {show_moment(explanation.end_s, now_s)}{margin}")
    else:
        if view.overdue_s:
            sentences.append("its end cannot be explanation")
        elif predictions.modes(state, update) and predictions.is_unknown(state, update):
            sentences.append("its end cannot be explanation before a first run has been timed")
        if explanation.due_s is not None:
            sentences.append(
                f"its bound {'is' if explanation.due_s > now_s else 'passed'} {show_moment(explanation.due_s, now_s)}"
            )
    explanation.summary = " ".join(f"{sentence[0].upper()}{sentence[1:]}." for sentence in sentences)


def _ending(explanation: Explanation, first: RequestRecord) -> str:
    end_s = first.end_s or explanation.at_s
    endings = {"published": f"Published as version {first.version}", "candidate": f"Became candidate {first.version}"}
    what = endings.get(first.status, first.status.capitalize())
    served = first.status in SERVED
    margin = _margin_text(end_s, explanation.due_s) * served
    after = f"{show_duration(end_s - first.arrival_s)} after its request{margin}"
    return f"{what} {show_moment(end_s, explanation.at_s)}: {after}."


def _margin_text(end_s: float, due_s: float | None) -> str:
    if due_s is None:
        return ""
    if is_past(end_s, due_s):
        return f", {show_duration(max(end_s - due_s, 0.1))} past its bound"
    return f", {show_duration(due_s - end_s)} before its bound" if due_s - end_s >= 0.05 else ", just in time"


def _rebuilt_update(requests: list[RequestRecord], legs: list[LegRecord]) -> Update:
    """Rebuild an ended update as it was before it started, so that its alternatives can be estimated."""
    first, again = requests[0], []
    for each in requests:
        due_s, sizes = inf if each.due_s is None else each.due_s, (each.samples, each.old_samples)
        facts = each.weight, each.penalty, *sizes, None, each.epochs, each.profile, each.alone
        again.append(Request(each.id, each.model, each.arrival_s, due_s, *facts, {}, workers=each.workers))
    update = update_for(first.update, again)
    if legs:
        update.samples = legs[-1].samples
    return update
