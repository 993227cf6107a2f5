"""Handles workers' reports on their legs. A late report of a stopped attempt adds only energy and checkpoints."""

from tacl.core.domain import LARGEST, OVER_BUDGET, Checkpoint, Energy
from tacl.core.events import Checkpointed, EpochDone, LegEnded, PauseRequested
from tacl.core.instructions import Instruction, Notice, PauseLeg, Publish, Replan, Send
from tacl.estimates import predictions
from tacl.machine import learning, legs, updates
from tacl.machine.state import Attempt, State, StoppedAttempt, Update


def on_epoch_done(state: State, event: EpochDone) -> list[Instruction]:
    update, attempt = _running(state, event.attempt)
    if update is None or attempt is None or attempt.closing:
        return []
    epoch_j = _count_energy(state, update, attempt, event.energy, 0)
    if not update.hooked or not update.epochs_done < event.epoch <= update.epochs:
        return []
    if not update.trial:
        state.models[update.model].movable = True
    state.tally_of(update).epochs += event.epoch - update.epochs_done
    follows = update.epochs_done > attempt.leg.first_epoch and event.epoch == update.epochs_done + 1
    update.epochs_done = event.epoch
    todo: list[Instruction] = []
    if attempt.epoch_throttled:
        attempt.epoch_throttled = attempt.borrowed or not (attempt.leg.guaranteed or attempt.leg.packed)
        attempt.epoch_throttled &= len(state.workers[attempt.leg.workers[0]].attempts) > 1
        if follows:
            learning.learn_throttled_epoch(state, update, attempt, epoch_j)
        todo += [] if attempt.borrowed else [Replan(update.id)]
    elif not update.trial:
        todo += map(Replan, learning.time_epoch(state, update, attempt, event))
    attempt.progress_s = attempt.slowed_at_s = state.now_s
    attempt.progress_j, attempt.slowed_s = attempt.energy.total_j, 0.0
    if attempt.has_shared and legs.update_hurried(state, update, attempt):
        todo += legs.outstanding(state, update)
    return todo


def on_checkpointed(state: State, event: Checkpointed) -> list[Instruction]:
    update, attempt = _running(state, event.attempt)
    if update is None or attempt is None:
        return _follow_checkpoints(state, event)
    _keep_checkpoint(state, update, attempt, event.epoch)
    # Preempting this leg now loses less work, which may change the plan.
    return [] if attempt.leg.guaranteed else [Replan(update.id)]


def on_pause_requested(state: State, event: PauseRequested) -> list[Instruction]:
    """Pass the request on to the gang's first rank. If that order is lost, the member still leaves after its grace."""
    _, attempt = _running(state, event.attempt)
    if attempt is None or 0 in attempt.ended:
        return []
    first = state.workers[attempt.leg.workers[0]].info
    return [Send(first.id, first.session, PauseLeg(event.attempt))]


def on_leg_ended(state: State, event: LegEnded) -> list[Instruction]:
    if stopped := state.stopped.get(event.attempt):
        _count_last_energy(state, stopped, event)
        return [Replan(stopped.update)]
    update, attempt = _running(state, event.attempt)
    if update is None or attempt is None or event.rank in attempt.ended or event.rank >= len(attempt.leg.workers):
        return []
    _count_energy(state, update, attempt, event.energy, event.rank)
    attempt.ended[event.rank] = event.energy
    waits = len(attempt.ended) < len(attempt.leg.workers)
    if attempt.closing:
        return [] if waits else conclude(state, update, attempt, attempt.closing)
    if waits and event.result in ("finished", "paused"):
        if event.rank:
            return []
        # The first rank has saved its work. Wait for the other ranks' reports, which carry their energy.
        attempt.closing = event
        return legs.outstanding(state, update)
    return conclude(state, update, attempt, event)


def conclude(state: State, update: Update, attempt: Attempt, event: LegEnded, *, gone: str = "") -> list[Instruction]:
    """Close the attempt and act on its result: publish, requeue, retry or fail. `gone` names a worker that has left."""
    todo = updates.stop(state, update, gone=gone)
    if update.trial and event.result == "finished":
        updates.release_worker(state, update, finished=True)
        return todo + updates.end(state, update, "finished", metrics=event.metrics)
    teaches = not (update.trial or attempt.throttled) and event.result in ("finished", "paused")
    if teaches:
        todo += map(Replan, learning.learn_leg(state, update, attempt, event))
    if event.result == "paused":
        _keep_checkpoint(state, update, attempt, event.epoch)
    elif event.result == "checkpoint_missing":
        update.checkpoint = None
    update.preemptions += event.result == "interrupted" and not attempt.leg.guaranteed
    update.last_worker = attempt.leg.workers[0]
    updates.release_worker(state, update)
    if event.result == "finished":
        update.phase, update.epochs_done = "publishing", update.epochs
        requests = tuple(request.id for request in update.requests)
        update.publish = Publish(
            update.id, update.model, event.attempt, requests, update.energy, event.metrics, event.scores
        )
        todo.append(update.publish)
    elif update.left_j == 0 or (update.left_j is not None and event.result == "over_budget"):
        return todo + updates.end(state, update, "cancelled", reason=OVER_BUDGET, code="over_budget")
    elif event.result == "out_of_memory" and attempt.has_shared and not update.exclusive:
        update.exclusive = True
    elif event.result == "failed" and update.workers > 1 and update.saved_by(attempt):
        pass  # Losing a member makes a gang fail, so retry for free. A real failure will recur with no new checkpoint.
    elif event.result == "outdated":
        if update.trial or update.requests[0].outdated >= updates.MOST_OUTDATED:
            return todo + updates.fail(state, update, event.error)
        notice = Notice("data changed", update.model, update.id, event.error.partition("\n")[0])
        return [*todo, notice, *updates.measure_again(state, update, was_started=True)]
    elif event.result in ("failed", "checkpoint_missing", "over_budget") or (
        event.result == "out_of_memory" and not _require_more_memory(state, update, attempt)
    ):
        return todo + updates.fail(state, update, event.error)
    return [*todo, Replan(update.id)]


def _running(state: State, attempt: str) -> tuple[Update | None, Attempt | None]:
    update = state.updates.get(state.attempts.get(attempt, ""))
    return (update, update.attempt) if update and update.phase == "running" else (None, None)


def _count_energy(state: State, update: Update, attempt: Attempt, total: Energy, rank: int) -> float:
    """Add the new part of a rank's running total of energy to all the tallies, and return it in joules."""
    more, tally = total.beyond(attempt.energy_of(rank)), state.tally_of(update)
    if more.total_j > LARGEST:
        return 0.0
    attempt.energy += more
    update.energy += more
    tally.energy += more
    return more.total_j


def _count_last_energy(state: State, stopped: StoppedAttempt, event: LegEnded) -> None:
    """Add the energy from a final report that arrived after its attempt was stopped."""
    more = event.energy.beyond(stopped.unreported.pop(event.rank, event.energy))
    if not stopped.unreported:
        del state.stopped[event.attempt]
    if more.total_j > LARGEST or stopped.model not in state.models:
        return
    stopped.energy += more
    state.tally_of(stopped).energy += more
    if update := state.updates.get(stopped.update):
        update.energy += more
        update.lost_j += more.total_j * stopped.trial


def _advance_checkpoint(update: Update, checkpoint: Checkpoint) -> bool:
    """Adopt a checkpoint if it is later than the update's own and leaves an epoch to run. Returns whether it was."""
    if is_later := (update.checkpoint.epoch if update.checkpoint else 0) < checkpoint.epoch < update.epochs:
        update.checkpoint = checkpoint
    return is_later


def _keep_checkpoint(state: State, update: Update, attempt: Attempt, epoch: int) -> None:
    if _advance_checkpoint(update, Checkpoint(attempt.leg.attempt, epoch)):
        attempt.saved_s, attempt.saved_j, update.preemptions = state.now_s, attempt.energy.total_j, 0


def _follow_checkpoints(state: State, event: Checkpointed) -> list[Instruction]:
    """Adopt a later checkpoint from an attempt that was given up as lost but is still training.

    That worker deletes its older checkpoints as it goes, including the one that the update would resume from.
    """
    stopped = state.stopped.get(event.attempt)
    update = state.updates.get(stopped.update) if stopped else None
    if update is None or update.phase not in ("waiting", "resting") or update.checkpoint is None:
        return []
    if update.checkpoint.attempt != event.attempt or not _advance_checkpoint(
        update, Checkpoint(event.attempt, event.epoch)
    ):
        return []
    update.epochs_done = event.epoch
    return [Replan(update.id)]


def _require_more_memory(state: State, update: Update, attempt: Attempt) -> bool:
    """After running out of memory, restrict the update to larger classes. Returns False if there is none."""
    before, update.too_small_gb = update.too_small_gb, state.classes[attempt.worker_class].hardware.memory_gb
    if update.too_small_gb > before and predictions.modes(state, update):
        return True
    update.too_small_gb = before
    return False
