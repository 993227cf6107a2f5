"""The state machine's state: rebuilt from the log, advanced by new entries, and committed with its decisions."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import structlog

from tacl.bus.leader import Lease
from tacl.bus.log import BEGINNING, Log, Marks
from tacl.bus.messages import NewerFormat, Undecodable
from tacl.config import Config
from tacl.core.events import Paused, RolledBack
from tacl.core.instructions import Instruction, Replan, Send, Settle
from tacl.core.notifications import Notification
from tacl.machine import apply
from tacl.planner import Observation, observe
from tacl.store.recording import Decision, Line, state_of
from tacl.views.history.recorder import Recorder
from tacl.views.history.records import Digest
from tacl_daemon.metrics import Metrics
from tacl_daemon.notify.events import of_instructions, wanted
from tacl_daemon.scheduler import failing_entries

log = structlog.get_logger()


class LoggedState:
    def __init__(self, source: Log, lease: Lease, metrics: Metrics, config: Config | None = None) -> None:
        """Rebuild the state up to where the last leader had acted. What it did there is not done again."""
        self._source, self._lease, self._metrics = source, lease, metrics
        marks = source.marks()
        try:
            self.state = state_of(marks.snapshot)
        except (Undecodable, NewerFormat) as error:
            raise type(error)(f"the snapshot in Redis cannot be read, and is left as it is: {error}") from None
        self.recorder = Recorder(self.state)
        # Held while `state` and `recorder` change, so that the planner and the status page can read them.
        self.lock = threading.Lock()
        # The updates that changed since the planner last looked. None among them means everything.
        self._changed: set[str | None] = {None}
        # By model, how many rollbacks this leader has heard of.
        self.rollbacks = Counter[str]()
        # Whether a model was paused or resumed since the last snapshot.
        self.has_new_pause = False
        self.position = marks.position
        # Under the lock: where the recorder was last cut, and the last entry in `state`. None after a failed entry.
        self._cut_position = marks.snapshot_position
        self._applied_position: str | None = marks.position
        self.entries_since_snapshot = 0
        for stretch in source.stretches(marks.snapshot_position, marks.position):
            with self._skipping_failing_entry(stretch.lines, config):
                stretch.replay(self.recorder)
            self.entries_since_snapshot += len(stretch.lines)
            lease.renew()

    def advance(self, lines: Sequence[Line], config: Config) -> list[Instruction]:
        """Apply and commit the lines. Orders, outcomes and notifications go to Redis; the caller does the rest."""
        todo: list[Instruction] = []
        decisions, undecodable = [], []
        notifications: list[Notification] = []
        # Commit a skipped entry before anything later can make this leader step down too.
        if skips := self._source.skips:
            lines = lines[: next((at + 1 for at, line in enumerate(lines) if line.position in skips), None)]
        with self._skipping_failing_entry(lines, config), self.lock:
            self._applied_position = None
            for line in lines:
                if (entry := line.entry()) is None:
                    undecodable += [line] * (line.position not in skips)
                    continue
                if isinstance(entry.event, RolledBack) and entry.event.model in self.state.models:
                    self.rollbacks[entry.event.model] += 1
                self.has_new_pause |= isinstance(entry.event, Paused)
                if instructions := apply(self.state, entry):
                    todo += instructions
                    self.recorder.note(entry.event, instructions)
                    if config.notify:
                        notifications += of_instructions(line.position, self.state.now_s, instructions)
                    if decision := Decision.of(line, instructions):
                        decisions.append(decision)
            self._changed.update(each.update for each in todo if isinstance(each, Replan))
            self._applied_position = lines[-1].position
        if undecodable:
            self._lease.set_aside(undecodable)
            self._metrics.undecodable.inc(len(undecodable))
            log.warning("entries set aside", count=len(undecodable), first=undecodable[0].position)
        self._lease.commit(
            self.position,
            lines[-1].position,
            decisions=decisions,
            sends=[each for each in todo if isinstance(each, Send)],
            outcomes=[each.outcome for each in todo if isinstance(each, Settle)],
            notifications=wanted(notifications, config),
        )
        self.position = lines[-1].position
        self.entries_since_snapshot += len(lines)
        self._metrics.entries.inc(len(lines))
        return todo

    def cut(self) -> Digest:
        """What has ended since the last cut, for the archive."""
        with self.lock:
            self._cut_position = self.position
            return self.recorder.cut()

    def copy(self) -> tuple[Marks, bytes] | None:
        """The state and the history since the last cut, for the API's reader."""
        with self.lock:
            if self._applied_position is None or self._applied_position == BEGINNING:
                return None
            return Marks(None, self._cut_position, self._applied_position), self.recorder.pickled()

    def problems(self, now_s: float) -> list[str]:
        return failing_entries.problems(self._source, now_s)

    @contextmanager
    def _skipping_failing_entry(self, lines: Sequence[Line], config: Config | None) -> Iterator[None]:
        try:
            yield
        except Exception:
            with self._lease.kept_alive():
                now_s = max(each.at_s for each in lines)
                failing_entries.skip_and_step_down(self._source, self._lease, lines[-1].position, now_s, config)

    def changes(self) -> Observation | None:
        """For the planner: what has changed since the last call, however many entries that took."""
        with self.lock:
            changed, self._changed = self._changed, set()
            if not changed:
                return None
            return observe(self.state, None if None in changed else {each for each in changed if each is not None})

    def send(self, sends: Sequence[Send]) -> None:
        """Renew the lease, and repeat orders that may not have arrived."""
        self._lease.commit(self.position, self.position, sends=sends)
