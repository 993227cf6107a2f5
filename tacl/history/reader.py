"""History as a command reads it: the log that is still in Redis, replayed, and the archive's digests before that."""

from collections.abc import Iterator
from functools import cached_property
from math import inf

from tacl.archive import Archive
from tacl.bus import Bus
from tacl.bus.log import Log
from tacl.config import Config
from tacl.history.records import Digest, joined
from tacl.machine import State
from tacl.recording import Segment


class Reader:
    """It needs no scheduler. A private Redis that is stopped has archived its log, so it needs none of that either."""

    def __init__(self, config: Config) -> None:
        self._archive = Archive(config)
        self.bus = Bus.of(config) if config.redis or config.socket_note.exists() else None
        # First, so that whatever is trimmed meanwhile is in the archive by the time that is listed.
        self._tail = Log(self.bus.connection).latest_segment() if self.bus else None

    @cached_property
    def _present(self) -> tuple[State, Digest]:
        if self._tail is not None and (self._tail.lines or self._tail.snapshot):
            segment = self._tail
        else:
            segment = self._archive.last() or Segment(None, [], [])
        state, chronicle = segment.replay()
        return state, chronicle.so_far()

    @property
    def state(self) -> State:
        """As of the last entry that a scheduler has acted on."""
        return self._present[0]

    def newest_first(self, since_s: float = -inf) -> Iterator[Digest]:
        """The first also has all that is open. Some of their records may be older than asked for, or come twice."""
        yield self._present[1]
        yield from self._archive.digests(since_s)

    def since(self, since_s: float) -> Digest:
        return joined(reversed(list(self.newest_first(since_s))))
