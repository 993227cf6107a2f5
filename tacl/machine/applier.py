"""The one place where a proposal is checked against the live state, and becomes a leg or is refused."""

from msgspec.structs import replace

from tacl.core.events import GuaranteeProposed, Pinned, ReserveProposed, ResizeProposed, StartProposed
from tacl.core.instructions import Instruction, Replan
from tacl.estimates import predictions
from tacl.estimates.modes import Needs
from tacl.machine import legs, teams, updates
from tacl.machine.state import State, Update, Worker


def on_start_proposed(state: State, event: StartProposed, *, attempt: str) -> list[Instruction]:
    if attempt in state.attempts or attempt in state.stopped:
        return []
    if why := objection(state, event):
        # The plan assumed that the merge and the evictions would happen, so those updates need replanning too.
        there = (each for name in event.workers if name in state.workers for each in state.workers[name].attempts)
        others = dict.fromkeys([*event.merge, *event.evict, *map(state.attempts.__getitem__, there)])
        return [*refuse(state, event.update, why), *(Replan(name) for name in others if name != event.update)]
    update = merge(state, state.updates[event.update], event.merge) if event.merge else state.updates[event.update]
    return [*start(state, update, event, attempt), *(Replan(name) for name in (update.id, *event.merge))]


def merge(state: State, update: Update, others: tuple[str, ...]) -> Update:
    """Merge the next updates in the model's lane into this one, and return the merged update."""
    merged = update.requests + [request for other in others for request in state.updates.pop(other).requests]
    del state.models[update.model].lane[1 : 1 + len(others)]
    return updates.create(state, update.id, merged)


def start(state: State, update: Update, event: StartProposed, attempt: str) -> list[Instruction]:
    """Carry out a start that has been checked."""
    todo: list[Instruction] = []
    for worker in map(state.workers.__getitem__, event.workers):
        for other in state.attempts_on(worker):
            if other.leg.update in event.evict and other is not update.attempt:
                todo += updates.preempt(state, state.updates[other.leg.update])
            elif not (other.borrowed or event.kind == "borrowed" or (other.leg.packed and event.packed)):
                todo += legs.demote(state, state.updates[other.leg.update], other)
    if update.attempt and update.attempt.leg.workers == event.workers:
        return todo + legs.upgrade(state, update, update.attempt, event)
    if update.attempt:
        todo += updates.preempt(state, update)
    return todo + legs.begin(state, update, attempt, event)


def objection(state: State, event: StartProposed) -> str | None:
    """The reason why the proposed start is impossible now, or None if it is possible."""
    update = state.updates.get(event.update)
    if update is None or not update.is_startable or (update.attempt and event.kind == "borrowed"):
        return "not waiting"
    if (update.trial and event.kind != "borrowed") or (event.kind == "borrowed" and event.packed):
        return "wrong kind of leg"
    if update.attempt is None and teams.is_at_limit(state, update):
        return "team at its limit"
    if not update.alone or event.merge:
        lane = [] if update.alone else state.models[update.model].lane
        if lane[: 1 + len(event.merge)] != [update.id, *event.merge]:
            return "out of order"
    merged = [state.updates[other] for other in event.merge]
    if not all(updates.can_merge(update, other) for other in merged):
        return "cannot merge"
    workers = [state.workers[name] for name in event.workers if name in state.workers]
    if not len(workers) == len(event.workers) == len(set(event.workers)) == update.workers:
        return "no such workers"
    if len({(worker.worker_class, worker.info.site) for worker in workers}) > 1:
        return "no such workers"
    if event.until_epoch <= predictions.kept_epochs(update):
        return "no epochs"
    samples = updates.samples_of([r for each in (update, *merged) for r in each.requests]) if merged else None
    mode = predictions.mode_on(state, update, workers[0].worker_class, event.power_limit_w, samples)
    if mode is None or (event.packed and not mode.needs.packs):
        return "cannot run there"
    if not all(_has_room(state, worker, update, event, mode.needs) for worker in workers):
        return "no room"
    return None


def _has_room(state: State, worker: Worker, update: Update, event: StartProposed, needs: Needs) -> bool:
    """Whether the proposed leg may share the worker with the legs that will stay on it."""
    leaving = (update.id, *event.evict)
    others = [each for each in state.attempts_on(worker) if each.leg.update not in leaving]
    if not others:
        return True
    if any(each.exclusive or each.workers > 1 for each in (update, *(state.updates[o.leg.update] for o in others))):
        return False
    packed = [each.leg for each in others if each.leg.packed and event.packed]
    if packed:
        memory_gb = (needs.memory_gb or 0.0) + sum(leg.memory_gb for leg in packed)
        fits = len(packed) < worker.info.most_legs and memory_gb <= worker.info.hardware.memory_gb + 1e-6
        return fits and len(packed) == len(others) and all(leg.power_limit_w == event.power_limit_w for leg in packed)
    if event.kind == "borrowed":
        borrowed = sum(each.borrowed for each in others)
        return borrowed < worker.info.neighbours and len(others) - borrowed <= 1
    return len(others) <= worker.info.neighbours and not any(each.leg.guaranteed for each in others)


def on_pinned(state: State, event: Pinned) -> list[Instruction]:
    update = state.updates.get(event.update)
    if update is None or not update.awaits_pin:
        return []
    if update.attempt is None:
        update.pinned, update.phase = True, "waiting"
        update.samples = update.samples if event.samples is None else event.samples
        return [Replan(update.id)]
    update.pinned, update.phase = True, "running"
    if event.samples is None or event.samples == update.samples:
        return legs.outstanding(state, update)
    update.samples = event.samples
    update.attempt.leg = replace(update.attempt.leg, samples=event.samples)
    return [*legs.outstanding(state, update), Replan(update.id)]


def on_resize_proposed(state: State, event: ResizeProposed) -> list[Instruction]:
    update = state.updates.get(event.update)
    if update is None or (attempt := update.attempt) is None:
        return refuse(state, event.update, "not running")
    if attempt.borrowed or not predictions.is_movable(state, update):
        return refuse(state, event.update, "runs whole")
    limit = event.power_limit_w
    new_limit = limit != attempt.leg.power_limit_w
    if new_limit and (
        state.packed_with(attempt) or not predictions.mode_on(state, update, attempt.worker_class, limit)
    ):
        return refuse(state, event.update, "cannot run there")
    leg = replace(attempt.leg, until_epoch=legs.end_of(state, update, event.until_epoch), power_limit_w=limit)
    if leg == attempt.leg:
        return []
    attempt.leg = leg
    return [*legs.resend(state, update), Replan(update.id)]


def on_guarantee_proposed(state: State, event: GuaranteeProposed) -> list[Instruction]:
    update = state.updates.get(event.update)
    if update is None or (attempt := update.attempt) is None or attempt.kind != "opportunistic":
        return refuse(state, event.update, "not opportunistic")
    attempt.leg = replace(attempt.leg, guaranteed=True)
    legs.update_hurried(state, update, attempt)
    return [*legs.resend(state, update), Replan(update.id)]


def on_reserve_proposed(state: State, event: ReserveProposed) -> list[Instruction]:
    if (update := state.updates.get(event.update)) and update.phase == "waiting":
        update.reserved = event.workers
    return []


def refuse(state: State, update_id: str | None, why: str) -> list[Instruction]:
    """Count a refused proposal by its reason, and ask the planner to plan again."""
    state.refusals[why] = state.refusals.get(why, 0) + 1
    return [Replan(update_id)]
