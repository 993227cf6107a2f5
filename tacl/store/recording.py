"""Segments of the log, each with the state before it and the decisions taken on it, and the replay that checks them."""

import gzip
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from msgspec import Struct

from tacl.bus.messages import MAX_MESSAGE_BYTES, Message, NewerFormat, Undecodable, decode, encode, format_of
from tacl.core.domain import Value
from tacl.core.events import Entry
from tacl.core.instructions import Instruction, Replan
from tacl.errors import TaclError
from tacl.machine import State, apply
from tacl.store import format1
from tacl.views.history.recorder import Recorder

T = TypeVar("T")

# A later time can only be corrupt. It is ignored, since the state machine's clock could never come back from it.
LATEST_S = 1e11


class Line(Struct, array_like=True, gc=False):
    """A log entry as Redis holds it, not yet decoded."""

    position: str
    at_s: float
    message: bytes

    @property
    def is_old(self) -> bool:
        """Whether the entry is in format 1, whose replay needs the decisions that were recorded with it."""
        return format_of(self.message) == 1

    def entry(self) -> Entry | None:
        """The decoded entry, or None if it cannot be decoded."""
        if len(self.message) > MAX_MESSAGE_BYTES:
            return None
        try:
            message = format1.message_of(self.message) if self.is_old else decode(self.message, Message)
        except (Undecodable, NewerFormat):
            return None
        return Entry(message.id, self.at_s if 0 <= self.at_s < LATEST_S else 0.0, message.event)


class Decision(Value, frozen=True, array_like=True):
    """The instructions that the state machine gave for the entry at `position`, without the Replan ones."""

    position: str
    instructions: list[Instruction]

    @classmethod
    def of(cls, line: Line, instructions: list[Instruction]) -> "Decision | None":
        kept: list[Instruction] = [each for each in instructions if not isinstance(each, Replan)]
        return cls(line.position, kept) if kept else None


def state_of(snapshot: bytes | None) -> State:
    """Decode a snapshot of any format. None gives the empty state at the log's beginning."""
    if snapshot is None:
        return State()
    return format1.state_of(snapshot) if format_of(snapshot) == 1 else decode(snapshot, State)


class Segment(Struct):
    """Consecutive log entries. `snapshot` is the encoded state before them, or None at the log's beginning."""

    snapshot: bytes | None
    lines: list[Line]
    decisions: list[Decision]

    def state_before(self) -> State:
        return state_of(self.snapshot)

    def steps(self, state: State) -> Iterator[tuple[Line, Entry, list[Instruction]]]:
        """Apply the segment's entries to the state, and yield each with the instructions that it gave."""
        recorded = self.recorded() if any(line.is_old for line in self.lines) else {}
        for line in self.lines:
            if (entry := line.entry()) is None:
                continue
            if line.is_old:
                yield line, entry, format1.follow(state, entry, line.message, recorded.get(line.position, []))
            else:
                yield line, entry, apply(state, entry)

    def recorded(self) -> dict[str, list[Instruction]]:
        return {decision.position: decision.instructions for decision in self.decisions}

    def state_after(self) -> State:
        return self.replay()[0]

    def replay(self, recorder: Recorder | None = None) -> tuple[State, Recorder]:
        """The state after the segment, and a recorder with its history.

        A given recorder continues from its own state.
        """
        recorder = recorder or Recorder(self.state_before())
        state = recorder.state
        for _, entry, instructions in self.steps(state):
            if instructions:
                recorder.note(entry.event, instructions)
        return state, recorder


class Difference(NamedTuple):
    entry: Entry
    recorded: list[Instruction]
    replayed: list[Instruction]


def differences(segment: Segment) -> Iterator[Difference]:
    """Replay the segment without a planner, and yield each entry whose instructions differ from the recorded ones.

    Entries in format 1 are not compared.
    """
    recorded = segment.recorded()
    for line, entry, instructions in segment.steps(segment.state_before()):
        decision = Decision.of(line, instructions)
        was, now = recorded.get(line.position, []), decision.instructions if decision else []
        # As bytes, so that a metric of NaN equals itself.
        if (was or now) and not line.is_old and encode(was) != encode(now):
            yield Difference(entry, was, now)


def pack(parts: Sequence[Struct]) -> bytes:
    return gzip.compress(encode(parts), compresslevel=1, mtime=0)


def unpack(data: bytes, source: str, kind: type[T]) -> list[T]:
    try:
        return cast(list[T], decode(gzip.decompress(data), cast(Any, list)[kind]))
    except NewerFormat as error:
        raise NewerFormat(f"{source}: {error}") from None
    except (OSError, EOFError, zlib.error, Undecodable) as error:
        raise TaclError(f'{source} is not a recording such as "tacl replay --save" writes: {error}') from None
