"""tacl's use of Redis, behind a few methods. Each raises Unreachable if Redis does not answer."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from tacl.bus.connection import LONGEST_BLOCK_S, Connection
from tacl.bus.messages import MAX_MESSAGE_BYTES, Heartbeat, Message, Quality, decode, encode
from tacl.bus.scripts import APPEND, FLEETING, FORGET_LOST_LOG, IS_KNOWN, PREAMBLE
from tacl.core.domain import Outcome, WorkerInfo
from tacl.core.events import Requested
from tacl.core.instructions import Order
from tacl.errors import TaclError

if TYPE_CHECKING:
    from tacl.config import Config

T = TypeVar("T")

KEPT_QUALITY_REPORTS, QUALITY_TTL_S = 100_000, 30 * 86_400
# With this many entries in the log, no scheduler is trimming it, and it takes no more requests.
MAX_BACKLOG = 1_000_000

# ARGV: the backlog's limit; an offer's model, name, value and watcher (all empty for none); a number of requests;
# their ids; the messages.
_ADMIT = f"""
local first = 7 + tonumber(ARGV[6])
if first > 7 and redis.call('XLEN', log) >= tonumber(ARGV[1]) then return 'full' end
if ARGV[5] ~= '' and (redis.call('HGET', ns .. 'watching', ARGV[2]) or ARGV[5]) ~= ARGV[5] then return 'deposed' end
{FORGET_LOST_LOG}{APPEND}
for i = 7, first - 1 do
  if redis.call('EXISTS', ns .. 'outcome:' .. ARGV[i]) == 0 then redis.call('SADD', ns .. 'open', ARGV[i]) end
end
if ARGV[2] ~= '' then redis.call('HSET', ns .. 'offers:' .. ARGV[2], ARGV[3], ARGV[4]) end
"""
_APPEND = f"{PREAMBLE}{_ADMIT}return at_s"

# KEYS[2] is a key's note. The last three of ARGV are what it must hold now, what it holds then, and for how long.
_APPEND_KEYED = f"""{PREAMBLE}
local seconds, note, expected = table.remove(ARGV), table.remove(ARGV), table.remove(ARGV)
if (redis.call('GET', KEYS[2]) or '') ~= expected then return 'changed' end
{_ADMIT}
redis.call('SET', KEYS[2], note, 'EX', seconds)
return at_s
"""

_KNOWS = f"{PREAMBLE}{IS_KNOWN}return is_known(ARGV[1]) and 1 or 0"

_OFFERS = f"""{PREAMBLE}{IS_KNOWN}
local notes, kept = redis.call('HGETALL', KEYS[2]), {{}}
for i = 1, #notes, 2 do
  if is_known(notes[i]) then
    kept[#kept + 1] = {{notes[i], notes[i + 1]}}
  else
    redis.call('HDEL', KEYS[2], notes[i])
  end
end
return kept
"""

_POP_EACH = """
local found = {}
for i = 1, #KEYS do
  local order = redis.call('LPOP', KEYS[i])
  if order then found[#found + 1] = {i, order} end
end
return found
"""

_SET_FLEETING = FLEETING + "for i = 1, #ARGV, 2 do redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1]) end"


class Bus:
    """What clients, watchers and workers need. The leader's own writes are in `tacl.bus.leader`."""

    # The token of a watcher's lease. Other parts have none.
    _token = ""

    def __init__(self, url: str, namespace: str = "tacl", folder: Path = Path()) -> None:
        """Files that the URL names are taken from `folder`."""
        self.connection = Connection(url, namespace, folder)
        self._key, self._talking = self.connection.key, self.connection.talking

    @classmethod
    def of(cls, config: "Config") -> Self:
        return cls(config.redis_url(), config.namespace, config.path.parent)

    def close(self) -> None:
        self.connection.close()

    def now_s(self) -> float:
        with self._talking() as redis:
            seconds, microseconds = redis.time()
        return float(seconds + microseconds / 1e6)

    def append(self, *messages: Message) -> float:
        """Append the messages to the log atomically, and return the time that Redis stamped them with."""
        return float(self._write(messages))

    def key_note(self, name: str) -> str:
        """What `tacl.bus.keys` has noted for a caller's idempotency key, or "" if nothing."""
        with self._talking() as redis:
            return str((redis.get(self._key("key", name)) or b"").decode())

    def append_keyed(self, name: str, expected: str, note: str, kept_s: int, message: Message) -> bool:
        """Append and replace the key's note in one step, unless another caller has changed the note meanwhile."""
        keys, more = [self._key("key", name)], [expected, note, kept_s]
        return self._write([message], script=_APPEND_KEYED, keys=keys, more=more) != b"changed"

    def _write(
        self,
        messages: Sequence[Message],
        offer: Sequence[object] = ("", "", "", ""),
        *,
        script: str = _APPEND,
        keys: Sequence[str] = (),
        more: Sequence[object] = (),
    ) -> bytes:
        encoded = [encode(message) for message in messages]
        if (largest := max(map(len, encoded), default=0)) > MAX_MESSAGE_BYTES:
            raise TaclError(f"a message of {largest:,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
        requests = [each.event.id for each in messages if isinstance(each.event, Requested)]
        args = [MAX_BACKLOG, *offer, len(requests), *requests, *encoded, *more]
        submitted = bool(requests) and not offer[0]  # A watcher asks again by itself.
        reply: bytes = self.connection.run(script, [self._key("log"), *keys], args, durable=True, precious=submitted)
        if reply == b"full":
            raise TaclError(
                f"the log in Redis has reached its limit of {MAX_BACKLOG:,} entries, and takes no more requests; "
                'start "tacl scheduler", or see in its output why it cannot archive the log'
            )
        if reply == b"deposed":
            raise TaclError("another watcher has taken this model over")
        return reply

    def knows(self, request: str) -> bool:
        """Whether the request is open or has an outcome. If not, it never came, is long over, or Redis has lost it."""
        return bool(self.connection.run(_KNOWS, [self._key("log")], [request]))

    def outcomes(self, requests: Sequence[str]) -> dict[str, Outcome]:
        """The outcomes of those of these requests that have ended, by id."""
        with self._talking() as redis:
            found = redis.mget([self._key("outcome", request) for request in requests]) if requests else []
        return {request: decode(data, Outcome) for request, data in zip(requests, found, strict=True) if data}

    # An offer is a watcher's note on a request that it made. It is kept in Redis, so it is lost exactly when the
    # request is, and the watcher then asks again.

    def offer(self, model: str, name: str, note: object, *messages: Message) -> None:
        """Atomically append a watcher's messages, and store `note` under its request `name`, for `offers` to return."""
        self._write(messages, (model, name, encode(note), self._token))

    def offers(self, model: str, kind: type[T]) -> dict[str, T]:
        notes = self.connection.run(_OFFERS, [self._key("log"), self._key("offers", model)], [])
        return {name.decode(): decode(note, kind) for name, note in notes}

    def withdraw(self, model: str, *names: str) -> None:
        with self._talking() as redis:
            if names:
                redis.hdel(self._key("offers", model), *names)

    def report_quality(self, model: str, quality: Quality) -> None:
        with self._talking() as redis:
            both = redis.pipeline(transaction=False)
            both.xadd(key := self._key("quality", model), {"m": encode(quality)}, maxlen=KEPT_QUALITY_REPORTS)
            both.expire(key, QUALITY_TTL_S).execute()

    def quality_after(self, model: str, position: str = "0") -> list[tuple[str, Quality]]:
        """Servers' reports after a position, oldest first, each with its own position."""
        with self._talking() as redis:
            found = redis.xrange(self._key("quality", model), f"({position}", count=10_000)
        return [(at.decode(), decode(fields[b"m"], Quality)) for at, fields in found]

    # How far each model's history in the store has got.

    def mark_store(self, model: str, mark: object) -> None:
        with self._talking() as redis:
            redis.hset(self._key("reached"), model, encode(mark))

    def store_marks(self, kind: type[T], model: str | None = None) -> dict[str, T]:
        """By model, the last record that any daemon has seen in the store. With `model`, only that one's."""
        with self._talking() as redis:
            key = self._key("reached")
            found = redis.hgetall(key) if model is None else {model.encode(): redis.hget(key, model)}
        return {name.decode(): decode(data, kind) for name, data in found.items() if data}

    # Workers.

    def beat(self, heartbeat: Heartbeat) -> None:
        self.connection.run(_SET_FLEETING, [self._key("heartbeats")], [heartbeat.session, encode(heartbeat)])

    def stop_beating(self, session: str) -> None:
        """Delete a process's heartbeat. Call this before appending WorkerLeft, or the scheduler adds it again."""
        with self._talking() as redis:
            redis.hdel(self._key("heartbeats"), session)

    def next_order(self, workers: Sequence[WorkerInfo], wait_s: float = LONGEST_BLOCK_S) -> tuple[str, Order] | None:
        """Take the next order for any of these workers. One that is lost on the way is sent again."""
        queues = {self._key("queue", worker.id, worker.session): worker.id for worker in workers}
        with self._talking() as redis:
            found = redis.blpop(list(queues), min(max(wait_s, 0.01), LONGEST_BLOCK_S))
        return (queues[found[0].decode()], decode(found[1], cast(Any, Order))) if found else None

    def waiting_orders(self, workers: Sequence[WorkerInfo]) -> list[tuple[str, Order]]:
        """Take the first order of each queue that has one, in one call: a scheduler issues many at a time."""
        found = self.connection.run(_POP_EACH, [self._key("queue", each.id, each.session) for each in workers], [])
        return [(workers[place - 1].id, decode(data, cast(Any, Order))) for place, data in found]

    # Views: the latest status that each daemon has published, for `tacl status`.

    def show(self, views: Mapping[str, object]) -> None:
        pairs = chain.from_iterable((name, encode(view)) for name, view in views.items())
        self.connection.run(_SET_FLEETING, [self._key("views")], list(pairs))

    def forget_quality(self, model: str) -> None:
        """Drop the servers' reports, whose version numbers are about to mean other versions."""
        with self._talking() as redis:
            redis.delete(self._key("quality", model))

    def forget(self, model: str) -> None:
        """Drop what the watcher kept for a model that is gone."""
        with self._talking() as redis:
            redis.hdel(self._key("views"), f"watcher:{model}", f"worth:{model}")
            redis.hdel(self._key("reached"), model)
            redis.delete(self._key("offers", model), self._key("quality", model))

    def views(self, names: Sequence[str], kind: type[T]) -> dict[str, T]:
        with self._talking() as redis:
            found = redis.hmget(self._key("views"), names) if names else []
        return {name: decode(data, kind) for name, data in zip(names, found, strict=True) if data}
