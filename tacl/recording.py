"""A stretch of the log with the state before it and the decisions taken on it, and the replay that checks them."""

import gzip
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from tacl.domain import Value
from tacl.errors import TaclError
from tacl.events import Entry
from tacl.instructions import Instruction, Replan
from tacl.machine import State, apply
from tacl.messages import Message, NewerFormat, Undecodable, decode, encode


class Line(Struct, array_like=True, gc=False):
    """An entry as Redis holds it."""

    position: str
    at_s: float
    message: bytes

    def entry(self) -> Entry | None:
        """None if it cannot be decoded."""
        try:
            message = decode(self.message, Message)
        except (Undecodable, NewerFormat):
            return None
        return Entry(message.id, self.at_s, message.event)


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
        state = self.state_before()
        for entry in filter(None, map(Line.entry, self.lines)):
            apply(state, entry)
        return state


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


def pack(segments: list[Segment]) -> bytes:
    return gzip.compress(encode(segments), compresslevel=1, mtime=0)


def unpack(data: bytes, source: str) -> list[Segment]:
    try:
        return decode(gzip.decompress(data), list[Segment])
    except NewerFormat as error:
        raise NewerFormat(f"{source}: {error}") from None
    except (OSError, EOFError, zlib.error, Undecodable) as error:
        raise TaclError(f'{source} is not a recording such as "tacl replay --save" writes: {error}') from None
