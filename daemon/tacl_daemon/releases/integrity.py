"""Notices when the files of a model's live version, or of its newest candidate, are deleted or changed."""

import time
from typing import Literal

from tacl.store import ModelStore
from tacl.store.checksums import Checksums, by_path, difference_in_sizes
from tacl.store.files import Folder, Stat
from tacl.store.model import Damaged
from tacl.store.records import Version, VersionState

# A store on S3 is checked only this often, since each request costs money.
REMOTE_S = 60.0


class IntegrityCheck:
    """Compares the files' sizes and stamps on each call, and reads their content only if a stamp has changed."""

    def __init__(self, store: ModelStore, which: Literal["live", "candidate"] = "live") -> None:
        self._store, self._which = store, which
        self._version: Version | None = None
        self._checksums: Checksums | None = None
        self._last_record, self._next_s = "", 0.0
        self._stats: dict[str, Stat] | None = None
        self._damage: str | None = None

    def require_intact(self) -> None:
        """Raise Damaged, until the files are restored or another version takes this one's place."""
        store, last = self._store, self._store.last()
        state = last.state if last else VersionState()
        number = state.live if self._which == "live" else max(state.waiting, default=None)
        if last is None or number is None:
            return
        if last.id != self._last_record and (version := store.version(number, last)) != self._version:
            self._checksums = store.checksums(version)
            self._version, self._stats, self._next_s = version, None, 0.0
        self._last_record = last.id
        if self._version and time.monotonic() >= self._next_s:
            self._look(self._version)
            self._next_s = time.monotonic() + REMOTE_S * (not isinstance(store.files, Folder) and not self._damage)
        if self._damage:
            raise Damaged(self._damage)

    def _look(self, version: Version) -> None:
        store, checksums = self._store, self._checksums
        stats = store.files.stats(version.folder, by_path(checksums))
        if stats == self._stats:
            return
        try:
            store.refuse(version, difference_in_sizes(checksums, stats))
            if any(stats[name].stamp != checksum.stamp for name, checksum in by_path(checksums).items()):
                store.check_version(version)
            self._damage = None
        except Damaged as damage:
            self._damage = str(damage)
        self._stats = stats
