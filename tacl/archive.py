"""The log's past, as segments in the store. Redis keeps only what came after the last one."""

import re
import time
from collections.abc import Iterator

from tacl.config import Config
from tacl.machine import State
from tacl.messages import new_id
from tacl.recording import Segment, pack, unpack
from tacl.store import Store

# The oldest segments go first, when they are older than this or the archive is larger.
KEPT_S, KEPT_BYTES = 90 * 86_400, 2 * 10**9


class Archive:
    """A segment's name is the time of its last entry in ms, its size, and something random."""

    def __init__(self, config: Config) -> None:
        self._store, self._folder = Store(config.store), f"log/{config.namespace}"

    def add(self, segment: Segment) -> None:
        end_s = max((line.at_s for line in segment.lines), default=time.time())
        data = pack([segment])
        self._store.put(f"{self._folder}/{round(end_s * 1000):015d}-{len(data)}-{new_id()}", data)
        total = 0
        for key, at_ms, size in reversed(self._listing()[:-1]):
            total += size
            if total > KEPT_BYTES or at_ms / 1000 < end_s - KEPT_S:
                self._store.delete(key)

    def segments(self) -> Iterator[Segment]:
        """Oldest first. After a crash between archiving and trimming, the next segment repeats some lines."""
        for key, _, _ in self._listing():
            yield from self._read(key)

    def position(self) -> str | None:
        """That of the last entry in it."""
        last = self._last()
        return last.lines[-1].position if last and last.lines else None

    def last_state(self) -> State | None:
        last = self._last()
        return last.state_after() if last else None

    def _last(self) -> Segment | None:
        return next((segment for key, _, _ in self._listing()[-1:] for segment in self._read(key)), None)

    def _read(self, key: str) -> list[Segment]:
        return unpack(self._store.get(key), f"{self._store.url}: {key}")

    def _listing(self) -> list[tuple[str, int, int]]:
        named = ((key, re.fullmatch(r".*/(\d+)-(\d+)-\w+", key)) for key in self._store.list(self._folder))
        return [(key, int(parts[1]), int(parts[2])) for key, parts in named if parts]
