"""Creates legs, changes running ones, and builds the orders that send them to their workers."""

from msgspec.structs import replace

from tacl.core.domain import Leg
from tacl.core.events import StartProposed
from tacl.core.instructions import Instruction, Measure, Order, Pin, Send, StopLeg
from tacl.estimates import predictions
from tacl.machine import occupancy, teams
from tacl.machine.state import Attempt, State, Update


def begin(state: State, update: Update, attempt_id: str, start: StartProposed) -> list[Instruction]:
    """Start a new attempt of the update on the proposed workers. The applier has checked that they have room."""
    first = state.workers[start.workers[0]]
    leg = Leg(
        attempt=attempt_id,
        update=update.id,
        model=update.model,
        workers=start.workers,
        epochs=update.epochs if update.hooked else None,
        until_epoch=update.epochs,
        samples=update.samples,
        profile=update.profile,
        resume=update.checkpoint,
        power_limit_w=start.power_limit_w,
        params=update.requests[0].params,
        rendezvous=first.info.rendezvous if len(start.workers) > 1 else "",
        most_j=update.left_j and update.left_j / len(start.workers),
    )
    now_s = state.now_s
    attempt = update.attempt = Attempt(leg, first.worker_class, now_s, now_s, now_s, slowed_at_s=now_s)
    state.attempts[attempt_id] = update.id
    teams.count(state, update, 1)
    update.sealed, update.phase = True, "running" if update.pinned else "pinning"
    _apply_start(state, update, attempt, start)
    return outstanding(state, update)


def upgrade(state: State, update: Update, attempt: Attempt, start: StartProposed) -> list[Instruction]:
    """Turn a borrowed leg into a planned one, without restarting its trainer."""
    occupancy.leave(state, attempt)
    if predictions.is_movable(state, update):
        attempt.leg = replace(attempt.leg, power_limit_w=start.power_limit_w)
    if attempt.epoch_throttled:  # The progress of a throttled epoch is unknown, so count from now.
        attempt.progress_s = state.now_s
    _apply_start(state, update, attempt, start)
    return resend(state, update)


def demote(state: State, update: Update, attempt: Attempt) -> list[Instruction]:
    """Turn a planned leg into a borrowed one, without restarting its trainer."""
    was_packed = attempt.leg.packed
    occupancy.leave(state, attempt)
    attempt.borrowed, attempt.leg = True, replace(attempt.leg, packed=False)
    occupancy.enter(state, attempt)
    state.to_replan.append(update.id)
    return resend(state, update) if was_packed else []


def _apply_start(state: State, update: Update, attempt: Attempt, start: StartProposed) -> None:
    """Give the attempt's leg the kind, last epoch and packing that were proposed, and put it on its workers."""
    needs = predictions.needs(state, update, state.classes[attempt.worker_class], start.power_limit_w)
    attempt.borrowed, update.reserved = start.kind == "borrowed", ()
    attempt.leg = replace(
        attempt.leg,
        until_epoch=end_of(state, update, start.until_epoch),
        guaranteed=start.kind == "guaranteed",
        packed=start.packed,
        load=needs.load,
        memory_gb=needs.memory_gb or 0.0,
    )
    occupancy.enter(state, attempt)
    update_hurried(state, update, attempt)


def update_hurried(state: State, update: Update, attempt: Attempt) -> bool:
    """Recompute `Leg.hurried`, which suspends the leg's neighbours. Returns whether it has changed."""
    sharing = state.attempts_on(state.workers[attempt.leg.workers[0]]) if attempt.has_shared else []
    if not any(each.borrowed for each in sharing):
        return False
    hurried = predictions.neighbours_risk_bound(state, update, attempt)
    if hurried == attempt.leg.hurried:
        return False
    attempt.leg = replace(attempt.leg, hurried=hurried)
    return True


def resend(state: State, update: Update) -> list[Instruction]:
    """Send a changed leg to its workers. A leg whose update is still being pinned is sent once that is done."""
    return outstanding(state, update) if update.phase == "running" else []


def outstanding(state: State, update: Update) -> list[Instruction]:
    """The instructions whose answers the update is waiting for. They are safe to repeat, as a new leader does."""
    from_scratch = update.requests[0].from_scratch
    if update.measuring:
        return [Measure(update.id, update.model, from_scratch)]
    if update.awaits_pin:
        batches = tuple(request.batch for request in update.requests if request.batch is not None)
        search = update.trial.search if update.trial else None
        return [Pin(update.id, update.model, batches, len(batches) < len(update.requests), search, from_scratch)]
    if attempt := update.attempt:
        leg = attempt.leg
        # A gang member that has already ended answers a repeated leg by repeating its LegEnded, which Redis may have
        # lost.
        stop: list[Order] = [StopLeg(leg.attempt)] if attempt.closing else []
        return [
            Send(name, state.workers[name].info.session, order)
            for rank, name in attempt.open_ranks
            for order in (*stop, replace(leg, rank=rank) if rank else leg)
        ]
    return [update.publish] if update.publish else []


def end_of(state: State, update: Update, wanted: int) -> int:
    """Clamp a leg's wanted last epoch: it must include the current epoch, and a plain trainer runs them all."""
    if not predictions.is_movable(state, update):
        return update.epochs
    return min(max(wanted, update.epochs_done + 1), update.epochs)
