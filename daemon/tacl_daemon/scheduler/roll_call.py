"""Heartbeats are held against the state, which finds lost workers, unknown ones and orders that went astray."""

from dataclasses import dataclass, field

from tacl.events import Event, WorkerJoined, WorkerLeft
from tacl.instructions import Send, StopLeg
from tacl.machine import State
from tacl.messages import Heartbeat


@dataclass
class Findings:
    events: list[Event] = field(default_factory=list)
    sends: list[Send] = field(default_factory=list)
    silent_sessions: list[str] = field(default_factory=list)
    watts: dict[str, float | None] = field(default_factory=dict)


class RollCall:
    """Silence is timed on the caller's clock, from this term's start: an outage of Redis loses no worker."""

    def __init__(self) -> None:
        # For each session, its last count and when that was new.
        self._heard: dict[str, tuple[int | None, float]] = {}
        # Attempts that their worker's last heartbeat did not show.
        self._unconfirmed: dict[str, str] = {}

    def take(self, state: State, heartbeats: list[Heartbeat], clock_s: float, timeout_s: float) -> Findings:
        found = Findings()
        counts: dict[str, int | None] = {worker.info.session: None for worker in state.workers.values()}
        counts |= {heartbeat.session: heartbeat.count for heartbeat in heartbeats}
        before, self._heard = self._heard, {}
        for session, count in counts.items():
            last = before.get(session)
            self._heard[session] = last if last and count in (None, last[0]) else (count, clock_s)
        silent = {session for session, (_, at_s) in self._heard.items() if clock_s - at_s > timeout_s}
        found.silent_sessions = sorted(silent)
        for heartbeat in heartbeats:
            found.watts |= {beat.info.id: beat.reading.watts for beat in heartbeat.workers if beat.attempts}
            # Only a count that has moved shows a living process.
            if heartbeat.session in before and before[heartbeat.session][0] != heartbeat.count:
                self._compare(state, heartbeat, found)
        for name, worker in state.workers.items():
            if worker.info.session in silent:
                found.events.append(WorkerLeft(name, worker.info.session, lost=True))
        self._unconfirmed = {name: each for name, each in self._unconfirmed.items() if each in state.attempts}
        return found

    def _compare(self, state: State, heartbeat: Heartbeat, found: Findings) -> None:
        for beat in heartbeat.workers:
            name, worker = beat.info.id, state.workers.get(beat.info.id)
            if worker is None or (worker.info.session == heartbeat.session and worker.info != beat.info):
                found.events.append(WorkerJoined(beat.info))
            wanted = worker.attempt if worker and worker.info.session == heartbeat.session else None
            found.sends += [Send(name, heartbeat.session, StopLeg(each)) for each in beat.attempts if each != wanted]
            suspect = self._unconfirmed.pop(name, None)
            update = state.updates[state.attempts[wanted]] if wanted and wanted not in beat.attempts else None
            if wanted and update and update.attempt and update.phase == "running":
                # One heartbeat without it may only be older than the order.
                if suspect == wanted:
                    found.sends.append(Send(name, heartbeat.session, update.attempt.leg))
                else:
                    self._unconfirmed[name] = wanted
