"""A leg's life on one worker: events in, instructions out, with no I/O, clock or randomness.

The driver answers every Launch with one Exited, also after Kill, and gives any Stored for that attempt before it.
"""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tacl.core.domain import NEVER, OVER_BUDGET, Energy, Leg, Value
from tacl.core.events import Checkpointed, EpochDone, LegEnd, LegEnded, PauseRequested, Report
from tacl.core.instructions import PauseLeg, StopLeg
from tacl.core.units import show_duration

REMEMBERED_ATTEMPTS = 16
LONGEST_CAUSE = 1000
# Without `stall`, a trainer counts as hung once it has printed and computed nothing for this long,
IDLE_STALL_S = 3600.0
# or once an epoch has taken both this long and this many times its longest epoch so far.
SHORTEST_STALL_S, STALL_FACTOR = 1800.0, 20
# How long a trainer may take to exit once it is told to.
EXIT_S = 20.0
# An opportunistic leg may be stopped at any moment, so it saves at least this often.
OPPORTUNISTIC_CHECKPOINT_S = 30.0


class LegSettings(Value, frozen=True):
    """The worker's own settings for a model."""

    checkpoint_every_s: float = 300.0
    timeout_s: float = NEVER
    stall_s: float | None = None


class Ordered(Value, frozen=True):
    """The scheduler has sent a leg: a new one, or a changed copy of the one that runs."""

    leg: Leg
    settings: LegSettings = LegSettings()


class Leaving(Value, frozen=True):
    """Take no more legs, and hand over the running one within `grace_s`. If that is NEVER, let the leg finish."""

    grace_s: float


class Tick(Value, frozen=True):
    """Time has passed. `active`: the leg printed or computed something, or was waiting for the worker.

    The leg was throttled for `throttled_s` of that time, which counts towards no timeout.
    """

    active: bool = False
    throttled_s: float = 0.0


class TrainerSaid(Value, frozen=True):
    """A line of the trainer's protocol. Each gets one Answer, or a Kill."""

    attempt: str
    word: Literal["start", "epoch", "saved", "done"]
    epoch: int = 0


class CheckpointStored(Value, frozen=True):
    attempt: str
    epoch: int


class CheckpointLogged(Value, frozen=True):
    """The Checkpointed report of this epoch has reached the log in Redis."""

    attempt: str
    epoch: int


class LegFailed(Value, frozen=True):
    """The worker cannot go on with the leg, though its trainer may still be running."""

    attempt: str
    error: str
    result: Literal["failed", "out_of_memory"] = "failed"


class TrainingEnded(Value, frozen=True):
    """The trainer has exited with success. The gate and the upload are still to come."""

    attempt: str


class Exited(Value, frozen=True):
    """No process of the leg is left. "finished" means that its model is in the store."""

    attempt: str
    result: LegEnd
    cause: str = ""
    last_lines: str = ""
    peak_memory_gb: float | None = None
    metrics: dict[str, float] = {}
    scores: tuple[float, float] | None = None
    # As in LegEnded.
    load: float | None = None
    cores: float | None = None
    host_memory_gb: float | None = None


class Launch(Value, frozen=True):
    leg: Leg


class Answer(Value, frozen=True):
    word: Literal["go", "save", "exit"]


class StoreCheckpoint(Value, frozen=True):
    """Upload what the trainer has just saved. The answer is CheckpointStored or LegFailed."""

    epoch: int


class SetLimit(Value, frozen=True):
    """Set the GPU's power limit. None restores the one that it had before."""

    power_limit_w: float | None


class Kill(Value, frozen=True):
    """End the running leg's processes, and abandon its transfers."""


Event = (
    Ordered
    | PauseLeg
    | StopLeg
    | Leaving
    | Tick
    | TrainerSaid
    | CheckpointStored
    | CheckpointLogged
    | LegFailed
    | TrainingEnded
    | Exited
)
Instruction = Launch | Answer | StoreCheckpoint | SetLimit | Kill | Report


class ActiveLeg(Struct):
    leg: Leg
    settings: LegSettings
    started_s: float
    # When the trainer was last answered, last gave a sign of life, and last saved.
    answered_s: float
    active_s: float
    saved_s: float
    epoch: int
    saved_epoch: int
    stored_epoch: int
    logged_epoch: int
    power_limit_w: float | None
    phase: Literal["starting", "looping", "saving", "pausing", "closing", "trained"] = "starting"
    longest_epoch_s: float = 0.0
    # How long it was throttled: in all, and since it was last answered.
    throttled_s: float = 0.0
    recently_throttled_s: float = 0.0
    # Its energy at the last tick.
    energy_j: float = 0.0
    # It must pause after the epoch under way, because another member of its gang is leaving.
    must_pause: bool = False
    # Why it was killed, if it was.
    kill_reason: tuple[LegEnd, str] | None = None


class LegState(Struct):
    run: ActiveLeg | None = None
    # The leg that starts once the running one, which is being killed, has exited.
    waiting: Ordered | None = None
    ended: dict[str, LegEnded] = {}
    leaving: bool = False
    leave_by_s: float = NEVER
    # When Leaving will come, if that is known. A trainer is paused after the last epoch that should end before.
    until_s: float = NEVER

    @property
    def attempt(self) -> str | None:
        """The attempt that the worker's heartbeat shows for this executor."""
        waiting, run = self.waiting, self.run
        return waiting.leg.attempt if waiting else run.leg.attempt if run else None

    @property
    def gone(self) -> bool:
        return self.leaving and self.run is None


def apply(state: LegState, event: Event, now_s: float, energy: Energy) -> list[Instruction]:
    """Change `state` in place. `now_s` is any monotonic clock, and `energy` is the running attempt's total."""
    run = state.run
    if isinstance(event, Ordered):
        return _on_ordered(state, event, now_s)
    if isinstance(event, StopLeg):
        if run and run.leg.attempt == event.attempt:
            return _kill(run, "interrupted")
        _cancel_unstarted(state, event.attempt)
        return []
    if isinstance(event, Leaving):
        return _on_leaving(state, event, now_s)
    if run is None:
        return []
    if isinstance(event, Tick):
        return _on_ticked(state, run, event, now_s, energy)
    if event.attempt != run.leg.attempt:
        return []
    match event:
        case PauseLeg():
            run.must_pause = True
            return _kill(run, "interrupted") if run.phase == "starting" else []
        case TrainerSaid():
            return [] if run.kill_reason else _on_said(state, run, event, now_s, energy)
        case CheckpointStored():
            run.stored_epoch = max(run.stored_epoch, event.epoch)
            return [Checkpointed(event.attempt, event.epoch)]
        case CheckpointLogged():
            run.logged_epoch = max(run.logged_epoch, event.epoch)
            return []
        case LegFailed():
            return _kill(run, event.result, event.error)
        case TrainingEnded():
            if run.phase != "pausing" and not run.kill_reason:
                run.phase, run.active_s = "trained", now_s
            return []
        case Exited():
            return _on_exited(state, run, event, now_s, energy)


def _on_ordered(state: LegState, event: Ordered, now_s: float) -> list[Instruction]:
    leg, run = event.leg, state.run
    if leg.attempt in state.ended:
        return [replace(state.ended[leg.attempt], rank=leg.rank)]
    if run and run.leg.attempt == leg.attempt:
        run.leg = leg
        return []
    if state.leaving:
        return []  # The worker's WorkerLeft report makes the scheduler place the leg again.
    if run:
        if state.waiting and state.waiting.leg.attempt != leg.attempt:
            _cancel_unstarted(state, state.waiting.leg.attempt)
        state.waiting = event
        return _kill(run, "interrupted")
    first = leg.first_epoch
    state.run = ActiveLeg(
        leg, event.settings, now_s, now_s, now_s, now_s, first, first, first, first, leg.power_limit_w
    )
    return [Launch(leg)] if leg.power_limit_w is None else [SetLimit(leg.power_limit_w), Launch(leg)]


def _on_leaving(state: LegState, event: Leaving, now_s: float) -> list[Instruction]:
    state.leaving, state.waiting = True, None
    state.leave_by_s = min(state.leave_by_s, now_s + event.grace_s)
    if (run := state.run) is None or event.grace_s == NEVER:
        return []
    if run.leg.rank and run.leg.epochs:
        # The first rank saves for the whole gang, and needs this one until then.
        return [] if run.kill_reason else [PauseRequested(run.leg.attempt)]
    return _kill(run, "interrupted") if run.phase == "starting" else []


def _on_said(state: LegState, run: ActiveLeg, event: TrainerSaid, now_s: float, energy: Energy) -> list[Instruction]:
    leg, took_s = run.leg, now_s - run.answered_s
    if run.phase == "pausing":
        return [Answer("exit")]
    run.answered_s, run.active_s, run.recently_throttled_s = now_s, now_s, 0.0
    if leg.epochs is None:
        return [Answer("go")]
    todo: list[Instruction] = []
    next_epoch_s = max(run.longest_epoch_s, took_s if event.word == "epoch" else 0.0)
    must_pause = run.must_pause or state.leave_by_s < NEVER or now_s + next_epoch_s > state.until_s
    match event.word, run.phase:
        case "start", "starting":
            run.phase, run.saved_s = "looping", now_s
        case "done", "looping" | "closing":
            run.phase = "closing"
        case "epoch", "looping" if event.epoch == run.epoch + 1:
            run.epoch, run.longest_epoch_s = event.epoch, max(run.longest_epoch_s, took_s)
            todo.append(EpochDone(leg.attempt, run.epoch, took_s, energy, run.power_limit_w))
            # The store keeps only the latest few checkpoints. Saving while Redis is down could delete the last one that
            # the scheduler knows of.
            every_s = min(run.settings.checkpoint_every_s, NEVER if leg.guaranteed else OPPORTUNISTIC_CHECKPOINT_S)
            due = now_s - run.saved_s >= every_s and run.logged_epoch == run.saved_epoch
            if run.epoch >= leg.epochs:
                run.phase = "closing"
            elif due or must_pause or run.epoch >= leg.until_epoch:
                run.phase = "saving"
                return [*todo, Answer("save")]
        case "saved", "saving":
            run.phase, run.saved_epoch, run.saved_s = "looping", run.epoch, now_s
            todo.append(StoreCheckpoint(run.epoch))
            if must_pause or run.epoch >= leg.until_epoch:
                run.phase = "pausing"
                return [*todo, Answer("exit")]
        case _:
            said = f"epoch {event.epoch}" if event.word == "epoch" else event.word
            turns = {"starting": '"start"', "looping": f'"epoch {run.epoch + 1}"', "saving": '"saved"'}
            expected = turns.get(run.phase, "its exit: a trainer has one hooked loop")
            return _kill(run, "failed", f'the trainer said "{said}" where tacl expected {expected}')
    if run.phase == "looping" and leg.power_limit_w != run.power_limit_w:
        run.power_limit_w = leg.power_limit_w
        todo.append(SetLimit(leg.power_limit_w))
    return [*todo, Answer("go")]


def _on_ticked(state: LegState, run: ActiveLeg, event: Tick, now_s: float, energy: Energy) -> list[Instruction]:
    run.throttled_s, run.recently_throttled_s = (
        run.throttled_s + event.throttled_s,
        run.recently_throttled_s + event.throttled_s,
    )
    run.active_s = now_s if event.active else run.active_s + event.throttled_s
    settings, silent_s = run.settings, now_s - run.answered_s
    if now_s >= state.leave_by_s:
        return _kill(run, "interrupted")
    if run.phase == "pausing":
        return _kill(run, "interrupted") if silent_s > EXIT_S and run.stored_epoch == run.epoch else []
    # Stop the leg if one more tick like the last would take it over its energy budget.
    next_j, run.energy_j = 2 * energy.total_j - run.energy_j, energy.total_j
    if run.leg.most_j is not None and next_j >= run.leg.most_j:
        return _kill(run, "over_budget", OVER_BUDGET)
    if now_s - run.started_s - run.throttled_s > settings.timeout_s:
        return _kill(run, "failed", f'the leg ran past its "timeout" of {show_duration(settings.timeout_s)}')
    way_out = 'set a longer "stall" if that is normal'
    if run.phase in ("looping", "saving"):
        usual_s = max(SHORTEST_STALL_S, STALL_FACTOR * run.longest_epoch_s) if run.longest_epoch_s else NEVER
        if silent_s - run.recently_throttled_s > (limit_s := settings.stall_s or usual_s):
            return _kill(run, "failed", f"the trainer hung: no epoch ended for {show_duration(limit_s)}; {way_out}")
    if now_s - run.active_s > (limit_s := settings.stall_s or IDLE_STALL_S):
        idle = show_duration(limit_s)
        return _kill(run, "failed", f"the trainer hung: it printed and computed nothing for {idle}; {way_out}")
    return []


def _on_exited(state: LegState, run: ActiveLeg, event: Exited, now_s: float, energy: Energy) -> list[Instruction]:
    result, cause = event.result, event.cause
    if run.phase == "pausing" and run.stored_epoch == run.epoch:
        result = "paused"
    elif run.kill_reason and not (result == "finished" and run.phase == "trained"):
        result, cause = run.kill_reason
    elif result == "paused" or run.phase == "pausing":
        result = "interrupted"  # Its output is only partly trained, and its checkpoint is not in the store.
    # A file's name in the cause may not be valid text.
    cause = " ".join(cause[:LONGEST_CAUSE].encode(errors="replace").decode().split())
    error = f"{cause}\n{event.last_lines}".rstrip() if result not in ("finished", "paused", "interrupted") else ""
    metrics, scores = (event.metrics, event.scores) if result == "finished" else ({}, None)
    figures = run.epoch, now_s - run.started_s, energy, event.peak_memory_gb
    ended = LegEnded(event.attempt, result, *figures, metrics, scores, error, run.leg.rank)
    ended = replace(ended, load=event.load, cores=event.cores, host_memory_gb=event.host_memory_gb)
    _remember(state, ended)
    todo: list[Instruction] = [ended] if run.power_limit_w is None else [SetLimit(None), ended]
    waiting, state.run, state.waiting = state.waiting, None, None
    return todo + _on_ordered(state, waiting, now_s) if waiting else todo


def _kill(run: ActiveLeg, result: LegEnd, cause: str = "") -> list[Instruction]:
    if run.kill_reason:
        return []
    run.kill_reason = result, cause
    return [Kill()]


def _cancel_unstarted(state: LegState, attempt: str) -> None:
    """Make sure that this attempt never starts, even if its order arrives later."""
    if state.waiting and state.waiting.leg.attempt == attempt:
        state.waiting = None
    if attempt not in state.ended:
        _remember(state, LegEnded(attempt, "interrupted", 0, 0.0, Energy()))


def _remember(state: LegState, ended: LegEnded) -> None:
    state.ended[ended.attempt] = ended
    if len(state.ended) > REMEMBERED_ATTEMPTS:
        del state.ended[next(iter(state.ended))]
