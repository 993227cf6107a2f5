"""What travels through Redis, as msgpack. Everything carries the format's version."""

import secrets
from functools import cache
from typing import Any, Generic, TypeVar, cast

import msgspec

from tacl.core.domain import Reading, Value, WorkerInfo
from tacl.core.events import Event
from tacl.errors import TaclError

FORMAT = 2
MAX_MESSAGE_BYTES = 8_000_000

T = TypeVar("T")


class Undecodable(TaclError):
    """The bytes are not a message of the expected kind."""


class NewerFormat(TaclError):
    """A later release of tacl wrote it."""


class Message(Value, frozen=True, array_like=True):
    """An event on its way to the log. Sending the same message twice is harmless."""

    id: str
    event: Event


class WorkerBeat(Value, frozen=True):
    """One worker's part of a heartbeat. `attempts` are its legs, each listed until its LegEnded is in the log."""

    info: WorkerInfo
    attempts: tuple[str, ...] = ()
    reading: Reading = Reading()


class Heartbeat(Value, frozen=True):
    """A worker process's heartbeat, sent every couple of seconds. It counts as alive as long as `count` changes."""

    session: str
    count: int
    workers: tuple[WorkerBeat, ...]


class Quality(Value, frozen=True):
    """What a server has seen of a version's quality."""

    metrics: dict[str, float]
    version: int | None = None


class _Envelope(msgspec.Struct, Generic[T], array_like=True):
    format: int
    body: T


def new_id() -> str:
    return secrets.token_hex(8)


def message(event: Event) -> Message:
    return Message(new_id(), event)


def encode(body: object) -> bytes:
    return msgspec.msgpack.encode((FORMAT, body))


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(_Envelope[kind])


def format_of(data: bytes) -> int | None:
    # The envelope is a two-item array, and a small version takes one byte.
    return data[1] if data[:1] == b"\x92" and b"" < data[1:2] < b"\x80" else None


def decode(data: bytes, kind: type[T]) -> T:
    if (format_of(data) or 0) > FORMAT:
        raise NewerFormat(f"it is in format {data[1]}, and this tacl reads up to {FORMAT}; upgrade tacl")
    try:
        body: T = _decoder(cast(Any, kind)).decode(data).body
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Undecodable(str(error)) from None
    return body
