"""Says in a few words why an update has not started, for the status and for `tacl explain`."""

from itertools import islice

from tacl.core.tariff import mean_price
from tacl.estimates import predictions
from tacl.estimates.modes import Mode
from tacl.machine import teams
from tacl.machine.state import State, Update, WorkerClass
from tacl.views.forecasts import Forecast

# The reason names at most this many of the models that occupy the workers, and looks at this many legs to find them.
NAMED_MODELS, SCANNED_LEGS = 3, 2000


def why_waiting(state: State, update: Update, now_s: float, forecast: Forecast | None, modes: list[Mode]) -> str:
    """The words that follow "waiting: " in the status, or "" for an update that does not wait.

    `modes` are the update's ways to run. The checks go from certain causes to the planner's likely motives.
    """
    if update.measuring:
        return "its data is being listed"
    if update.phase == "resting":
        slow = "the store or its data is slow to answer, so it holds no worker"
        return slow if update.awaits_pin else f"pausing after failed attempt {update.failures}"
    if update.phase != "waiting":
        return ""
    if state.models[update.model].paused:
        return "its model is paused"
    if not state.classes:
        return 'there is no worker; start "tacl worker"'
    if not modes:
        return "no worker can run it: " + "; ".join(
            f"{name} {why_unusable(state, update, workers)}" for name, workers in state.classes.items()
        )
    if not update.alone and state.models[update.model].lane[0] != update.id:
        merging = forecast is not None and forecast.leader not in (None, update.id)
        return "to merge with its model's earlier update" if merging else "behind its model's earlier update"
    if update.trial:
        return "a trial runs only on capacity that live updates do not need"
    if (limit := teams.limit_of(state, update)) and (forecast is None or teams.is_at_limit(state, update)):
        why = f'team "{limit[0]}" may use {limit[1]:,} worker{"s" * (limit[1] > 1)} at once, and '
        in_use = state.team_workers.get(limit[0], 0)
        return why + (f"uses {in_use:,}" if teams.is_at_limit(state, update) else "its more urgent updates go first")
    if forecast and forecast.held:
        return _why_held(state, forecast, modes)
    if update.reserved and update.workers > 1:
        return f"its gang has reserved {len(update.reserved)} of {update.workers} workers"
    if why := _why_no_worker(state, update, modes):
        return why
    if forecast is None:
        return "it has no plan yet"
    if forecast.start_s <= now_s:
        return "about to start"
    if forecast.worker_class in state.classes and not state.has_spare(forecast.worker_class):
        return f"cheaper on {forecast.worker_class}, which is busy"
    takes_s = forecast.end_s - forecast.start_s
    if mean_price(state.tariff, forecast.start_s, forecast.end_s) < mean_price(state.tariff, now_s, now_s + takes_s):
        return "the tariff is lower later"
    if len(state.updates) == 1 and not (update.alone or update.sealed):
        return "a further request may come and share its run"
    return "a later start is cheaper for the pool"


def why_unusable(state: State, update: Update, workers: WorkerClass) -> str:
    """The words that follow a class's name, for a class on which the update has no way to run."""
    return predictions.obstacle(state, update, workers) or "has too little memory or time"


def _why_held(state: State, forecast: Forecast, modes: list[Mode]) -> str:
    """Why the planner holds back an update that could start now."""
    pools = [state.pools.get(state.classes[mode.worker_class].pool or "") for mode in modes]
    if any(pool and pool.policy.spot and not pool.capacity(state.now_s) for pool in pools):
        return "for a cheaper spot worker, for as long as its bound allows"
    return f"for other updates to pack with, since a worker of {forecast.worker_class} costs less when it is full"


def _why_no_worker(state: State, update: Update, modes: list[Mode]) -> str:
    """What blocks it, unless a worker that it could use is free."""
    classes = [state.classes[name] for name in dict.fromkeys(mode.worker_class for mode in modes)]
    if any(len(each.idle) >= update.workers for each in classes):
        return ""
    pools = {each.pool: (state.pools[each.pool], each) for each in classes if each.pool}
    for name, (pool, workers) in pools.items():
        if pool.trouble:
            return f"pool {name} {pool.trouble}"
        if pool.rented > workers.count:
            return f"a worker of pool {name} is starting"
    if any(state.has_spare(workers.name) for _, workers in pools.values()):
        return ""
    if pools and not any(each.count for each in classes):
        return f'pool {next(iter(pools))} may start no worker; raise its "max"'
    names = {each.name for each in classes}
    running = map(state.updates.__getitem__, islice(state.attempts.values(), SCANNED_LEGS))
    models = list(dict.fromkeys(each.model for each in running if each.attempt and each.attempt.worker_class in names))
    named = ", ".join(models[:NAMED_MODELS]) + " and others" * (len(models) > NAMED_MODELS)
    what = "every worker that can run it is" if update.workers == 1 else "the workers that its gang needs are"
    return f"{what} busy" + f", with {named}" * bool(named)
