"""What only the leading scheduler may do. Each write checks its lease in the same step, so a deposed one cannot."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tacl.bus.connection import Connection
from tacl.bus.log import BEGINNING, Skip
from tacl.bus.messages import FORMAT, Heartbeat, Message, NewerFormat, Undecodable, decode, encode, new_id
from tacl.bus.scripts import APPEND, FLEETING, FORGET_LOST_LOG, PREAMBLE
from tacl.core.domain import REMEMBER_S, Outcome
from tacl.core.instructions import Send
from tacl.core.notifications import Notification
from tacl.errors import TaclError
from tacl.store.recording import Decision, Line

# A queue outlives its worker by this long, and holds no more orders than this. A lost order is sent again.
QUEUE_TTL_S, QUEUE_LENGTH = 3600, 100
KEPT_UNDECODABLE = 1000

# Every script takes KEYS: log, marks, leader, decisions, and ARGV: token, lease in ms; then its own.
_FENCE = f"""{PREAMBLE}
if redis.call('GET', KEYS[3]) ~= ARGV[1] then return 0 end
"""
_IN_LOG = f"""
local function in_log(position)
  return not position or position == '{BEGINNING}' or #redis.call('XRANGE', log, position, position) > 0
end
"""
_RENEWAL = FLEETING + "return redis.call('PEXPIRE', KEYS[3], ARGV[2])"

# A log that somebody has trimmed cannot be replayed, so it is as lost as one that was deleted.
_ACQUIRE = f"""{PREAMBLE}{_IN_LOG}
local marks = redis.call('HMGET', KEYS[2], 'format', 'position', 'snapshot_position', 'first')
if tonumber(marks[1] or 0) > tonumber(ARGV[3]) then return -1 end
if redis.call('EXISTS', KEYS[3]) == 1 then return 0 end
local start = marks[3] ~= '{BEGINNING}' and marks[3] or marks[4]
if marks[2] and not (in_log(marks[2]) and in_log(start)) then redis.call('DEL', log) end
{FORGET_LOST_LOG}
redis.call('HSET', KEYS[2], 'format', ARGV[3], 'appends', 0)
redis.call('SET', KEYS[3], ARGV[1], 'PX', ARGV[2])
return 1 + redis.call('HDEL', KEYS[2], 'lost')
"""
_RESIGN = _FENCE + "return redis.call('DEL', KEYS[3])"
_RENEW = _FENCE + _RENEWAL
_CONFIRM = _FENCE + "return 1"

# ARGV: old position, new position, decisions, number of orders; then a value for each of the further KEYS;
# then notifications, and their number; then how many appends the leader has made, since it waits for each one's effect.
# These are checked too: a restored backup or a promoted replica can hold our token beside an older log.
_COMMIT = f"""{_FENCE}{_IN_LOG}
if (redis.call('HGET', KEYS[2], 'position') or '{BEGINNING}') ~= ARGV[3] or not in_log(ARGV[4]) then return 0 end
if tonumber(redis.call('HGET', KEYS[2], 'appends') or 0) < tonumber(ARGV[#ARGV]) then return 0 end
if ARGV[5] ~= '' then redis.call('XADD', KEYS[4], ARGV[4], 'd', ARGV[5]) end
if ARGV[4] ~= ARGV[3] then
  redis.call('HSET', KEYS[2], 'position', ARGV[4])
  if ARGV[3] == '{BEGINNING}' then
    redis.call('HSET', KEYS[2], 'first', redis.call('XRANGE', log, '-', '+', 'COUNT', 1)[1][1])
  end
end
for i = 5, #KEYS do
  if i - 4 <= tonumber(ARGV[6]) then
    if redis.call('RPUSH', KEYS[i], ARGV[i + 2]) > {QUEUE_LENGTH} then redis.call('LPOP', KEYS[i]) end
    redis.call('EXPIRE', KEYS[i], {QUEUE_TTL_S})
  else
    redis.call('SET', KEYS[i], ARGV[i + 2], 'EX', {REMEMBER_S})
    redis.call('SREM', ns .. 'open', string.sub(KEYS[i], #ns + #'outcome:' + 1))
  end
end
for i = #ARGV - 1 - tonumber(ARGV[#ARGV - 1]), #ARGV - 2 do redis.call('XADD', ns .. 'outbox', '*', 'm', ARGV[i]) end
{_RENEWAL}
"""

# ARGV: position, state. The entry at the position stays, so that the stream never becomes empty.
_COMPACT = f"""{_FENCE}{_IN_LOG}
if not in_log(ARGV[3]) then return 0 end
redis.call('HSET', KEYS[2], 'snapshot_position', ARGV[3], 'snapshot', ARGV[4])
redis.call('XTRIM', log, 'MINID', ARGV[3])
redis.call('XTRIM', KEYS[4], 'MINID', ARGV[3])
return 1
"""

_SKIP = _FENCE + "redis.call('HSET', KEYS[2], 'skips', ARGV[3]) return 1"

_APPEND = f"""{_FENCE}{FORGET_LOST_LOG}{_FENCE}
local first = 3
{APPEND}
redis.call('HSET', KEYS[2], 'appends', (redis.call('HGET', KEYS[2], 'appends') or 0) + 1)
return 1
"""


class Deposed(TaclError):
    """The lease has passed to another scheduler, or Redis has gone back in time."""


class Lease:
    """The right to lead, from `acquire` until it is resigned or runs out. A new attempt to lead needs a new Lease."""

    def __init__(self, connection: Connection, lease_s: float) -> None:
        self._connection, self._lease_s = connection, lease_s
        self._key, self._talking = connection.key, connection.talking
        self._keys = [self._key(name) for name in ("log", "marks", "leader", "decisions")]
        self._args = [new_id(), round(lease_s * 1000)]
        # Set by `acquire`: the last leader's log has been deleted or trimmed, and a new one begins.
        self.log_was_lost = False
        # The log position of its last commit with decisions, which no failover should undo.
        self.position = BEGINNING
        self._appends = 0

    def acquire(self) -> bool:
        won = self._run(_ACQUIRE, [FORMAT])
        self.log_was_lost = won > 1
        if won < 0:
            raise NewerFormat(f"a later release of tacl has used Redis at {self._connection.address}; upgrade this one")
        return bool(won)

    def resign(self) -> None:
        self._run(_RESIGN)

    def renew(self) -> None:
        self._fenced(_RENEW)

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Renew the lease in the background during slow work, which the next leader would otherwise repeat."""
        done = threading.Event()

        def renew() -> None:
            with suppress(TaclError):  # The next write finds that out too.
                while not done.wait(self._lease_s / 4):
                    self.renew()

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def confirm(self) -> None:
        """Raise Deposed unless the lease still stands. It does not renew it, so a leader that hangs still loses it."""
        self._fenced(_CONFIRM)

    def append(self, messages: Sequence[Message]) -> None:
        """Append events that the next leader would make again if they were lost. It waits for no replica."""
        if messages:
            self._fenced(_APPEND, [encode(message) for message in messages])
            self._appends += 1

    def commit(
        self,
        old_position: str,
        position: str,
        *,
        decisions: Sequence[Decision] = (),
        sends: Sequence[Send] = (),
        outcomes: Sequence[Outcome] = (),
        notifications: Sequence[Notification] = (),
    ) -> None:
        """Move the read position, add orders, outcomes and notifications, and renew the lease, all or none."""
        keys = [self._key("queue", send.worker, send.session) for send in sends]
        keys += [self._key("outcome", outcome.request) for outcome in outcomes]
        values = [*(encode(send.order) for send in sends), *map(encode, outcomes)]
        values += map(encode, notifications)
        args = [old_position, position, encode(decisions) if decisions else b"", len(sends), *values]
        args += [len(notifications), self._appends]
        self._fenced(_COMMIT, args, keys, durable=bool(decisions))
        if decisions:
            self.position = position

    def compact(self, position: str, snapshot: bytes) -> None:
        """Replace the log up to `position` by the state after it."""
        self._fenced(_COMPACT, [position, snapshot])

    def skip(self, skips: dict[str, Skip]) -> None:
        """Mark log entries as skipped, so that every reader uses each Skip in place of the entry at its position."""
        self._fenced(_SKIP, [encode(skips)], durable=True)

    def set_aside(self, lines: Sequence[Line]) -> None:
        """Keep copies of log entries that could not be decoded or applied, for a person to inspect."""
        with self._talking() as redis:
            redis.lpush(self._key("undecodable"), *(line.message for line in lines))
            redis.ltrim(self._key("undecodable"), 0, KEPT_UNDECODABLE - 1)

    def heartbeats(self) -> list[Heartbeat]:
        with self._talking() as redis:
            found = redis.hvals(self._key("heartbeats"))
        heartbeats = []
        for data in found:
            with suppress(Undecodable, NewerFormat):
                heartbeats.append(decode(data, Heartbeat))
        return heartbeats

    def _run(self, source: str, args: Sequence[object] = (), keys: Sequence[str] = (), durable: bool = False) -> int:
        return int(self._connection.run(source, [*self._keys, *keys], [*self._args, *args], durable=durable))

    def _fenced(
        self, source: str, args: Sequence[object] = (), keys: Sequence[str] = (), durable: bool = False
    ) -> None:
        if not self._run(source, args, keys, durable):
            raise Deposed("the lease ran out, or Redis lost data")
