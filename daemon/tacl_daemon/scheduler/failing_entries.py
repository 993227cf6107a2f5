"""Skips, for good, a log entry on which the state machine raises, since it would stop each leader in turn.

The machine may have changed its state halfway, so the leader steps down, and the next replays the log without it.
"""

from typing import NoReturn

import structlog

from tacl.bus.leader import Deposed, Lease
from tacl.bus.log import Log, Skip, in_order
from tacl.bus.messages import Message, encode, message
from tacl.config import Config
from tacl.core.domain import Outcome
from tacl.core.events import Aborted, Entry, Event, Requested, Ticked
from tacl.core.instructions import Settle
from tacl.machine import State, apply
from tacl.store.recording import Segment
from tacl.views.history.recorder import Recorder
from tacl_daemon.notify.events import of_instructions, wanted

# A skipped entry shows in `tacl status` for this long, and no more than this many are kept for that.
SHOWN_S, MOST_SHOWN = 86_400.0, 20

log = structlog.get_logger()


def skip_and_step_down(source: Log, lease: Lease, until: str, now_s: float, config: Config | None) -> NoReturn:
    """Find the entry up to `until` that cannot be applied, mark it as skipped, fail its update, and raise Deposed."""
    marks = source.marks()
    segment = source.segment(marks._replace(position=until))
    if segment is None or (failure := _first_failure(segment)) is None:
        raise Deposed("starting afresh after an internal error")
    index, error = failure
    line = segment.lines[index]
    entry, state = line.entry(), Segment(segment.snapshot, segment.lines[:index], segment.decisions).state_after()
    assert entry is not None
    reason = f"the scheduler failed on a {type(entry.event).__name__} entry, and skipped it: {error!r:.300}"
    log.error("entry skipped", position=line.position, reason=reason, exc_info=error)
    timer_subject = _failing_timer(state, entry)
    subject = timer_subject or _subject_of(state, entry.event)
    # If the entry's replacement has failed too, it is skipped with no replacement.
    ending = None if line.position in source.skips else _ending(state, subject, reason)
    skip = Skip(now_s, reason, encode(message(ending)) if ending else b"")
    shown = list(source.skips)[-MOST_SHOWN:]
    needed = {at for at in source.skips if in_order(at) > in_order(marks.snapshot_position)}
    lease.set_aside([line])
    if timer_subject:  # The entry itself only moved the clock.
        lease.append([Message(entry.id, entry.event)])
    elif isinstance(request := entry.event, Requested) and request.id not in state.requests:
        failed = Outcome(request.id, request.model, "failed", 0.0, reason=reason)
        told = wanted(of_instructions(line.position, now_s, [Settle(failed)]), config) if config else []
        lease.commit(marks.position, marks.position, outcomes=[failed], notifications=told)
    lease.skip({at: each for at, each in source.skips.items() if at in needed or at in shown} | {line.position: skip})
    raise Deposed(reason)


def problems(source: Log, now_s: float) -> list[str]:
    """A sentence for `tacl status` about the latest entry that was skipped recently."""
    recent = [skip.reason for skip in source.skips.values() if now_s - skip.at_s < SHOWN_S]
    return [f"{reason}; this is a fault in tacl, and the scheduler's log has its traceback" for reason in recent[-1:]]


def _first_failure(segment: Segment) -> tuple[int, Exception] | None:
    recorder = Recorder(segment.state_before())
    for index, line in enumerate(segment.lines):
        try:
            Segment(None, [line], segment.decisions).replay(recorder)
        except Exception as error:
            return index, error
    return None


def _failing_timer(state: State, entry: Entry) -> str | None:
    """Fire the timers that come before the entry. If one raises, return its request or update."""
    timers = set(state.timers)
    try:
        apply(state, Entry(entry.id, entry.at_s, Ticked()))
    except Exception:
        return max(fired)[2] if (fired := timers - set(state.timers)) else None
    return None


def _subject_of(state: State, event: Event) -> str:
    return getattr(event, "update", None) or state.attempts.get(getattr(event, "attempt", ""), "")


def _ending(state: State, subject: str, reason: str) -> Aborted | None:
    """The event that fails the update, which would otherwise lead to the same failing entry again."""
    update = state.requests.get(subject, subject)
    return Aborted(update, reason) if update in state.updates else None
