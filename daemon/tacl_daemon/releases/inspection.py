"""Notices when the files of a model's live version are deleted or changed."""

import time

from tacl.store import ModelStore
from tacl.store.checksums import Checksums, by_path, difference_in_sizes
from tacl.store.files import Folder, Stat
from tacl.store.model import Damaged
from tacl.store.records import Version

# A bucket is listed this seldom, since each request costs.
REMOTE_S = 60.0


class Inspection:
    """Compares sizes and stamps at each look, and reads the files only if one was written after it was stored."""

    def __init__(self, store: ModelStore) -> None:
        self._store = store
        self._live: Version | None = None
        self._checksums: Checksums | None = None
        self._live_record, self._next_s = "", 0.0
        self._stats: dict[str, Stat] | None = None
        self._damage: str | None = None

    def require_whole(self) -> None:
        """Raises Damaged, until the files are put back or another version is live."""
        store, last = self._store, self._store.last()
        if last is None or last.standing.live is None:
            return
        if last.id != self._live_record and (live := store.version(last.standing.live, last)) != self._live:
            self._checksums = store.checksums(live)
            self._live, self._stats, self._next_s = live, None, 0.0
        self._live_record = last.id
        if self._live and time.monotonic() >= self._next_s:
            self._look(self._live)
            self._next_s = time.monotonic() + REMOTE_S * (not isinstance(store.files, Folder) and not self._damage)
        if self._damage:
            raise Damaged(self._damage)

    def _look(self, live: Version) -> None:
        store, checksums = self._store, self._checksums
        stats = store.files.stats(live.folder, by_path(checksums))
        if stats == self._stats:
            return
        try:
            store.refuse(live, difference_in_sizes(checksums, stats))
            if any(stats[name].stamp != checksum.stamp for name, checksum in by_path(checksums).items()):
                store.check_version(live)
            self._damage = None
        except Damaged as damage:
            self._damage = str(damage)
        self._stats = stats
