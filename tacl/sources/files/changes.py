"""Finds changes among files: from the kernel's notifications where there are any, and always by scanning."""

import posixpath
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from tacl.errors import TaclError
from tacl.sources.files.reader import SETTLE_S
from tacl.sources.protocol import CatalogContext, FileEvent, PollPauses

if TYPE_CHECKING:
    from tacl.sources.files.catalog import FileCatalog

# The largest share of the time for scans: where they only double-check notifications, and where there are none.
CHECKING_SHARE, POLLING_SHARE = 0.005, 0.1
# The least pause between scans: with notifications, of a folder without them, and of a URL.
CHECK_S, FOLDER_POLL_S, URL_POLL_S = 5.0, 2.0, 10.0
# If more notifications than this are waiting, the rest are dropped and a full scan is made.
MOST_NOTED = 100_000


class ChangeFeed:
    """Tells a catalog of changes. Notifications come on another thread, which queues them and wakes the owner."""

    def __init__(self, catalog: "FileCatalog", context: CatalogContext) -> None:
        self._catalog, self._notifier, self._wake = catalog, context.notifier, context.wake
        self._root = catalog.tree.prefix
        self._lock = threading.Lock()
        # The queued notifications by path, and the folders that need a scan. A folder's path ends in "/".
        self._noted: dict[str, FileEvent | None] = {}
        self._folders: dict[str, None] = {}
        self._scan: Iterator[None] | None = None
        self._is_full, self._spent_s, self._next_s, self._pace = True, 0.0, 0.0, PollPauses()
        # Whether the kernel tells of changes in every folder that the last scan has met.
        self.is_notified = False
        # Why the last scan failed, if it did.
        self.error = ""

    @property
    def due_s(self) -> float:
        return 0.0 if self.is_scanning else self._next_s

    @property
    def is_scanning(self) -> bool:
        return bool(self._scan or self._folders)

    def step(self, now_s: float, pace: PollPauses) -> None:
        """Pass the queued notifications to the catalog, and do a slice of any scan that is due."""
        self._pace = pace
        self._apply_notifications(now_s)
        try:
            self._continue_scan(now_s)
        except (OSError, TaclError) as error:
            self.error = f"cannot scan {self._catalog.config.shown}: {error}"
            self._next_s = now_s + self._pause_s()

    def scan_now(self) -> None:
        self._folders[self._root] = None

    def close(self) -> None:
        if self._notifier:
            self._notifier.forget(self)

    def _continue_scan(self, now_s: float) -> None:
        if self._scan is None and (self._folders or now_s >= self._next_s):
            self._is_full = now_s >= self._next_s or self._root in self._folders or bool(self.error)
            self._spent_s = 0.0
            if self._is_full:
                self._folders.clear()
                tree = self._catalog.locate()
                self.is_notified = self._notifier is not None and tree.sees_all_writes and tree.exists()
            self._scan = self._catalog.scan(self._root if self._is_full else self._folders.popitem()[0], self._listen)
        if self._scan is not None:
            scan, self._scan = self._scan, None  # A scan that raises is not continued.
            clock = time.thread_time if self.is_notified else time.monotonic
            began_s = clock()
            try:
                self._scan = scan if next(scan, True) is None else None
                self.error = self.error if self._scan else ""
            finally:
                self._spent_s += clock() - began_s
                if self._is_full:
                    self._next_s = now_s + self._pause_s()

    def _pause_s(self) -> float:
        catalog = self._catalog
        if self.is_notified and not self.error:
            return max(CHECK_S, self._pace.notified_s, self._spent_s / CHECKING_SHARE)
        usual_s = FOLDER_POLL_S if catalog.tree.is_local else URL_POLL_S
        poll_s = catalog.config.poll
        return max(usual_s, self._pace.polling_s, self._spent_s / POLLING_SHARE) if poll_s is None else poll_s

    def _listen(self, folder: str) -> None:
        """A scan calls this before it lists a folder, so that no change falls between the two."""
        if self.is_notified and self._notifier:
            self.is_notified = self._notifier.listen(self._catalog.tree.url(folder), self, partial(self._note, folder))

    def _note(self, folder: str, name: str, is_folder: bool, event: FileEvent | None) -> None:
        with self._lock:
            is_first = not self._noted
            if len(self._noted) >= MOST_NOTED:
                self._noted[self._root] = None
            else:
                self._noted[folder + name + "/" * (is_folder and bool(name))] = event
        if is_first:
            self._wake()

    def _apply_notifications(self, now_s: float) -> None:
        with self._lock:
            noted, self._noted = self._noted, {}
        catalog, tree, settle_s = self._catalog, self._catalog.tree, self._catalog.config.settle
        due_s = now_s + min(SETTLE_S if settle_s is None else settle_s, SETTLE_S)
        for path, event in noted.items():
            if path == self._root or path.endswith(("_delta_log/", ".hoodie/", ".metadata.json")):
                self.scan_now()
            elif path.endswith("/"):
                if tree.wants(path[:-1], folder=True):
                    self._folders[path] = None
            elif posixpath.basename(path) == catalog.config.marker:
                catalog.touch_waiting()
            elif tree.wants(path):
                catalog.touch([path], due_s, event)
