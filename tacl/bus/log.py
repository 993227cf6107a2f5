"""Reading the log, its snapshot and the decisions taken on it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tacl.bus.connection import LONGEST_BLOCK_S, Connection
from tacl.bus.messages import decode
from tacl.store.recording import Decision, Line, Segment

BEGINNING = "0-0"
BATCH = 2000


def in_order(position: str) -> tuple[int, ...]:
    """A key that sorts positions."""
    return tuple(map(int, position.split("-")))


class Marks(NamedTuple):
    """The latest snapshot, the log position that it was taken at, and the position up to which the leader has acted."""

    snapshot: bytes | None
    snapshot_position: str
    position: str


class Skip(NamedTuple):
    """Why the state machine could not take an entry, and the message that takes its place, if any."""

    at_s: float
    reason: str
    message: bytes


class Log:
    def __init__(self, connection: Connection) -> None:
        self._key, self._talking = connection.key, connection.talking
        # By position, as of the last call of `marks`.
        self.skips: dict[str, Skip] = {}

    def marks(self) -> Marks:
        with self._talking() as redis:
            fields = "snapshot", "skips", "snapshot_position", "position"
            snapshot, skips, *positions = redis.hmget(self._key("marks"), *fields)
        self.skips = decode(skips, dict[str, Skip]) if skips else {}
        return Marks(snapshot, *(position.decode() if position else BEGINNING for position in positions))

    def position(self) -> str:
        with self._talking() as redis:
            position = redis.hget(self._key("marks"), "position")
        return position.decode() if position else BEGINNING

    def has_entry(self, position: str) -> bool:
        with self._talking() as redis:
            return bool(redis.xrange(self._key("log"), position, position))

    def has_leader(self) -> bool:
        with self._talking() as redis:
            return bool(redis.exists(self._key("leader")))

    def read(self, after: str, wait_s: float) -> list[Line]:
        """The next entries of the log. If there are none yet, it waits for them."""
        block_ms = max(1, round(1000 * min(wait_s, LONGEST_BLOCK_S)))
        with self._talking() as redis:
            reply = redis.xread({self._key("log"): after}, count=BATCH, block=block_ms)
        return self._lines(reply[0][1]) if reply else []

    def between(self, after: str, until: str) -> Iterator[list[Line]]:
        return map(self._lines, self._range("log", after, until))

    def stretches(self, after: str, until: str) -> Iterator[Segment]:
        """The lines between two positions, in parts that can be replayed one after another."""
        decided: list[Decision] | None = None
        for lines in self.between(after, until):
            if decided is None and any(line.is_old for line in lines):
                decided = self._decisions(after, until)
            yield Segment(None, lines, decided or [])

    def latest_segment(self) -> Segment:
        return self.latest(decisions=True)[1]

    def latest(self, *, decisions: bool) -> tuple[Marks, Segment]:
        """All that the leader has acted on since its last snapshot."""
        while True:
            marks = self.marks()
            if segment := self.segment(marks, decisions=decisions):
                return marks, segment

    def segment(self, marks: Marks, *, decisions: bool = True) -> Segment | None:
        """None if a leader has trimmed the log meanwhile, so that parts may be missing."""
        span = marks.snapshot_position, marks.position
        lines = [line for batch in self.between(*span) for line in batch]
        decided = self._decisions(*span) if decisions or any(line.is_old for line in lines) else []
        whole = self.marks().snapshot_position == marks.snapshot_position
        return Segment(marks.snapshot, lines, decided) if whole else None

    def _decisions(self, after: str, until: str) -> list[Decision]:
        commits = (fields[b"d"] for batch in self._range("decisions", after, until) for _, fields in batch)
        return [each for commit in commits for each in decode(commit, list[Decision])]

    def _range(self, stream: str, after: str, until: str) -> Iterator[Any]:
        while after != until:
            with self._talking() as redis:
                batch = redis.xrange(self._key(stream), f"({after}", until, count=BATCH)
            if not batch:
                return
            yield batch
            after = batch[-1][0].decode()

    def _lines(self, batch: Any) -> list[Line]:
        lines = [Line(position.decode(), _time_s(fields), fields.get(b"m", b"")) for position, fields in batch]
        for line in lines if self.skips else ():
            if skip := self.skips.get(line.position):
                line.at_s, line.message = 0.0, skip.message  # With no time, it fires no timer.
        return lines


def _time_s(fields: dict[bytes, bytes]) -> float:
    try:
        return float(fields[b"t"])
    except (KeyError, ValueError):
        return 0.0  # Not written by tacl. The machine's clock just stays where it is.
