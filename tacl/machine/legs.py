"""A leg is made, upgraded in place and sent to its workers."""

from heapq import heappush

from msgspec.structs import replace

from tacl.core.domain import Leg
from tacl.core.instructions import Instruction, Order, Pin, Replan, Send, StopLeg
from tacl.estimates import outlook
from tacl.machine import seating, sharing
from tacl.machine.state import Attempt, State, Update


def begin(
    state: State,
    update: Update,
    attempt_id: str,
    names: list[str],
    until_epoch: int,
    power_limit_w: float | None,
    *,
    borrowed: bool = False,
) -> list[Instruction]:
    """Give the update to these workers, which have a place for it."""
    first = state.workers[names[0]]
    workers = state.classes[first.worker_class]
    leg = Leg(
        attempt=attempt_id,
        update=update.id,
        model=update.model,
        workers=tuple(names),
        epochs=update.epochs if update.hooked else None,
        until_epoch=end_of(state, update, until_epoch),
        samples=update.samples,
        profile=update.profile,
        resume=update.checkpoint,
        power_limit_w=power_limit_w,
        guaranteed=not (borrowed or _stays_patient(state, update, workers.name, power_limit_w)),
        params=update.requests[0].params,
        memory_gb=(outlook.memory_gb(state, update, workers.hardware) or 0.0) if workers.neighbours else 0.0,
        rendezvous=first.info.rendezvous if len(names) > 1 else "",
    )
    attempt = update.attempt = Attempt(leg, workers.name, state.now_s, state.now_s, borrowed=borrowed)
    state.attempts[attempt_id] = update.id
    update.sealed, update.last_worker = True, names[0]
    update.phase = "running" if update.pinned else "pinning"
    seating.seat(state, attempt)
    if attempt.had_company:
        sharing.mind_bound(state, update, attempt)
    return outstanding(state, update)


def upgrade(state: State, update: Update, until_epoch: int, power_limit_w: float | None) -> list[Instruction]:
    """A guest becomes its worker's planned leg."""
    attempt = update.attempt
    assert attempt is not None
    todo = sharing.clear(state, state.workers[attempt.leg.workers[0]], update)
    limit = power_limit_w if outlook.is_movable(state, update) else attempt.leg.power_limit_w
    attempt.leg = replace(
        attempt.leg,
        guaranteed=not _stays_patient(state, update, attempt.worker_class, limit),
        until_epoch=end_of(state, update, until_epoch),
        power_limit_w=limit,
    )
    if attempt.epoch_throttled:  # Nothing says how far the epoch under way has come.
        attempt.progress_s = state.now_s
    seating.reseat(state, attempt, borrowed=False)
    if attempt.had_company:
        sharing.mind_bound(state, update, attempt)
    return todo + resend(state, update)


def review(state: State, update_id: str) -> list[Instruction]:
    """A planned leg that was opportunistic becomes guaranteed in place, once its update has no more reason to yield.

    A gang that still gathers is planned anew.
    """
    update = state.updates.get(update_id)
    if update and update.muster:
        return [Replan(update.id)]
    if update is None or (attempt := update.attempt) is None or attempt.borrowed or attempt.leg.guaranteed:
        return []
    if _stays_patient(state, update, attempt.worker_class, attempt.leg.power_limit_w):
        return []
    attempt.leg = replace(attempt.leg, guaranteed=True)
    worker = state.workers[attempt.leg.workers[0]]
    seating.refile(state, worker)
    if worker.guests:
        sharing.mind_bound(state, update, attempt)
    return [*resend(state, update), Replan(update.id)]


def _stays_patient(state: State, update: Update, worker_class: str, power_limit_w: float | None) -> bool:
    """If so, a timer is set to ask again."""
    until_s = outlook.patient_until_s(state, update, worker_class, power_limit_w)
    if until_s <= state.now_s + 1.0:
        return False
    heappush(state.timers, (until_s, "review", update.id))
    return True


def resend(state: State, update: Update) -> list[Instruction]:
    """Tell the workers of a change to the leg. One that is still being pinned goes out later, as it is then."""
    return outstanding(state, update) if update.phase == "running" else []


def outstanding(state: State, update: Update) -> list[Instruction]:
    """The instructions whose answers the update waits for. Giving them again is harmless, as a new leader must."""
    if update.phase == "pinning":
        batches = tuple(request.batch for request in update.requests if request.batch is not None)
        search = update.trial.search if update.trial else None
        return [Pin(update.id, update.model, batches, len(batches) < len(update.requests), search)]
    if attempt := update.attempt:
        leg = attempt.leg
        # A member that has ended answers its leg with its end, which Redis may have lost.
        stop: list[Order] = [StopLeg(leg.attempt)] if attempt.closing else []
        return [
            Send(name, state.workers[name].info.session, order)
            for rank, name in attempt.open_ranks
            for order in (*stop, replace(leg, rank=rank) if rank else leg)
        ]
    return [update.publish] if update.publish else []


def end_of(state: State, update: Update, wanted: int) -> int:
    """At least the epoch under way, and all of them for an update that cannot move."""
    if not outlook.is_movable(state, update):
        return update.epochs
    return min(max(wanted, update.epochs_done + 1), update.epochs)
