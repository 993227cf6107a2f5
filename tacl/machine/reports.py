"""What workers report of their legs. A report of an attempt that is over adds its energy, and no more."""

from tacl.domain import LARGEST, Checkpoint, Energy
from tacl.events import Checkpointed, EpochDone, LegEnded
from tacl.instructions import Instruction, Publish, Replan
from tacl.machine import learning, outlook, updates
from tacl.machine.state import Attempt, State, Stopped, Update


def on_epoch_done(state: State, event: EpochDone) -> list[Instruction]:
    update, attempt = _running(state, event.attempt)
    if update is None or attempt is None:
        return []
    _count_energy(state, update, attempt, event.energy)
    if not update.hooked or not update.epochs_done < event.epoch <= update.epochs:
        return []
    if not update.trial:
        state.models[update.model].movable = True
    state.tally_of(update).epochs += event.epoch - update.epochs_done
    update.epochs_done, attempt.progress_s = event.epoch, state.now_s
    return [Replan(update.id)] if learning.time_epoch(state, update, attempt, event) else []


def on_checkpointed(state: State, event: Checkpointed) -> list[Instruction]:
    update, attempt = _running(state, event.attempt)
    if update is not None and attempt is not None:
        _keep_checkpoint(update, attempt, event.epoch)
    return []


def on_leg_ended(state: State, event: LegEnded) -> list[Instruction]:
    if stopped := state.stopped.pop(event.attempt, None):
        _count_last_energy(state, stopped, event.energy)
        return [Replan(stopped.update)]
    update, attempt = _running(state, event.attempt)
    if update is None or attempt is None:
        return []
    _count_energy(state, update, attempt, event.energy)
    todo: list[Instruction] = []
    if update.trial and event.result == "finished":
        updates.release_worker(state, update, finished=True)
        return updates.end(state, update, "finished", metrics=event.metrics)
    if (
        not update.trial
        and event.result in ("finished", "paused")
        and learning.learn_leg(state, update, attempt, event)
    ):
        todo += map(Replan, [] if update.alone else state.models[update.model].lane[1:2])
    if event.result == "paused":
        _keep_checkpoint(update, attempt, event.epoch)
    updates.release_worker(state, update)
    if event.result == "finished":
        update.phase, update.epochs_done = "publishing", update.epochs
        requests = tuple(request.id for request in update.requests)
        update.publish = Publish(
            update.id, update.model, event.attempt, requests, update.energy, event.metrics, event.scores
        )
        todo.append(update.publish)
    elif event.result == "failed" or (event.result == "out_of_memory" and not _outgrow(state, update, attempt)):
        return updates.fail(state, update, event.error)
    return [*todo, Replan(update.id)]


def _running(state: State, attempt: str) -> tuple[Update | None, Attempt | None]:
    update = state.updates.get(state.attempts.get(attempt, ""))
    return (update, update.attempt) if update and update.phase == "running" else (None, None)


def _count_energy(state: State, update: Update, attempt: Attempt, total: Energy) -> None:
    more, tally = total.beyond(attempt.energy), state.tally_of(update)
    if more.total_j > LARGEST:
        return
    attempt.energy += more
    update.energy += more
    tally.energy += more


def _count_last_energy(state: State, stopped: Stopped, total: Energy) -> None:
    more = total.beyond(stopped.energy)
    if more.total_j > LARGEST or stopped.model not in state.models:
        return
    stopped.energy += more
    state.tally_of(stopped).energy += more
    if update := state.updates.get(stopped.update):
        update.energy += more
        update.lost_j += more.total_j * stopped.trial


def _keep_checkpoint(update: Update, attempt: Attempt, epoch: int) -> None:
    if (update.checkpoint.epoch if update.checkpoint else 0) < epoch < update.epochs:
        update.checkpoint = Checkpoint(attempt.leg.attempt, epoch)
        attempt.saved_j, update.yields = attempt.energy.total_j, 0


def _outgrow(state: State, update: Update, attempt: Attempt) -> bool:
    """Rule out the class where it ran out of memory, if that leaves a larger one."""
    before, update.too_small_gb = update.too_small_gb, state.classes[attempt.worker_class].hardware.memory_gb
    if update.too_small_gb > before and outlook.modes(state, update):
        return True
    update.too_small_gb = before
    return False
