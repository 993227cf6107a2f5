"""Learns of changes in a source: from the kernel where it tells, and by scanning, always."""

import posixpath
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from tacl.sources.reader import SETTLE_S, Event
from tacl.system import remote
from tacl_daemon.watcher.catalogue.catalog import Catalog
from tacl_daemon.watcher.notifications import Notifications

# Scans take at most this share of the time: with notifications, which they only check, and without.
CHECKING_SHARE, POLLING_SHARE = 0.005, 0.1
# The least pause between scans: with notifications, of a folder without them, and of a URL.
CHECK_S, FOLDER_POLL_S, URL_POLL_S = 5.0, 2.0, 10.0
# With more changes than this waiting to be passed on, a scan finds the rest.
MOST_NOTED = 100_000


class Changes:
    """Feeds a catalog. Notifications come on another thread, which only notes them and calls `wake`."""

    def __init__(self, catalog: Catalog, notifications: Notifications, wake: Callable[[], None]) -> None:
        self._catalog, self._notifications, self._wake = catalog, notifications, wake
        self._lock = threading.Lock()
        self._noted: dict[tuple[str, bool], Event | None] = {}
        self._folders: dict[str, None] = {}
        self._scan: Iterator[None] | None = None
        self._is_full, self._spent_s, self._next_s = True, 0.0, 0.0
        self._polling_s, self._quiet_s = 0.0, 0.0
        # Whether the kernel tells of changes in every folder that the last scan has met.
        self.is_notified = False
        # Why the last scan failed, if it did.
        self.error = ""

    @property
    def due_s(self) -> float:
        return 0.0 if self._scan or self._folders else self._next_s

    def step(self, now_s: float, polling_s: float, quiet_s: float) -> None:
        """Pass on what was noted, and do a slice of any scan that is due.

        Scans are at least `polling_s` apart, or `quiet_s` if they only check on notifications.
        """
        self._polling_s, self._quiet_s = polling_s, quiet_s
        self._pass_on(now_s)
        try:
            self._scan_on(now_s)
        except OSError as error:
            self.error = f"cannot scan {remote.shown(self._catalog.source.place)}: {error}"
            self._next_s = now_s + self._pause_s()

    def scan_now(self) -> None:
        self._folders[""] = None

    def close(self) -> None:
        self._notifications.forget(self)

    def _scan_on(self, now_s: float) -> None:
        if self._scan is None and (self._folders or now_s >= self._next_s):
            self._is_full, self._spent_s = now_s >= self._next_s or "" in self._folders, 0.0
            if self._is_full:
                self._folders.clear()
                self._catalog.locate()
                self.is_notified = self._catalog.source.is_near and self._catalog.source.exists()
            self._scan = self._catalog.scan("" if self._is_full else self._folders.popitem()[0], self._listen)
        if self._scan is not None:
            scan, self._scan = self._scan, None  # One that fails is not taken up again.
            clock = time.thread_time if self.is_notified else time.monotonic
            began_s = clock()
            try:
                self._scan, self.error = scan if next(scan, True) is None else None, ""
            finally:
                self._spent_s += clock() - began_s
                if self._is_full:
                    self._next_s = now_s + self._pause_s()

    def _pause_s(self) -> float:
        catalog = self._catalog
        if self.is_notified:
            return max(CHECK_S, self._quiet_s, self._spent_s / CHECKING_SHARE)
        usual_s = FOLDER_POLL_S if catalog.source.is_local else URL_POLL_S
        poll_s = catalog.model.poll
        return max(usual_s, self._polling_s, self._spent_s / POLLING_SHARE) if poll_s is None else poll_s

    def _listen(self, folder: str) -> None:
        """A scan calls this before it lists a folder, so that no change falls between the two."""
        if self.is_notified:
            url = self._catalog.source.url(folder)
            self.is_notified = self._notifications.listen(url, self, partial(self._note, folder))

    def _note(self, folder: str, name: str, is_folder: bool, event: Event | None) -> None:
        with self._lock:
            is_first = not self._noted
            if len(self._noted) >= MOST_NOTED:
                self._noted["", True] = None
            else:
                self._noted[(posixpath.join(folder, name), is_folder) if name else (folder, True)] = event
        if is_first:
            self._wake()

    def _pass_on(self, now_s: float) -> None:
        with self._lock:
            noted, self._noted = self._noted, {}
        catalog, source = self._catalog, self._catalog.source
        due_s = now_s + min(SETTLE_S if catalog.model.settle is None else catalog.model.settle, SETTLE_S)
        for (path, is_folder), event in noted.items():
            if is_folder and (not path or source.wants(path, folder=True)):
                self._folders[path] = None
            elif posixpath.basename(path) == catalog.model.marker:
                catalog.touch_waiting()
            elif not is_folder and source.wants(path):
                catalog.touch([path], due_s, event)
