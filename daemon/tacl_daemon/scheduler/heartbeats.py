"""Compares workers' heartbeats with the state, to find lost workers, unknown workers and orders that never arrived."""

from dataclasses import dataclass, field

from tacl.bus.messages import Heartbeat
from tacl.core.domain import Reading, WorkerInfo
from tacl.core.events import Event, WorkerJoined, WorkerLeft
from tacl.core.instructions import Leave, Send, StopLeg
from tacl.machine import State
from tacl.machine.legs import outstanding


@dataclass
class HeartbeatFindings:
    events: list[Event] = field(default_factory=list)
    sends: list[Send] = field(default_factory=list)
    silent_sessions: list[str] = field(default_factory=list)
    readings: dict[str, Reading] = field(default_factory=dict)


class HeartbeatMonitor:
    """Silence counts only from when this leader took over, so an outage of Redis does not make workers look lost."""

    def __init__(self) -> None:
        # For each session, its last count and when that was new.
        self._heard: dict[str, tuple[int | None, float]] = {}
        # Attempts that their worker's last heartbeat did not show.
        self._unconfirmed: set[tuple[str, str]] = set()

    def check(self, state: State, heartbeats: list[Heartbeat], clock_s: float, timeout_s: float) -> HeartbeatFindings:
        found = HeartbeatFindings()
        counts: dict[str, int | None] = {worker.info.session: None for worker in state.workers.values()}
        counts |= {heartbeat.session: heartbeat.count for heartbeat in heartbeats}
        before, self._heard = self._heard, {}
        for session, count in counts.items():
            last = before.get(session)
            self._heard[session] = last if last and count in (None, last[0]) else (count, clock_s)
        silent = {session for session, (_, at_s) in self._heard.items() if clock_s - at_s > timeout_s}
        found.silent_sessions = sorted(silent)
        for heartbeat in heartbeats:
            found.readings |= {beat.info.id: beat.reading for beat in heartbeat.workers if beat.attempts}
            # Only a count that has moved shows a living process.
            if heartbeat.session in before and before[heartbeat.session][0] != heartbeat.count:
                self._compare(state, heartbeat, found)
        for name, worker in state.workers.items():
            if worker.info.session in silent:
                found.events.append(WorkerLeft(name, worker.info.session, lost=True))
        self._unconfirmed = {(name, attempt) for name, attempt in self._unconfirmed if attempt in state.attempts}
        return found

    def _compare(self, state: State, heartbeat: Heartbeat, found: HeartbeatFindings) -> None:
        for beat in heartbeat.workers:
            name, worker = beat.info.id, state.workers.get(beat.info.id)
            if beat.info.rental and _is_dismissed(state, beat.info):
                found.sends.append(Send(name, heartbeat.session, Leave()))
            elif worker is None or (worker.info.session == heartbeat.session and worker.info != beat.info):
                found.events.append(WorkerJoined(beat.info))
            wanted = worker.attempts if worker and worker.info.session == heartbeat.session else []
            found.sends += [
                Send(name, heartbeat.session, StopLeg(each)) for each in beat.attempts if each not in wanted
            ]
            for attempt in wanted:
                suspect = (name, attempt) in self._unconfirmed
                self._unconfirmed.discard((name, attempt))
                if attempt in beat.attempts:
                    continue
                if suspect:  # One heartbeat without it may only be older than the order.
                    owed = outstanding(state, state.update_of(attempt))
                    found.sends += [each for each in owed if isinstance(each, Send) and each.worker == name]
                elif state.update_of(attempt).phase == "running":
                    self._unconfirmed.add((name, attempt))


def _is_dismissed(state: State, info: WorkerInfo) -> bool:
    """Whether a pool's worker should leave: its rental is over or unknown, or it is drained and idle."""
    rental, worker = state.rentals.get(info.id), state.workers.get(info.id)
    if rental is None or rental.id != info.rental:
        return True
    return info.id in state.drained and worker is not None and not worker.attempts
