"""The state as people want to see it: what is fresh, what is waiting, and why."""

from collections import Counter
from collections.abc import Mapping
from heapq import nsmallest
from math import inf, isfinite

from msgspec import Struct

from tacl.domain import Energy
from tacl.machine import outlook
from tacl.machine.state import State, Tally, Update

# Start, end and class of an update's remaining work, as planned.
Forecast = tuple[float, float, str]
LISTED_UPDATES = 200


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


class ModelView(Struct):
    open_requests: int
    # Open requests whose bound has passed.
    overdue: int
    error: str
    tally: Tally
    # The earliest bound among them, and how many others are planned to end late or have nowhere to run.
    due_s: float | None = None
    at_risk: int = 0
    paused: bool = False


class ClassView(Struct):
    name: str
    device: str
    workers: int
    busy: int
    # Above idle. None if a busy worker has not said.
    watts: float | None


class SchedulerView(Struct):
    at_s: float
    models: dict[str, ModelView]
    classes: list[ClassView]
    # The most urgent of the open updates, and how many there are in each phase.
    updates: list[UpdateView]
    phases: dict[str, int]
    refusals: dict[str, int]
    url: str | None = None


def survey(
    state: State, now_s: float, forecasts: Mapping[str, Forecast], watts: Mapping[str, float | None]
) -> SchedulerView:
    """`watts` is each busy worker's latest reading. This looks at all that is open, so it is not for every event."""
    requests = [request for update in state.updates.values() for request in update.requests]
    open_requests = Counter(request.model for request in requests)
    overdue = Counter(request.model for request in requests if request.missed_s <= state.now_s)
    models = {
        name: ModelView(open_requests[name], overdue[name], model.error, model.tally.copy(), paused=model.paused)
        for name, model in state.models.items()
    }
    for update in state.updates.values():
        if isfinite(due_s := update.due_s):
            model = models[update.model]
            model.due_s = due_s if model.due_s is None else min(model.due_s, due_s)
    drawn: dict[str, float | None] = dict.fromkeys(state.classes, 0.0)
    for name, worker in state.workers.items():
        if worker.attempt:
            total, reading = drawn[worker.worker_class], watts.get(name)
            drawn[worker.worker_class] = None if total is None or reading is None else total + reading
    classes = [
        ClassView(name, workers.hardware.device, workers.count, workers.count - len(workers.idle), drawn[name])
        for name, workers in state.classes.items()
    ]
    urgent = nsmallest(LISTED_UPDATES, state.updates.values(), key=lambda update: update.due_s)
    updates = [_update_view(state, update, now_s, forecasts.get(update.id)) for update in urgent]
    for update in urgent:
        end_s = forecasts[update.id][1] if update.id in forecasts else now_s
        if update.phase == "waiting" and update.id not in forecasts and not outlook.modes(state, update):
            end_s = inf
        models[update.model].at_risk += sum(state.now_s < each.missed_s < end_s for each in update.requests)
    phases = Counter(update.phase for update in state.updates.values())
    return SchedulerView(now_s, models, classes, updates, dict(phases.items()), dict(state.refusals))


def why_waiting(state: State, update: Update, now_s: float, forecast: Forecast | None) -> str:
    if update.phase == "resting":
        return f"pausing after failed attempt {update.failures}"
    if update.phase != "waiting":
        return ""
    if state.models[update.model].paused:
        return "its model is paused"
    if not state.classes:
        return 'there is no worker; start "tacl worker"'
    modes = outlook.modes(state, update)
    if not modes:
        return "no worker can run it: " + "; ".join(
            f"{name} {outlook.obstacle(state, update, workers) or 'has too little memory or time'}"
            for name, workers in state.classes.items()
        )
    if not update.alone and state.models[update.model].lane[0] != update.id:
        return "behind its model's earlier update"
    if not any(state.classes[mode.worker_class].idle for mode in modes):
        return "every worker that can run it is busy"
    if forecast is None or forecast[0] <= now_s:
        return "about to start"
    if not state.classes.get(forecast[2], state.classes[modes[0].worker_class]).idle:
        return f"cheaper on {forecast[2]}, which is busy"
    return "a later start is cheaper"


def _update_view(state: State, update: Update, now_s: float, forecast: Forecast | None) -> UpdateView:
    attempt = update.attempt
    start_s, end_s = forecast[:2] if forecast else (None, None)
    return UpdateView(
        id=update.id,
        model=update.model,
        phase=update.phase,
        requests=len(update.requests),
        epochs_done=update.epochs_done,
        epochs=update.epochs if update.hooked else None,
        worker=", ".join(attempt.leg.workers) if attempt else None,
        due_s=update.due_s if isfinite(update.due_s) else None,
        start_s=attempt.started_s if attempt else start_s,
        end_s=None if outlook.is_unknown(state, update) else end_s,
        why=why_waiting(state, update, now_s, forecast),
        energy=update.energy,
    )
