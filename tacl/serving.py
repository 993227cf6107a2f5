"""Lets a server load each new version of a model without a restart."""

import shutil
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Literal, NamedTuple, Self, TypeVar, get_args

import structlog

from tacl.core.backoff import backoff_s
from tacl.errors import TaclError
from tacl.store import Store
from tacl.store.records import Version, safe

log = structlog.get_logger()

T = TypeVar("T")
Stage = Literal["live", "canary"]


class LoadedVersion(NamedTuple, Generic[T]):
    version: int
    model: T


class Follower(Generic[T]):
    """Calls `load` with the folder of each version that goes live, on a background thread.

    If `load` fails, the files are damaged or the store cannot be reached, the previous version stays in use and the new
    one is tried again.
    With `stage="canary"` it loads the model's canary while there is one, and the live version otherwise.
    """

    def __init__(
        self, store: str | Path, model: str, load: Callable[[Path], T], *, every_s: float = 1.0, stage: Stage = "live"
    ) -> None:
        if stage not in get_args(Stage):
            raise TaclError(f'stage must be "live" or "canary", not {stage!r}; shadow servers follow "canary" too')
        self._stage = stage
        self._store, self._load, self._every_s = Store(str(store)).model(model), load, every_s
        self._loaded: LoadedVersion[T] | None = None
        # Versions are told apart by their folders, since a store that was restored may use a number again.
        self._version: Version | None = None
        self._last_record = ""
        self._scratch = tempfile.TemporaryDirectory(prefix="tacl-")
        self._lock, self._ready, self._closed = threading.Lock(), threading.Event(), threading.Event()
        self.refresh()  # Load at once, so that a wrong store or loader raises here.
        threading.Thread(target=self._follow, daemon=True).start()

    def get(self, wait_s: float = 0.0) -> LoadedVersion[T]:
        """The most recently loaded version. Call this once for each request, so that one version answers all of it."""
        if self._loaded is None:
            self._ready.wait(wait_s)
        if (loaded := self._loaded) is None:
            raise TaclError(f"{self._store.files.url('')} has no version yet")
        return loaded

    def refresh(self) -> bool:
        """Check the store now. Returns whether another version was loaded."""
        with self._lock:
            last, before = self._store.last(), self._version
            if last is None or last.id == self._last_record:
                return False
            number = (last.state.canary if self._stage == "canary" else None) or last.state.live
            if number is None:
                if self._stage == "canary":  # The first candidate was rejected, and there is nothing to go back to.
                    self._ready.clear()
                    self._loaded = self._version = None
                return False
            live, copies = self._store.version(number, last), Path(self._scratch.name)
            if before and live.folder == before.folder:
                self._last_record = last.id
                return False
            folder = self._store.fetch_version(live, copies / safe(live.folder))
            self._loaded = LoadedVersion(live.version, self._load(folder))
            self._version, self._last_record = live, last.id
            self._ready.set()
            # Keep the previous version's copy, since a request may still be reading its files.
            for copy in copies.iterdir():
                if copy.name not in (safe(live.folder), before and safe(before.folder)):
                    shutil.rmtree(copy)
            return True

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(self) -> None:
        failures = 0
        while not self._closed.wait(backoff_s(failures + 1, self._every_s, max(self._every_s, 30.0))):
            try:
                self.refresh()
                failures = 0
            except Exception as error:  # The loader is the user's code.
                failures += 1
                log.warning("version not loaded", model=self._store.name, error=repr(error))
