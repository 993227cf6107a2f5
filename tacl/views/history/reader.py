"""Reads history for a command: it replays the log that is still in Redis, and reads the archive for anything older."""

import pickle
import time
from collections.abc import Callable, Iterator
from itertools import chain
from math import inf

from tacl.bus import Bus
from tacl.bus.log import BEGINNING, Log, Marks, in_order
from tacl.config import Config
from tacl.store.archive import Archive
from tacl.store.recording import Segment
from tacl.views.history.recorder import Recorder
from tacl.views.history.records import Digest, RequestRecord, joined

# Returns the log position of the leader in this process and its `Recorder.pickled`, or None if there is no leader here.
CopyOfLeader = Callable[[], tuple[Marks, bytes] | None]
# A reader that is more than this many batches of the log behind takes a copy of the leader's state instead.
MOST_BATCHES = 10


class Reader:
    """Reads history, whether or not a scheduler is running. `state` is as of the last entry that one has acted on.

    In the scheduler's own process, `copy_of_leader` saves replaying a long log.
    """

    def __init__(self, config: Config, bus: Bus | None = None, copy_of_leader: CopyOfLeader = lambda: None) -> None:
        self._archive, self._copy_of_leader = Archive(config), copy_of_leader
        self.bus = bus or (Bus.of(config) if config.has_redis else None)
        self._log = Log(self.bus.connection) if self.bus else None
        self._marks, self._is_live = Marks(None, BEGINNING, BEGINNING), False
        self._recorder: Recorder
        self._load()

    def now_s(self) -> float:
        return self.bus.now_s() if self.bus else time.time()

    def has_scheduler(self) -> bool:
        return self._log is not None and self._log.has_leader()

    def catch_up(self) -> None:
        """Bring `state` and the history up to the scheduler's current position in the log."""
        if self._log is None or self._log.position() == self._marks.position:
            return
        marks, last = self._log.marks(), self._marks
        # If the last entry that was read is gone, Redis has lost data, and the scheduler has not gone on from it.
        is_same_log = last.position == last.snapshot_position or self._log.has_entry(last.position)
        if marks.snapshot_position == last.snapshot_position and self._is_live and is_same_log:
            if in_order(marks.position) < in_order(last.position):  # A copy may be ahead of the leader's commit.
                return
            for number, stretch in enumerate(self._log.stretches(last.position, marks.position)):
                if number == MOST_BATCHES and self._take_copy():
                    return
                stretch.replay(self._recorder)
            self._marks = marks
            if self._log.marks().snapshot_position == marks.snapshot_position:
                # Otherwise the log was trimmed during the read.
                return
        self._load()

    def newest_first(self, since_s: float = -inf) -> Iterator[Digest]:
        """Digests back to `since_s`, of which the first also has all that is open.

        No record comes twice, but some may be older than `since_s`.
        """
        first: set[object] | None = None
        last: set[object] = set()
        now_s = self.now_s() if self.has_scheduler() else self.state.now_s
        for digest in chain([self._recorder.so_far(now_s)], self._archive.digests(since_s)):
            # Consecutive digests overlap after a crash, and the first digest may have been archived meanwhile.
            seen = last | (first or set())
            last = {each.key for each in digest.legs} | {each.key for each in digest.requests}
            last |= {each.id for each in digest.rentals}
            first = last if first is None else first
            digest.legs = [each for each in digest.legs if each.key not in seen]
            digest.requests = [each for each in digest.requests if each.key not in seen]
            digest.rentals = [each for each in digest.rentals if each.id not in seen]
            yield digest

    def since(self, since_s: float) -> Digest:
        return joined(reversed(list(self.newest_first(since_s))))

    def find(self, wanted: Callable[[RequestRecord], bool], updates: int, since_s: float = -inf) -> Digest:
        """The complete records of at least the latest `updates` updates that have a `wanted` request."""
        found: list[Digest] = []
        count, arrivals_s = 0, dict[str, float]()
        for digest in self.newest_first():
            matching = (each for each in digest.requests if (each.end_s or inf) >= since_s and wanted(each))
            own = {(each.update, each.end_s) for each in matching} if count < updates else set()
            requests = [each for each in digest.requests if (each.update, each.end_s) in own]
            count += len(own)
            arrivals_s |= {each.id: each.arrival_s for each in requests}
            found.append(Digest(digest.from_s, [leg for leg in digest.legs if leg.request in arrivals_s], requests))
            if (count >= updates or digest.from_s < since_s) and digest.from_s < min(arrivals_s.values(), default=inf):
                break
        return joined(reversed(found))

    def _take_copy(self) -> bool:
        """Take the state from the leader in this process, and return whether that was possible.

        A copy is refused if its last cut is not at Redis's snapshot, since that would leave a gap before the archive.
        """
        if self._log is None:
            return False
        marks = self._log.marks()
        if (found := self._copy_of_leader()) is None or found[0].snapshot_position != marks.snapshot_position:
            return False
        if in_order(found[0].position) < in_order(marks.position):  # Another scheduler has taken over.
            return False
        self._marks, self._recorder, self._is_live = found[0], pickle.loads(found[1]), True
        self.state = self._recorder.state
        return True

    def _load(self) -> None:
        if self._take_copy():
            return
        tail = None
        # Redis first, so that whatever is trimmed meanwhile is in the archive by the time that is listed.
        if self._log:
            self._marks, latest = self._log.latest(decisions=False)
            tail = latest if latest.lines or latest.snapshot else None
        self._is_live = tail is not None
        self.state, self._recorder = (tail or self._archive.last() or Segment(None, [], [])).replay()
