"""Fetches the data that was pinned for an update, through a cache that outlasts the leg."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from heapq import merge
from pathlib import Path

from tacl.bus.messages import new_id
from tacl.config.data import MAIN, SourceConfig
from tacl.config.model import ModelConfig
from tacl.errors import TaclError
from tacl.sources.excluding import fetch_without
from tacl.sources.pieces import source_of
from tacl.sources.protocol import Fetch, Fetched
from tacl.store import ModelStore
from tacl.store.records import Pinning

# A worker's cache takes at most this much, and at most this share of the room that its disk would have without it.
MOST_CACHED_BYTES, CACHED_SHARE = 100 * 10**9, 0.25
# The modification time of every cached file. If it differs, a trainer has written to the file through its link.
_UNTOUCHED_NS = 10**18


@cache
def _boot_id() -> str:
    """It changes when the machine restarts. Only Linux has one, so elsewhere it changes with the process."""
    file = Path("/proc/sys/kernel/random/boot_id")
    return file.read_text() if os.access(file, os.R_OK) else new_id()


class Cache:
    """Downloaded files, which are hard-linked into a leg's folder. The least recently used are removed first.

    Files are not synced to disk, so a power cut may leave wrong bytes in them. None is used after a restart.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_used = folder, False

    def keep(self, key: str, path: Path, write: Callable[[Path], None]) -> None:
        """Link the file cached under `key` to `path`. On a miss, call `write(path)` and cache the result."""
        kept, self._is_used = self._folder / hashlib.sha256(os.fsencode(_boot_id() + key)).hexdigest()[:32], True
        with suppress(OSError):
            if kept.stat().st_mtime_ns == _UNTOUCHED_NS:
                os.utime(kept, ns=(int(time.time() * 1e9), _UNTOUCHED_NS))
                os.link(kept, path)
                return
            kept.unlink()
        write(path)
        with suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            os.utime(path, ns=(int(time.time() * 1e9), _UNTOUCHED_NS))
            os.link(path, kept)

    def trim(self) -> None:
        with suppress(OSError):
            files = [(file.stat(), file.path) for file in os.scandir(self._folder)] if self._is_used else []
            size = sum(stat.st_size for stat, _ in files)
            most = min(MOST_CACHED_BYTES, CACHED_SHARE * (size + shutil.disk_usage(self._folder).free))
            for stat, path in sorted(files, key=lambda each: each[0].st_atime_ns):
                if size > most:
                    os.unlink(path)
                    size -= stat.st_size


def fetch_data(
    store: ModelStore, update: str, model: ModelConfig, into: Path, cache: Cache, *, is_shared: bool = False
) -> dict[str, Fetched]:
    """Fetch an update's pinned data, and return each source's files by the source's name.

    `is_shared`: other legs or ranks may fetch it too, and must get the same rows in the same order.
    """
    if (pinning := store.pinning(update)) is None:
        where = store.files.url(store.update_key(update))
        raise TaclError(f'{where} is missing; the worker and the scheduler must have the same "store"')
    listings = [listing for listing in (pinning.old, pinning.new) if listing]
    # The worker's own config says where the data is, so that a copy of a project trains on its own.
    sources = model.sources or ([SourceConfig(data=pinning.place)] if pinning.place else [])
    if listings and (unknown := {MAIN, *pinning.extents} - {source.name for source in sources}):
        raise TaclError(
            f'this worker\'s tacl.toml lacks the model\'s "{min(unknown)}"; give it the same "data" and "inputs"'
        )
    found = {}
    try:
        for source in sources:
            folder = into.absolute() / source.name.lower()
            found[source.name] = _fetch(store, pinning, source, folder, model.data_as == "urls", cache, is_shared)
    finally:
        cache.trim()
    return found


def _fetch(
    store: ModelStore, pinning: Pinning, source: SourceConfig, into: Path, urls: bool, cache: Cache, is_shared: bool
) -> Fetched:
    """Rows that a second fetch might give differently are copied to the store by the first leg, for the others."""
    key = f"{store.update_key(pinning.update)}/rows-{source.name.lower()}"
    if not (is_shared and store.files.has_file(f"{key}.json")):
        listings = [listing for listing in (pinning.old, pinning.new) if listing]
        own = (
            (each for each in store.pieces(listing.key) if source_of(each.path) == source.name) for listing in listings
        )
        extent = pinning.extents.get(source.name)
        fetch = Fetch(into, store, extent.since_s if extent else None, urls, cache.keep)
        pieces = merge(*own, key=lambda piece: piece.path)
        fetched = fetch_without(pinning.excluded, source, pieces, fetch) if listings else Fetched()
        if fetched.is_repeatable or not is_shared or not fetched.paths:
            return fetched
        store.files.upload(into, copy := f"{key}/{new_id()}")
        with suppress(FileExistsError):
            store.write(f"{key}.json", copy, exclusive=True)
            return fetched
        shutil.rmtree(into)
    store.files.download(store.read(f"{key}.json", str) or key, into)
    return Fetched(sorted(map(str, into.iterdir())))
