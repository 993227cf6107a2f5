"""A stretch of the log with the state before it and the decisions taken on it, and the replay that checks them."""

import gzip
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from msgspec import Struct

from tacl.bus.messages import MAX_MESSAGE_BYTES, Message, NewerFormat, Undecodable, decode, encode
from tacl.core.domain import Value
from tacl.core.events import Entry
from tacl.core.instructions import Instruction, Replan
from tacl.errors import TaclError
from tacl.machine import State, apply
from tacl.views.history.chronicle import Chronicle

T = TypeVar("T")

# The machine's clock never goes back, so a time past this, which no Redis gives, must not move it.
LATEST_S = 1e11


class Line(Struct, array_like=True, gc=False):
    """An entry as Redis holds it."""

    position: str
    at_s: float
    message: bytes

    def entry(self) -> Entry | None:
        """None if it cannot be decoded."""
        if len(self.message) > MAX_MESSAGE_BYTES:
            return None
        try:
            message = decode(self.message, Message)
        except (Undecodable, NewerFormat):
            return None
        return Entry(message.id, self.at_s if 0 <= self.at_s < LATEST_S else 0.0, message.event)


class Decision(Value, frozen=True, array_like=True):
    """What the machine wanted done about the entry at `position`, apart from asking the planner."""

    position: str
    instructions: list[Instruction]

    @classmethod
    def of(cls, line: Line, instructions: list[Instruction]) -> "Decision | None":
        kept: list[Instruction] = [each for each in instructions if not isinstance(each, Replan)]
        return cls(line.position, kept) if kept else None


class Segment(Struct):
    """`snapshot` is the encoded state before the first line, or None at the log's beginning."""

    snapshot: bytes | None
    lines: list[Line]
    decisions: list[Decision]

    def state_before(self) -> State:
        return State() if self.snapshot is None else decode(self.snapshot, State)

    def state_after(self) -> State:
        return self.replay()[0]

    def replay(self, chronicle: Chronicle | None = None) -> tuple[State, Chronicle]:
        """The state after it, and the history that it holds. Given a chronicle, it goes on from that one's state."""
        chronicle = chronicle or Chronicle(self.state_before())
        state = chronicle.state
        for entry in filter(None, map(Line.entry, self.lines)):
            if instructions := apply(state, entry):
                chronicle.note(entry.event, instructions)
        return state, chronicle


class Difference(NamedTuple):
    entry: Entry
    recorded: list[Instruction]
    replayed: list[Instruction]


def differences(segment: Segment) -> Iterator[Difference]:
    """Run the segment through the machine again, with no planner, and give each entry that it now decides otherwise."""
    state = segment.state_before()
    recorded = {decision.position: decision.instructions for decision in segment.decisions}
    for line in segment.lines:
        if (entry := line.entry()) is not None:
            decision = Decision.of(line, apply(state, entry))
            was, now = recorded.get(line.position, []), decision.instructions if decision else []
            # As bytes, so that a metric of NaN equals itself.
            if (was or now) and encode(was) != encode(now):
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
