"""Creates, preempts, retries, restarts and ends updates. Their legs are handled in `legs` and `reports`."""

from heapq import heappush
from zlib import crc32

from msgspec.structs import replace

from tacl.core.backoff import backoff_s
from tacl.core.domain import NEVER, CancelCode, Outcome, OutcomeStatus, TrialRun
from tacl.core.events import Aborted, Concluded, Measured, PinDelayed, RolledBack
from tacl.core.instructions import Discard, Instruction, Measure, Notice, Replan, Send, Settle, StopLeg
from tacl.machine import occupancy, teams
from tacl.machine.state import Request, State, StoppedAttempt, Update

# A repeated request is recognised until at least this many later requests have ended.
REMEMBERED_REQUESTS = 100_000
SPARE_TIMERS = 1000
FIRST_RETRY_S, LONGEST_RETRY_S = 1.0, 300.0
# A trial fails once it has been preempted this often without saving a checkpoint.
MOST_TRIAL_PREEMPTIONS = 20
# An update whose data changes during training restarts this often before that counts as a failure.
MOST_OUTDATED = 3
# At most this many stopped attempts are remembered while their final reports are awaited.
MOST_STOPPED = 5000


def samples_of(requests: list[Request]) -> float:
    """The number of samples in one epoch of an update that serves all these requests."""
    return requests[0].old_samples + sum(request.samples for request in requests)


def can_merge(first: Update, second: Update) -> bool:
    one, other = first.requests[0], second.requests[0]
    return (
        not (first.sealed or second.sealed or first.measuring or second.measuring) and one.merge_key == other.merge_key
    )


def update_for(update_id: str, requests: list[Request]) -> Update:
    """A new, waiting update that serves these requests. It is not added to any state."""
    first, epochs = requests[0], max(request.epochs or 0 for request in requests)
    return Update(
        update_id, first.model, first.profile, requests, epochs or 1, epochs > 0, samples_of(requests), first.alone
    )


def create(state: State, update_id: str, requests: list[Request]) -> Update:
    """Add an update for the requests to the state, replacing any of that id. The caller puts it in its model's lane."""
    update = state.updates[update_id] = update_for(update_id, requests)
    for request in requests:
        state.requests[request.id] = update_id
    return update


def measure(update: Update) -> list[Instruction]:
    """Ask for the update's data to be listed. The update cannot be placed until Measured arrives."""
    update.phase, update.measuring = "resting", True
    return [Measure(update.id, update.model, update.requests[0].from_scratch)]


def on_measured(state: State, event: Measured) -> list[Instruction]:
    if (update := state.updates.get(event.update)) is None or not update.measuring:
        return []
    first, *others = (replace(each, batch=event.batch, samples=0.0) for each in update.requests)
    update.requests = [replace(first, samples=event.samples, old_samples=event.old_samples), *others]
    update.phase, update.measuring, update.samples = "waiting", False, samples_of(update.requests)
    return [Replan(update.id)]


def measure_again(state: State, update: Update, *, was_started: bool) -> list[Instruction]:
    """Restart the update with a fresh list of its data."""
    requests = [replace(each, batch=None, outdated=each.outdated + was_started) for each in update.requests]
    todo = restart(state, update, [requests])
    return [*todo, *measure(state.updates[state.requests[requests[0].id]])]


def release_worker(state: State, update: Update, *, finished: bool = False) -> None:
    """Free the update's workers, and make the update wait again from its last checkpoint."""
    if attempt := update.attempt:
        if update.trial and update.phase == "running":
            update.ran_on = state.classes[attempt.worker_class].hardware.name
            update.lost_j += 0.0 if finished else attempt.energy.total_j - attempt.saved_j
        occupancy.leave(state, attempt)
        del state.attempts[attempt.leg.attempt]
        teams.count(state, update, -1)
    update.attempt, update.phase = None, "waiting"
    update.epochs_done = update.checkpoint.epoch if update.checkpoint else 0


def preempt(state: State, update: Update) -> list[Instruction]:
    """Stop the update's leg to make room for another. The update waits again, from its last checkpoint."""
    todo = stop(state, update)
    update.preemptions += bool(todo)
    release_worker(state, update)
    if update.trial and update.preemptions >= MOST_TRIAL_PREEMPTIONS:
        reason = (
            f"it was preempted by live updates {MOST_TRIAL_PREEMPTIONS} times; add a worker, or checkpoint more often"
        )
        return [*todo, Replan(update.id), *end(state, update, "failed", reason=reason)]
    return [*todo, Replan(update.id)]


def stop(state: State, update: Update, *, gone: str = "") -> list[Instruction]:
    """Order the attempt's running ranks to stop, and remember it so that their last energy is still counted.

    The worker `gone` has left, so it gets no order. The caller then calls `release_worker`.
    """
    attempt = update.attempt
    if attempt is None or update.phase != "running" or not (ranks := attempt.open_ranks):
        return []
    unreported = {rank: attempt.energy_of(rank) for rank, _ in ranks}
    state.stopped[attempt.leg.attempt] = StoppedAttempt(
        update.id, update.model, bool(update.trial), attempt.energy, unreported
    )
    if len(state.stopped) > MOST_STOPPED:
        del state.stopped[next(iter(state.stopped))]
    order = StopLeg(attempt.leg.attempt)
    return [Send(name, state.workers[name].info.session, order) for _, name in ranks if name != gone]


def settle(
    state: State,
    request: Request,
    status: OutcomeStatus,
    *,
    version: int | None = None,
    reason: str = "",
    metrics: dict[str, float] | None = None,
    code: CancelCode | None = None,
) -> Settle:
    """End one request: count its outcome, and return the instruction that stores that outcome."""
    update = state.updates[state.requests.pop(request.id)]
    if len(state.ended) >= REMEMBERED_REQUESTS:
        state.ended_before, state.ended = state.ended, {}
    state.ended[request.id] = state.now_s
    if len(state.timers) > 4 * len(state.requests) + SPARE_TIMERS:
        _drop_dead_timers(state)
    tally = state.tally_of(request)
    tally.outcomes[status] = tally.outcomes.get(status, 0) + 1
    if status == "published":
        tally.published_s, tally.unmet_s = state.now_s, None
    elif status == "candidate" or (status == "rejected" and update.phase == "publishing"):
        tally.unmet_s = None  # The trainer works, though its model is not live.
    elif status in ("failed", "rejected") and not request.alone:
        due_s = request.due_s if request.due_s < NEVER else state.now_s
        tally.unmet_s = due_s if tally.unmet_s is None else min(tally.unmet_s, due_s)
    metrics = metrics or (update.publish.metrics if update.publish else {})
    run = TrialRun(update.ran_on, update.energy, update.lost_j) if request.trial else None
    latency_s, late = state.now_s - request.arrival_s, state.now_s >= request.missed_s
    return Settle(
        Outcome(request.id, request.model, status, latency_s, late, update.id, version, reason, metrics, run, code)
    )


def _drop_dead_timers(state: State) -> None:
    live = {
        timer for timer in state.timers if timer[1] == "pool" or timer[2] in state.requests or timer[2] in state.updates
    }
    state.timers = sorted(live)


def end(
    state: State,
    update: Update,
    status: OutcomeStatus,
    *,
    version: int | None = None,
    reason: str = "",
    metrics: dict[str, float] | None = None,
    code: CancelCode | None = None,
) -> list[Instruction]:
    """End an update and all its requests with this status."""
    settled = [
        settle(state, each, status, version=version, reason=reason, metrics=metrics, code=code)
        for each in update.requests
    ]
    return [*settled, *restart(state, update, [])]


def restart(state: State, update: Update, groups: list[list[Request]], *, sealed: bool = False) -> list[Instruction]:
    """Drop the update with all its progress, and put a fresh update for each group of requests in its place.

    The fresh ones get new ids, since the store keeps the data that it pinned under the old id.
    """
    todo = stop(state, update)
    release_worker(state, update)
    del state.updates[update.id]
    if (left_j := update.left_j) is not None:
        groups = [[replace(request, most_j=left_j / len(groups)) for request in group] for group in groups]
    fresh = [create(state, f"{group[0].id}~{crc32(update.id.encode()):08x}", group) for group in groups]
    for successor in fresh:
        successor.sealed = sealed
    changed = [update.id, *(successor.id for successor in fresh)]
    if not update.alone:
        lane = state.models[update.model].lane
        place = lane.index(update.id)
        lane[place : place + 1] = changed[1:]
        changed += lane[place + len(fresh) :][:1]
    if update.sealed:
        todo.append(Discard(update.id, update.model))
    return todo + [Replan(update_id) for update_id in changed]


def fail(state: State, update: Update, error: str, *, back_off: bool = True) -> list[Instruction]:
    """Count a failed attempt, and retry. With no retries left, a merged update is halved to find the faulty data."""
    model = state.models[update.model]
    state.tally_of(update).failed_attempts += 1
    update.failures += 1
    if update.trial:
        # For a tuner, a failed trial is a result. It is retried only if its worker was lost.
        again = not back_off and update.failures <= model.policy.retries
        return [Replan(update.id)] if again else end(state, update, "failed", reason=error)
    update.error = model.error = error
    if update.failures <= model.policy.retries:
        if back_off:
            update.phase = "resting"
            pause_s = backoff_s(update.failures, FIRST_RETRY_S, LONGEST_RETRY_S, factor=4.0)
            heappush(state.timers, (state.now_s + pause_s, "retry", update.id))
        tries = f"attempt {update.failures} of {model.policy.retries + 1}: {error.partition(chr(10))[0]}"
        return [Notice("attempt failed", update.model, update.id, tries), Replan(update.id)]
    if half := len(update.requests) // 2:
        halves = restart(state, update, [update.requests[:half], update.requests[half:]], sealed=True)
        return [Notice("update split", update.model, update.id, error), *halves]
    return end(state, update, "failed", reason=error)


def on_retry_due(state: State, update_id: str) -> list[Instruction]:
    update = state.updates.get(update_id)
    if update is None or update.phase != "resting":
        return []
    update.phase = "waiting"
    return [Replan(update_id)]


def on_pin_delayed(state: State, event: PinDelayed) -> list[Instruction]:
    update = state.updates.get(event.update)
    if update is None or update.phase != "pinning":
        return []
    release_worker(state, update)
    update.phase = "resting"
    return [Replan(update.id)]


def on_concluded(state: State, event: Concluded) -> list[Instruction]:
    update = state.updates.get(event.update)
    if update is None or not (update.measuring or update.awaits_pin or update.phase == "publishing"):
        return []
    if event.status == "outdated":
        return measure_again(state, update, was_started=False)
    if event.status == "stale":
        return restart(state, update, [[request] for request in update.requests])
    model = state.models[update.model]
    if event.status in ("published", "candidate") and update.phase == "publishing":
        model.error = ""
    elif event.status in ("failed", "rejected") and not update.trial:
        model.error = event.reason
    return end(state, update, event.status, version=event.version, reason=event.reason, code=event.code)


def on_aborted(state: State, event: Aborted) -> list[Instruction]:
    if (update := state.updates.get(event.update)) is None:
        return []
    if not update.trial:
        state.models[update.model].error = event.reason
    doubt = "; the store may have its version" * (update.phase == "publishing")
    return end(state, update, "failed", reason=event.reason + doubt)


def on_rolled_back(state: State, event: RolledBack) -> list[Instruction]:
    model = state.models.get(event.model)
    if model is None or not model.lane:
        return []
    update = state.updates[model.lane[0]]
    if update.phase == "publishing" or not (update.pinned or update.awaits_pin):
        return []  # Nothing is pinned yet, or publishing will itself refuse the stale parent.
    return restart(state, update, [[request] for request in update.requests])
