"""The stream of notifications that wait to be delivered, and how far each target has got in it.

The leader adds the state machine's notifications in its commit. Nothing here is fenced, since the worst that a deposed
leader can do is to deliver an event twice.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from tacl.bus.connection import Connection
from tacl.bus.log import BATCH, BEGINNING, in_order
from tacl.bus.messages import decode, encode
from tacl.core.notifications import Notification

# If more than this many wait for a target, it loses the oldest.
MOST_WAITING = 100_000

# KEYS: the stream, the hash of records read. ARGV: a model, its last record read, then notifications.
_ADD = """
for i = 3, #ARGV do redis.call('XADD', KEYS[1], '*', 'm', ARGV[i]) end
redis.call('HSET', KEYS[2], ARGV[1], ARGV[2])
"""


class Outbox:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._talking = connection, connection.talking
        self._stream, self._delivered, self._read = map(connection.key, ("outbox", "outbox_delivered", "outbox_read"))

    def records_read(self) -> dict[str, int]:
        """By model, the number of its last record in the store that was checked for notifications."""
        with self._talking() as redis:
            return {model.decode(): int(number) for model, number in redis.hgetall(self._read).items()}

    def add(self, model: str, last_record: int, notifications: Sequence[Notification]) -> None:
        """Add the notifications of a model's records up to `last_record`, and note those as read, in one step."""
        self._connection.run(_ADD, [self._stream, self._read], [model, last_record, *map(encode, notifications)])

    def append(self, notifications: Sequence[Notification]) -> None:
        with self._talking() as redis:
            for each in notifications:
                redis.xadd(self._stream, {"m": encode(each)})

    def end(self, known: str) -> str:
        """The position of the latest notification, if that is later than `known`."""
        for position, _ in self._entries_after(known):
            known = position
        return known

    def after(self, position: str) -> Iterator[tuple[str, Notification]]:
        """The later notifications, each with its position, oldest first."""
        return ((at, decode(data, Notification)) for at, data in self._entries_after(position))

    def _entries_after(self, position: str) -> Iterator[tuple[str, bytes]]:
        while True:
            with self._talking() as redis:
                batch = redis.xrange(self._stream, f"({position}", count=BATCH)
            yield from ((at.decode(), fields[b"m"]) for at, fields in batch)
            if len(batch) < BATCH:
                return
            position = batch[-1][0].decode()

    def delivered(self) -> dict[str, str]:
        """By target, the position in the outbox up to which all its notifications have been delivered."""
        with self._talking() as redis:
            return {name.decode(): at.decode() for name, at in redis.hgetall(self._delivered).items()}

    def mark_delivered(self, target: str, position: str) -> None:
        with self._talking() as redis:
            redis.hset(self._delivered, target, position)

    def trim(self, delivered: Mapping[str, str], targets: Collection[str]) -> int:
        """Delete the notifications that all `targets` have received.

        Returns how many others MOST_WAITING forced out.
        """
        milliseconds, sequence = min(in_order(delivered.get(name, BEGINNING)) for name in targets)
        with self._talking() as redis:
            redis.xtrim(self._stream, minid=f"{milliseconds}-{sequence + 1}", approximate=False)
            return int(redis.xtrim(self._stream, maxlen=MOST_WAITING, approximate=False))
