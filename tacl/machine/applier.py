"""The one place where a proposal is checked against the live state, and becomes a leg or is refused."""

from msgspec.structs import replace

from tacl.domain import Leg
from tacl.events import Pinned, ResizeProposed, StartProposed
from tacl.instructions import Instruction, Pin, Replan, Send
from tacl.machine import outlook, updates
from tacl.machine.state import Attempt, State, Update


def on_start_proposed(state: State, event: StartProposed, *, attempt: str) -> list[Instruction]:
    if attempt in state.attempts or attempt in state.stopped:
        return []
    if why := objection(state, event):
        return _refuse(state, event.update, why)
    update = state.updates[event.update]
    if event.merge:
        merged = update.requests + [request for other in event.merge for request in state.updates.pop(other).requests]
        del state.models[update.model].lane[1 : 1 + len(event.merge)]
        update = updates.create(state, update.id, merged)
    workers = state.classes[event.worker_class]
    # The trial that began last loses the least.
    todo = [] if workers.idle else updates.give_way(state, next(reversed(workers.lent)))
    idle = workers.idle
    # Where it last ran, its data and checkpoint are still at hand.
    name = next(name for name in (event.worker, update.last_worker, next(iter(idle))) if name and name in idle)
    todo += begin_leg(state, update, attempt, name, event.until_epoch, event.power_limit_w)
    return [*todo, *map(Replan, (update.id, *event.merge))]


def begin_leg(
    state: State, update: Update, attempt: str, name: str, until_epoch: int, power_limit_w: float | None
) -> list[Instruction]:
    """Give the update to the idle worker `name`."""
    workers = state.classes[state.workers[name].worker_class]
    del workers.idle[name]
    if update.trial:
        workers.lent[name] = None
    state.workers[name].attempt, state.attempts[attempt] = attempt, update.id
    leg = Leg(
        attempt=attempt,
        update=update.id,
        model=update.model,
        workers=(name,),
        epochs=update.epochs if update.hooked else None,
        until_epoch=_leg_end(state, update, until_epoch),
        samples=update.samples,
        profile=update.profile,
        resume=update.checkpoint,
        power_limit_w=power_limit_w,
        guaranteed=update.trial is None,
        params=update.requests[0].params,
    )
    update.attempt = Attempt(leg, workers.name, started_s=state.now_s, progress_s=state.now_s)
    update.sealed, update.last_worker = True, name
    update.phase = "running" if update.pinned else "pinning"
    return outstanding(state, update)


def objection(state: State, event: StartProposed) -> str | None:
    """Why the start cannot happen now, if anything."""
    update = state.updates.get(event.update)
    if update is None or update.phase != "waiting":
        return "not waiting"
    if update.trial:
        return "opportunistic"
    if not update.alone or event.merge:
        lane = [] if update.alone else state.models[update.model].lane
        if lane[: 1 + len(event.merge)] != [update.id, *event.merge]:
            return "out of order"
    merged = [state.updates[other] for other in event.merge]
    if not all(updates.can_merge(update, other) for other in merged):
        return "cannot merge"
    workers = state.classes.get(event.worker_class)
    if workers is None or not workers.available:
        return "no idle worker"
    if event.until_epoch <= update.epochs_done:
        return "no epochs"
    samples = updates.samples_of([r for each in (update, *merged) for r in each.requests]) if merged else None
    if not _can_run(state, update, event.worker_class, event.power_limit_w, samples):
        return "cannot run there"
    return None


def on_pinned(state: State, event: Pinned) -> list[Instruction]:
    update = state.updates.get(event.update)
    if update is None or update.attempt is None or update.phase != "pinning":
        return []
    update.pinned, update.phase = True, "running"
    if event.samples is None or event.samples == update.samples:
        return outstanding(state, update)
    update.samples = event.samples
    update.attempt.leg = replace(update.attempt.leg, samples=event.samples)
    return [*outstanding(state, update), Replan(update.id)]


def on_resize_proposed(state: State, event: ResizeProposed) -> list[Instruction]:
    update = state.updates.get(event.update)
    if update is None or (attempt := update.attempt) is None:
        return _refuse(state, event.update, "not running")
    if update.trial or not outlook.is_movable(state, update):
        return _refuse(state, event.update, "runs whole")
    limit = event.power_limit_w
    if limit != attempt.leg.power_limit_w and not _can_run(state, update, attempt.worker_class, limit, None):
        return _refuse(state, event.update, "cannot run there")
    leg = replace(attempt.leg, until_epoch=_leg_end(state, update, event.until_epoch), power_limit_w=limit)
    if leg == attempt.leg:
        return []
    attempt.leg = leg
    return [*(outstanding(state, update) if update.phase == "running" else ()), Replan(update.id)]


def outstanding(state: State, update: Update) -> list[Instruction]:
    """The instruction whose answer the update waits for. Giving it again is harmless, as a new leader must."""
    if update.phase == "pinning":
        batches = tuple(request.batch for request in update.requests if request.batch is not None)
        search = update.trial.search if update.trial else None
        return [Pin(update.id, update.model, batches, len(batches) < len(update.requests), search)]
    if update.attempt:
        return [Send(name, state.workers[name].info.session, update.attempt.leg) for name in update.attempt.leg.workers]
    return [update.publish] if update.publish else []


def _leg_end(state: State, update: Update, wanted: int) -> int:
    """At least the epoch under way, and all of them for an update that cannot move."""
    if not outlook.is_movable(state, update):
        return update.epochs
    return min(max(wanted, update.epochs_done + 1), update.epochs)


def _can_run(state: State, update: Update, worker_class: str, limit: float | None, samples: float | None) -> bool:
    return any(mode[:2] == (worker_class, limit) for mode in outlook.modes(state, update, samples))


def _refuse(state: State, update_id: str, why: str) -> list[Instruction]:
    state.refusals[why] = state.refusals.get(why, 0) + 1
    return [Replan(update_id)]
