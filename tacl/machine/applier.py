"""The one place where a proposal is checked against the live state, and becomes a leg or is refused."""

from msgspec.structs import replace

from tacl.core.events import Pinned, ResizeProposed, StartProposed
from tacl.core.instructions import Instruction, Replan
from tacl.estimates import outlook
from tacl.machine import gangs, legs, sharing, updates
from tacl.machine.state import State, Update


def on_start_proposed(state: State, event: StartProposed, *, attempt: str) -> list[Instruction]:
    if attempt in state.attempts or attempt in state.stopped:
        return []
    if why := objection(state, event):
        return _refuse(state, event.update, why)
    update, workers = state.updates[event.update], state.classes[event.worker_class]
    updates.leave_queue(state, update)
    if event.merge:
        merged = update.requests + [request for other in event.merge for request in state.updates.pop(other).requests]
        del state.models[update.model].lane[1 : 1 + len(event.merge)]
        update = updates.create(state, update.id, merged)
    news = [Replan(name) for name in (update.id, *event.merge)]
    if update.workers > 1:
        gangs.enlist(state, update, workers, event.power_limit_w)
        return [*news]
    terms = event.until_epoch, event.power_limit_w
    if update.attempt and update.attempt.leg.workers[0] in workers.lent:
        return [*legs.upgrade(state, update, *terms), *news]
    todo = updates.give_way(state, update) if update.attempt else []
    # Where it last ran, its data and checkpoint are still at hand. Else the guest that began last loses the least.
    wishes = (name for name in (event.worker, update.last_worker) if name in workers.idle)
    name = next(wishes, None) or next(iter(workers.idle), None) or next(reversed(workers.lent))
    todo += sharing.clear(state, state.workers[name], update)
    return [*todo, *legs.begin(state, update, attempt, [name], *terms), *news]


def objection(state: State, event: StartProposed, *, now: bool = True) -> str | None:
    """Why the start cannot happen, if anything: now, or else even with a worker free."""
    update = state.updates.get(event.update)
    if update is None or not update.is_startable:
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
    if workers is None or (now and update.workers == 1 and not workers.available):
        return "no idle worker"
    if event.until_epoch <= outlook.kept_epochs(update):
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
        return legs.outstanding(state, update)
    update.samples = event.samples
    update.attempt.leg = replace(update.attempt.leg, samples=event.samples)
    return [*legs.outstanding(state, update), Replan(update.id)]


def on_resize_proposed(state: State, event: ResizeProposed) -> list[Instruction]:
    update = state.updates.get(event.update)
    if update is None or (attempt := update.attempt) is None:
        return _refuse(state, event.update, "not running")
    if attempt.borrowed or not outlook.is_movable(state, update):
        return _refuse(state, event.update, "runs whole")
    limit = event.power_limit_w
    new_limit = limit != attempt.leg.power_limit_w
    if new_limit and not _can_run(state, update, attempt.worker_class, limit, None):
        return _refuse(state, event.update, "cannot run there")
    leg = replace(attempt.leg, until_epoch=legs.end_of(state, update, event.until_epoch), power_limit_w=limit)
    if leg == attempt.leg:
        return []
    attempt.leg = leg
    if new_limit and (upgraded := legs.review(state, update.id)):
        return upgraded
    return [*legs.resend(state, update), Replan(update.id)]


def _can_run(state: State, update: Update, worker_class: str, limit: float | None, samples: float | None) -> bool:
    return any(mode[:2] == (worker_class, limit) for mode in outlook.modes(state, update, samples))


def _refuse(state: State, update_id: str, why: str) -> list[Instruction]:
    state.refusals[why] = state.refusals.get(why, 0) + 1
    return [Replan(update_id)]
