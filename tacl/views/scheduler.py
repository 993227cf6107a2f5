"""Summarises the scheduler's state by model, class, worker and update, for the status, the page and the metrics."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from heapq import nsmallest
from math import inf, isfinite

from msgspec import Struct, field

from tacl.core.domain import Energy, Reading
from tacl.core.units import show_duration
from tacl.estimates import predictions
from tacl.machine.state import BOUND_SLACK_S, State, Tally, Update
from tacl.views.forecasts import Forecast
from tacl.views.pools import PoolView, currency_of, pool_views
from tacl.views.waiting import why_waiting

LISTED_UPDATES = 200
LEAST_OVERDUE_S = 1.0
NOT_READ = Reading()


@lru_cache(maxsize=1 << 15)
def name_order(name: str) -> tuple[str | int, ...]:
    """A key that puts gpu-9 before gpu-10. It is cached, since the page and the API sort the same names often."""
    return tuple(int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d{1,9})", name.lower())))


def is_past(end_s: float | None, due_s: float | None) -> bool:
    return end_s is not None and due_s is not None and end_s > due_s + BOUND_SLACK_S


class ListingRequest(Struct):
    """Asks the scheduler to include these updates in its view, although they are not among the most urgent."""

    at_s: float
    updates: list[str]


class UpdateView(Struct):
    id: str
    model: str
    phase: str
    requests: int
    epochs_done: int
    epochs: int | None
    worker: str | None
    due_s: float | None
    start_s: float | None
    end_s: float | None
    why: str
    energy: Energy
    plan: Forecast | None = None
    # For a running leg: whether it is opportunistic and, if it is throttled, the fraction of the time that it may
    # compute.
    opportunistic: bool = False
    share: float | None = None
    # The models of the legs that are packed with it on its worker.
    packed_with: list[str] = []
    # How long ago its epoch, or its whole run, should have ended. While it is overdue, `end_s` is None.
    overdue_s: float | None = None
    # It is ready to start, and none of the workers can run it.
    unplaceable: bool = False

    @property
    def doing(self) -> str:
        if self.worker:
            epochs = f", {self.epochs_done} of {self.epochs} epochs" if self.epochs else ""
            share = "" if self.share is None else f" at a {self.share:.0%} share"
            company = f", packed with {', '.join(self.packed_with)}" if self.packed_with else ""
            kind = f", opportunistic{share}" * self.opportunistic
            overdue = f", {show_duration(self.overdue_s)} overdue by its estimate" if self.overdue_s else ""
            return f"training on {self.worker}{epochs}{company}{kind}{overdue}"
        return f"waiting: {self.why}" if self.why else self.phase

    @property
    def will_be_late(self) -> bool:
        return is_past(self.end_s, self.due_s)


class ModelView(Struct):
    open_requests: int
    # Open requests whose bound has passed.
    overdue: int
    error: str
    tally: Tally
    # The earliest bound of any open request, and how many that are not yet overdue are planned to be late or cannot
    # run.
    due_s: float | None = None
    at_risk: int = 0
    paused: bool = False
    # Tuning trials are counted only in these two fields.
    open_trials: int = 0
    trials: Tally = field(default_factory=Tally)
    # A sentence for each pool that a waiting update could use, but that cannot supply a worker.
    pool_troubles: list[str] = []


class ClassView(Struct):
    name: str
    device: str
    workers: int
    busy: int
    # Power above idle. None if a busy worker has not reported it.
    watts: float | None
    # The mean over all its workers, from 0 to 1. None if a busy worker has not reported it.
    utilisation: float | None = None
    # Workers that wait, with no leg, for the rest of a gang.
    reserved: int = 0
    # Its legs by kind, with a gang's counted once for each member. `shares` is the sum of the compute shares of the
    # `throttled` legs.
    guaranteed: int = 0
    opportunistic: int = 0
    shares: float = 0.0
    throttled: int = 0
    # Its legs that are packed with at least one other.
    packed: int = 0
    # Set if the class's workers come from a pool.
    pool: PoolView | None = None


class NeighbourView(Struct):
    model: str
    update: str
    share: float | None


class WorkerView(Struct):
    """`state` is idle, reserved, busy, draining or drained. `model` and `update` are those of its first leg."""

    id: str
    worker_class: str
    state: str
    model: str | None = None
    update: str | None = None
    since_s: float | None = None
    watts: float | None = None
    until_s: float | None = None
    utilisation: float | None = None
    neighbours: list[NeighbourView] = []
    # The legs that are packed with its first.
    packed: list[NeighbourView] = []


class SchedulerView(Struct):
    at_s: float
    models: dict[str, ModelView]
    classes: list[ClassView]
    # The most urgent of the open updates, and how many there are in each phase.
    updates: list[UpdateView]
    phases: dict[str, int]
    refusals: dict[str, int]
    url: str | None = None
    store: str | None = None
    # The currency of rent.
    currency: str | None = None

    @property
    def pools(self) -> list[PoolView]:
        return [each.pool for each in self.classes if each.pool]


def scheduler_view(
    state: State,
    now_s: float,
    forecasts: Mapping[str, Forecast],
    readings: Mapping[str, Reading],
    asked: Collection[str] = (),
) -> SchedulerView:
    """Summarise the state. It visits every open update, so it is too slow to call for each event.

    `readings` are the busy workers' latest, and the updates in `asked` are listed besides the most urgent.
    """
    models = {
        name: ModelView(0, 0, model.error, model.tally.copy(), paused=model.paused, trials=model.trials.copy())
        for name, model in state.models.items()
    }
    for update in state.updates.values():
        if update.trial:
            models[update.model].open_trials += 1
            continue
        model, end_s = models[update.model], _late_end_s(state, update, forecasts.get(update.id))
        model.open_requests += len(update.requests)
        for request in update.requests:
            if request.due_s < inf:
                missed_s = request.missed_s
                model.overdue += missed_s <= state.now_s
                model.at_risk += state.now_s < missed_s < end_s
                if model.due_s is None or request.due_s < model.due_s:
                    model.due_s = request.due_s
            else:
                model.at_risk += end_s == inf
    _note_pool_troubles(state, models)
    classes = _class_views(state, readings)
    urgent = nsmallest(LISTED_UPDATES, state.updates.values(), key=lambda update: update.due_s)
    listed = dict.fromkeys([*(update.id for update in urgent), *(name for name in asked if name in state.updates)])
    updates = [update_view(state, state.updates[name], now_s, forecasts.get(name)) for name in listed]
    for view in updates:
        if (attempt := state.updates[view.id].attempt) and view.opportunistic:
            view.share = readings.get(attempt.leg.workers[0], NOT_READ).shares.get(attempt.leg.attempt)
    phases = Counter(update.phase for update in state.updates.values())
    whole = SchedulerView(now_s, models, classes, updates, dict(phases.items()), dict(state.refusals))
    whole.currency, pools = currency_of(state), {each.name: each for each in pool_views(state, now_s)}
    for each in classes:
        each.pool = pools.get(state.classes[each.name].pool or "")
    return whole


def _note_pool_troubles(state: State, models: dict[str, ModelView]) -> None:
    for workers in state.classes.values():
        if workers.pool and (trouble := state.pools[workers.pool].trouble):
            waiting = (each for each in state.updates.values() if each.phase == "waiting")
            for name in {each.model for each in waiting if not predictions.mismatch(state, each, workers)}:
                models[name].pool_troubles.append(f"pool {workers.pool} {trouble}")


def _class_views(state: State, readings: Mapping[str, Reading]) -> list[ClassView]:
    views = {
        name: ClassView(name, each.hardware.device, each.count, 0, 0.0, 0.0) for name, each in state.classes.items()
    }
    reserved = _reserved(state)
    for name, worker in state.workers.items():
        view = views[worker.worker_class]
        if not worker.attempts:
            view.reserved += name in reserved
            continue
        reading, use = readings.get(name, NOT_READ), view.utilisation
        view.busy += 1
        view.watts = None if view.watts is None or reading.watts is None else view.watts + reading.watts
        view.utilisation = (
            None if use is None or reading.utilisation is None else use + reading.utilisation / view.workers
        )
        attempts = state.attempts_on(worker)
        view.packed += packed if (packed := sum(each.leg.packed for each in attempts)) > 1 else 0
        for attempt in attempts:
            view.guaranteed += attempt.leg.guaranteed
            view.opportunistic += not attempt.leg.guaranteed
        view.shares += sum(reading.shares.values())
        view.throttled += len(reading.shares)
    return list(views.values())


def _reserved(state: State) -> set[str]:
    return {name for update in state.updates.values() for name in update.reserved}


def worker_views(state: State, readings: Mapping[str, Reading]) -> list[WorkerView]:
    views, reserved = [], _reserved(state)
    for name, worker in state.workers.items():
        resting = "drained" if name in state.drained else "reserved" if name in reserved else "idle"
        view = WorkerView(name, worker.worker_class, resting, until_s=worker.info.until_s)
        if attempts := state.attempts_on(worker):
            first, reading = attempts[0], readings.get(name, NOT_READ)
            view.state = "draining" if name in state.drained else "busy"
            view.model, view.update, view.since_s = first.leg.model, first.leg.update, first.started_s
            view.watts, view.utilisation = reading.watts, reading.utilisation
            for leg in (each.leg for each in attempts[1:]):
                group = view.packed if leg.packed else view.neighbours
                group.append(NeighbourView(leg.model, leg.update, reading.shares.get(leg.attempt)))
        views.append(view)
    return views


def update_view(state: State, update: Update, now_s: float, forecast: Forecast | None) -> UpdateView:
    attempt, overdue_s = update.attempt, _overdue_s(state, update, now_s)
    is_ready = update.phase == "waiting" and not state.models[update.model].paused
    modes = predictions.modes(state, update) if is_ready else []
    is_unplaceable = is_ready and bool(state.classes) and not modes
    return UpdateView(
        id=update.id,
        model=update.model,
        phase=update.phase,
        requests=len(update.requests),
        epochs_done=update.epochs_done,
        epochs=update.epochs if update.hooked else None,
        worker=", ".join(attempt.leg.workers) if attempt else None,
        due_s=update.due_s if isfinite(update.due_s) else None,
        start_s=attempt.started_s if attempt else forecast.start_s if forecast else None,
        end_s=forecast.end_s if forecast and not overdue_s and not predictions.is_unknown(state, update) else None,
        why=why_waiting(state, update, now_s, forecast, modes),
        energy=update.energy,
        plan=forecast,
        opportunistic=attempt is not None and not attempt.leg.guaranteed,
        packed_with=[each.leg.model for each in state.packed_with(attempt)] if attempt else [],
        overdue_s=overdue_s,
        unplaceable=is_unplaceable,
    )


def _overdue_s(state: State, update: Update, now_s: float) -> float | None:
    """How far a running leg has overrun its estimate, or None. Any epoch but the last may take twice its estimate."""
    if (attempt := update.attempt) is None or update.phase != "running" or attempt.epoch_throttled:
        return None
    mode = predictions.mode_on(state, update, attempt.worker_class, attempt.leg.power_limit_w)
    if mode is None or not mode.tried:
        return None
    left = max(update.epochs - update.epochs_done, 1)
    epochs = 1 if update.hooked and state.models[update.model].movable else left
    worked_s = now_s - attempt.progress_s - attempt.slowed_by(now_s)
    overdue_s = worked_s - predictions.lead_s(update, attempt, mode) - epochs * mode.epoch_s
    return overdue_s if overdue_s > LEAST_OVERDUE_S + mode.epoch_s * (epochs < left) else None


def _late_end_s(state: State, update: Update, forecast: Forecast | None) -> float:
    """The update's planned end if measured profiles put that past its bound, infinity if it cannot run, else 0."""
    if forecast:
        return forecast.end_s if forecast.end_s > update.due_s and not predictions.is_unknown(state, update) else 0.0
    if update.phase != "waiting":
        return 0.0
    return inf if all(predictions.obstacle(state, update, workers) for workers in state.classes.values()) else 0.0
