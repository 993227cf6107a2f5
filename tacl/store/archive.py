"""The archive: the older part of the log, as segments in the store. Redis keeps only what came after the last segment.

Each segment has a digest: the history records that a replay of it gives, so that a long history is quick to read.
"""

import re
import time
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from tacl.bus.messages import new_id
from tacl.config import Config
from tacl.machine import State
from tacl.store import Store
from tacl.store.recording import Segment, pack, unpack
from tacl.views.history.records import Digest

# The oldest segments go first, when they are older than this or the archive is larger. Digests are kept for longer.
KEPT_S, KEPT_BYTES = 90 * 86_400, 2 * 10**9
DIGESTS_KEPT_S, DIGESTS_KEPT_BYTES = 800 * 86_400, 5 * 10**8


class _File(NamedTuple):
    """A file in the archive.

    Its name has its last entry's time in ms, its size, and an id that a segment and its digest share.
    """

    end_s: float
    key: str
    size: int
    id: str


class Archive:
    def __init__(self, config: Config) -> None:
        self._store = Store(config.store)
        self._log, self._history = f"log/{config.namespace}", f"history/{config.namespace}"

    def add(self, segment: Segment, digest: Digest | None = None) -> None:
        end_s, own = max((line.at_s for line in segment.lines), default=time.time()), new_id()
        self._put_and_prune(self._log, end_s, own, pack([segment]), KEPT_S, KEPT_BYTES)
        if digest is not None:
            self._put_and_prune(self._history, end_s, own, pack([digest]), DIGESTS_KEPT_S, DIGESTS_KEPT_BYTES)

    def segments(self) -> Iterator[Segment]:
        """Oldest first. After a crash between archiving and trimming, the next segment repeats some lines."""
        for file in self._listing(self._log):
            yield from self._read(file)

    def digests(self, since_s: float = -inf) -> Iterator[Digest]:
        """Newest first. One that a crash left unwritten is made from its segment."""
        files = {file.id: file for folder in (self._log, self._history) for file in self._listing(folder)}
        for file in sorted((file for file in files.values() if file.end_s >= since_s - 0.001), reverse=True):
            if file.key.startswith(self._history):
                yield from unpack(self._store.get(file.key), f"{self._store.url}: {file.key}", Digest)
            else:
                yield from (segment.replay()[1].cut() for segment in self._read(file))

    def position(self) -> str | None:
        """The log position of the last archived entry."""
        last = self.last()
        return last.lines[-1].position if last and last.lines else None

    def last_state(self) -> State | None:
        last = self.last()
        return last.state_after() if last else None

    def last(self) -> Segment | None:
        return next((segment for file in self._listing(self._log)[-1:] for segment in self._read(file)), None)

    def _put_and_prune(self, folder: str, end_s: float, own: str, data: bytes, kept_s: float, kept_bytes: int) -> None:
        self._store.put(f"{folder}/{round(end_s * 1000):015d}-{len(data)}-{own}", data)
        total = 0
        for file in reversed(self._listing(folder)[:-1]):
            total += file.size
            if total > kept_bytes or file.end_s < end_s - kept_s:
                self._store.delete(file.key)

    def _read(self, file: _File) -> list[Segment]:
        return unpack(self._store.get(file.key), f"{self._store.url}: {file.key}", Segment)

    def _listing(self, folder: str) -> list[_File]:
        named = ((key, re.fullmatch(r".*/(\d+)-(\d+)-(\w+)", key)) for key in self._store.list(folder))
        return [_File(int(parts[1]) / 1000, key, int(parts[2]), parts[3]) for key, parts in named if parts]
