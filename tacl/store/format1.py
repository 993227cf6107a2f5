"""Opens the scheduler's snapshots and logs of format 1.

In format 1 the state machine picked the workers, so the log's proposals do not say where a leg ran. The orders that
were recorded beside the log do, and each is turned into the start or the stop that it stands for.
"""

from typing import Any

import msgspec

from tacl.bus.messages import Message, Undecodable, decode
from tacl.core.domain import Leg, LegKind
from tacl.core.events import Concluded, Entry, Event, StartProposed, Ticked
from tacl.core.instructions import Discard, Instruction, Pin, Replan, Send, StopLeg
from tacl.estimates.profiles import FIRST_SCATTER
from tacl.machine import State, applier, apply, updates
from tacl.machine.learning import COMPARED


def state_of(snapshot: bytes) -> State:
    try:
        old = decode(snapshot, dict[str, Any])
        _upgrade_workers(old)
        _upgrade_profiles(old)
        for update in old["updates"].values():
            if attempt := update["attempt"]:
                _upgrade_attempt(attempt, old["classes"][attempt["worker_class"]]["hardware"]["name"])
        old["timers"] = sorted(timer for timer in old["timers"] if timer[1] not in ("lend", "review"))
        return msgspec.convert(old, State)
    except (KeyError, TypeError, AttributeError, msgspec.ValidationError) as error:
        raise Undecodable(f"it is no snapshot of format 1: {error!r}") from None


def _upgrade_workers(old: dict[str, Any]) -> None:
    for workers in old["classes"].values():
        workers |= {"idle": {}, "leaving": {}}
    for name, worker in old["workers"].items():
        workers, info = old["classes"][worker["worker_class"]], worker["info"]
        worker["attempts"] = [worker["attempt"], *worker["guests"]] if worker["attempt"] else worker["guests"]
        workers.setdefault("example", info)
        if not worker["attempts"]:
            workers["idle"][name] = None
        if info["until_s"] is not None:
            workers["leaving"][name] = info["until_s"]


def _upgrade_profiles(old: dict[str, Any]) -> None:
    compared = []
    for name, by_hardware in old["profiles"].items():
        profiles = [profile for own in by_hardware.values() for profile in own]
        width = old["models"][name]["policy"]["workers"] if name in old["models"] else 1
        for profile in profiles:
            # A gang's watts were those of all its members.
            profile |= {"watts": profile["watts"] / width, "legs": max(profile["legs"], 1)}
        compared += [name] * (len(profiles) > 1)
    old["compared"] = compared[-COMPARED:]
    old["accuracy"] = {name: {"unpaced": each | {"assumed": FIRST_SCATTER}} for name, each in old["scatter"].items()}


def _upgrade_attempt(attempt: dict[str, Any], hardware: str) -> None:
    attempt |= {"saved_s": attempt["started_s"], "slowed_at_s": attempt["progress_s"]}
    if epochs := attempt["timed_epochs"]:
        timing = {"hardware": hardware, "power_limit_w": attempt["timed_limit_w"], "epochs": epochs}
        timing |= {"total_s": attempt["timed_s"], "squares": attempt["timed_s"] ** 2 / epochs}
        attempt["stint"] = {"timing": timing, "before_s": 0.0, "before_j": 0.0, "earlier": None}


def _start_in(message: bytes) -> dict[str, Any] | None:
    """The fields of a proposed start, if that is what the message holds."""
    try:
        event = decode(message, tuple[str, dict[str, Any]])[1]
    except Undecodable:
        return None
    start = event.get("start") if event.get("type") == "LoanProposed" else event
    return start if isinstance(start, dict) and start.get("type") == "StartProposed" else None


def message_of(data: bytes) -> Message:
    """Decode a message of format 1. A proposed start becomes Ticked, since `follow` starts the legs that really ran."""
    return Message("", Ticked()) if _start_in(data) else decode(data, Message)


def follow(state: State, entry: Entry, message: bytes, decided: list[Instruction]) -> list[Instruction]:
    """Apply an entry of format 1, and then start and stop legs as the recorded instructions (`decided`) did."""
    start = _start_in(message) if isinstance(entry.event, Ticked) else None
    if start and (update := state.updates.get(start["update"])) and not update.sealed:
        merge, lane = tuple(start.get("merge", ())), state.models[update.model].lane
        pinned = any(isinstance(each, Pin) and each.update == update.id for each in decided)
        # A gang was merged at once, and pinned only when it had its workers.
        if merge and (pinned or update.workers > 1) and lane[: 1 + len(merge)] == [update.id, *merge]:
            applier.merge(state, update, merge)
    _await_store(state, entry.event, decided)
    todo = apply(state, entry)
    for each in decided:
        if isinstance(each, Pin) and each.update in state.updates:
            state.updates[each.update].sealed = True
        elif isinstance(each, Send) and isinstance(each.order, StopLeg):
            update = state.updates.get(state.attempts.get(each.order.attempt, ""))
            if update and update.attempt and not update.attempt.closing:
                todo += updates.preempt(state, update)
        elif isinstance(each, Send) and isinstance(each.order, Leg) and not each.order.rank:
            todo += _follow_leg(state, each.order)
    todo += map(Replan, state.to_replan)
    state.to_replan = []
    return todo


def _await_store(state: State, event: Event, decided: list[Instruction]) -> None:
    """Put an update in the phase "pinning" if the store ended it at that step, since no leg shows its start."""
    if isinstance(event, Concluded) and Discard in map(type, decided):
        update = state.updates.get(event.update)
        if update and update.phase == "waiting":
            update.phase = "pinning"


def _follow_leg(state: State, leg: Leg) -> list[Instruction]:
    update = state.updates.get(leg.update)
    if update is None or not all(name in state.workers for name in leg.workers):
        return []
    if (attempt := update.attempt) and attempt.leg.attempt == leg.attempt and not (attempt.borrowed and leg.guaranteed):
        attempt.leg = msgspec.structs.replace(leg, packed=attempt.leg.packed, load=attempt.leg.load)
        return []
    if not update.is_startable:
        return []
    update.pinned, update.samples = True, leg.samples
    shares = update.trial or any(state.workers[name].attempts for name in leg.workers)
    kind: LegKind = "guaranteed" if leg.guaranteed else "borrowed" if shares else "opportunistic"
    start = StartProposed(update.id, leg.workers, leg.power_limit_w, leg.until_epoch, kind=kind)
    return applier.start(state, update, start, leg.attempt)
