"""Every Redis command that tacl gives, behind a few verbs. Each raises Unreachable if Redis does not answer."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tacl.bus.connection import APPEND, LONGEST_BLOCK_S, Connection
from tacl.domain import Outcome, WorkerInfo
from tacl.errors import TaclError
from tacl.instructions import Order
from tacl.messages import MAX_MESSAGE_BYTES, Heartbeat, Message, Quality, decode, encode

if TYPE_CHECKING:
    from tacl.config import Config

T = TypeVar("T")

KEPT_QUALITY_REPORTS = 100_000

# KEYS: log, offers. ARGV: an offer's name and value (both empty for none), then the messages.
_APPEND = f"""local log = KEYS[1]
{APPEND}
if ARGV[1] ~= '' then redis.call('HSET', KEYS[2], ARGV[1], ARGV[2]) end
return at_s
"""


class Bus:
    """What clients, watchers and workers need. The leader's verbs are in `tacl.bus.leader`."""

    def __init__(self, url: str, namespace: str = "tacl") -> None:
        self.connection = Connection(url, namespace)
        self._key, self._talking = self.connection.key, self.connection.talking

    @classmethod
    def of(cls, config: "Config") -> "Bus":
        return cls(config.redis_url(), config.namespace)

    def close(self) -> None:
        self.connection.close()

    def now_s(self) -> float:
        with self._talking() as redis:
            seconds, microseconds = redis.time()
        return float(seconds + microseconds / 1e6)

    def append(self, *messages: Message) -> float:
        """Add to the log, all or none, and return the time that they were stamped with."""
        return self._write(messages, self._key("log"), "", b"")

    def _write(self, messages: Sequence[Message], offers: str, name: str, note: bytes) -> float:
        encoded = [encode(message) for message in messages]
        if (largest := max(map(len, encoded), default=0)) > MAX_MESSAGE_BYTES:
            raise TaclError(f"a message of {largest:,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
        return float(self.connection.run(_APPEND, [self._key("log"), offers], [name, note, *encoded]))

    def outcomes(self, requests: Sequence[str]) -> dict[str, Outcome]:
        """How these requests ended, for those that have."""
        with self._talking() as redis:
            found = redis.mget([self._key("outcome", request) for request in requests]) if requests else []
        return {request: decode(data, Outcome) for request, data in zip(requests, found, strict=True) if data}

    # The watcher notes what it has asked for in Redis itself, so that it asks again exactly when Redis forgets.

    def offer(self, model: str, name: str, note: object, *messages: Message) -> None:
        """Keep a note for a model under a name, and append the messages, in one step."""
        self._write(messages, self._key("offers", model), name, encode(note))

    def offers(self, model: str, kind: type[T]) -> dict[str, T]:
        with self._talking() as redis:
            notes = redis.hgetall(self._key("offers", model))
        return {name.decode(): decode(note, kind) for name, note in notes.items()}

    def withdraw(self, model: str, *names: str) -> None:
        with self._talking() as redis:
            if names:
                redis.hdel(self._key("offers", model), *names)

    def report_quality(self, model: str, quality: Quality) -> None:
        with self._talking() as redis:
            redis.xadd(self._key("quality", model), {"m": encode(quality)}, maxlen=KEPT_QUALITY_REPORTS)

    def quality_after(self, model: str, position: str = "0") -> list[tuple[str, Quality]]:
        """Servers' reports after a position, oldest first, each with its own position."""
        with self._talking() as redis:
            found = redis.xrange(self._key("quality", model), f"({position}", count=10_000)
        return [(at.decode(), decode(fields[b"m"], Quality)) for at, fields in found]

    # Workers.

    def beat(self, heartbeat: Heartbeat) -> None:
        with self._talking() as redis:
            redis.hset(self._key("heartbeats"), heartbeat.session, encode(heartbeat))

    def stop_beating(self, session: str) -> None:
        """Do this, or beat without the worker, before appending WorkerLeft; else the scheduler takes it back."""
        with self._talking() as redis:
            redis.hdel(self._key("heartbeats"), session)

    def next_order(self, workers: Sequence[WorkerInfo], wait_s: float = LONGEST_BLOCK_S) -> tuple[str, Order] | None:
        """Take the next order for any of these workers. One that is lost on the way is sent again."""
        queues = {self._key("queue", worker.id, worker.session): worker.id for worker in workers}
        with self._talking() as redis:
            found = redis.blpop(list(queues), min(max(wait_s, 0.01), LONGEST_BLOCK_S))
        return (queues[found[0].decode()], decode(found[1], cast(Any, Order))) if found else None

    # Views: the latest word of each daemon, for `tacl status`.

    def show(self, views: Mapping[str, object]) -> None:
        with self._talking() as redis:
            if views:
                redis.hset(self._key("views"), mapping={name: encode(view) for name, view in views.items()})

    def views(self, names: Sequence[str], kind: type[T]) -> dict[str, T]:
        with self._talking() as redis:
            found = redis.hmget(self._key("views"), names) if names else []
        return {name: decode(data, kind) for name, data in zip(names, found, strict=True) if data}
