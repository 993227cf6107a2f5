"""Learns of changes in a source: from the kernel where it tells, and by scanning, always."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import structlog
from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver

from tacl.sources.reader import SETTLE_S, Event
from tacl.system import remote
from tacl_daemon.watcher.catalogue.catalog import Catalog

log = structlog.get_logger()

# Scans take at most this share of the time: with notifications, which they only check, and without.
CHECKING_SHARE, POLLING_SHARE = 0.005, 0.1
# The least pause between scans: with notifications, of a folder without them, and of a URL.
CHECK_S, FOLDER_POLL_S, URL_POLL_S = 5.0, 2.0, 10.0
# The kernel's queue holds about this many notifications, so after such a burst some may be lost.
BURST = 10_000

_EVENTS: dict[type[events.FileSystemEvent], Event | None] = {
    events.FileCreatedEvent: None,
    # Only Linux goes on to tell when the writer closes the file.
    events.FileModifiedEvent: "written" if sys.platform == "linux" else None,
    events.FileClosedEvent: "closed",
    events.FileMovedEvent: "renamed",
    events.FileDeletedEvent: None,
    events.DirCreatedEvent: None,
    events.DirMovedEvent: None,
    events.DirDeletedEvent: None,
}


class Changes(events.FileSystemEventHandler):
    """Feeds a catalog. Notifications come on a thread of their own, which only notes them and calls `wake`."""

    def __init__(self, catalog: Catalog, wake: Callable[[], None]) -> None:
        self._catalog, self._wake = catalog, wake
        self._lock = threading.Lock()
        self._noted: dict[tuple[str, bool], Event | None] = {}
        self._burst, self._noted_s = 0, 0.0
        self._observer: BaseObserver | None = None
        self._watched: tuple[str, int] | None = None
        self._folders: deque[str] = deque()
        self._scan: Iterator[None] | None = None
        self._is_full, self._spent_s, self._next_s = True, 0.0, 0.0
        self._check_s = CHECK_S
        # Why the last scan failed, if it did.
        self.error = ""

    @property
    def is_notified(self) -> bool:
        return self._observer is not None

    @property
    def due_s(self) -> float:
        return 0.0 if self._scan or self._folders else self._next_s

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        if type(event) not in _EVENTS:
            return
        with self._lock:
            self._burst += 1
            if len(self._noted) < BURST * 10:
                self._noted[os.fsdecode(event.src_path), event.is_directory] = _EVENTS[type(event)]
                if event.dest_path:
                    self._noted[os.fsdecode(event.dest_path), event.is_directory] = "renamed"
        self._wake()

    def step(self, now_s: float, quiet_s: float) -> None:
        """Pass on what was noted, and do a slice of any scan that is due. Checks are at least `quiet_s` apart."""
        self._check_s = max(CHECK_S, quiet_s)
        self._pass_on(now_s)
        try:
            self._scan_on(now_s)
        except OSError as error:
            self.error = f"cannot scan {remote.shown(self._catalog.source.place)}: {error}"
            self._next_s = now_s + self._pause_s()

    def _scan_on(self, now_s: float) -> None:
        if self._scan is None and (self._folders or now_s >= self._next_s):
            self._is_full, self._spent_s = now_s >= self._next_s, 0.0
            if self._is_full:
                self._folders.clear()
                self._catalog.locate()
                self._listen()
            self._scan = self._catalog.scan("" if self._is_full else self._folders.popleft())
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

    def scan_now(self) -> None:
        self._next_s = 0.0

    def close(self) -> None:
        if self._observer:
            self._observer.stop()
        self._observer = self._watched = None

    def _pause_s(self) -> float:
        catalog = self._catalog
        if self.is_notified:
            return max(self._check_s, self._spent_s / CHECKING_SHARE)
        usual_s = max(FOLDER_POLL_S if catalog.source.is_local else URL_POLL_S, self._spent_s / POLLING_SHARE)
        return usual_s if catalog.model.poll is None else catalog.model.poll

    def _pass_on(self, now_s: float) -> None:
        with self._lock:
            noted, self._noted = self._noted, {}
            if noted:
                self._noted_s = now_s
            elif self._scan is None and now_s - self._noted_s > SETTLE_S:
                if self._burst > BURST:
                    self.scan_now()
                self._burst = 0
        catalog, source = self._catalog, self._catalog.source
        due_s = now_s + min(SETTLE_S if catalog.model.settle is None else catalog.model.settle, SETTLE_S)
        for (name, is_folder), event in noted.items():
            path = name.removeprefix(source.root + "/")
            if path == name:
                self.scan_now()  # The root itself went away.
            elif is_folder and source.wants(path, folder=True):
                self._folders.append(path)
            elif os.path.basename(path) == catalog.model.marker:
                catalog.touch_waiting()
            elif not is_folder and source.wants(path):
                catalog.touch([path], due_s, event)

    def _listen(self) -> None:
        source = self._catalog.source
        try:
            place = (source.root, os.stat(source.root).st_ino) if source.is_near else None
        except OSError:
            place = None
        if place == self._watched and (self._observer is None or all(e.is_alive() for e in self._observer.emitters)):
            return
        self.close()
        self._watched = place
        if place:
            observer = Observer()
            try:
                observer.schedule(self, source.root, recursive=not source.is_flat, event_filter=list(_EVENTS))
                observer.start()
            except OSError as error:
                observer.stop()
                log.warning("polling, as notifications cannot be had", folder=source.root, error=str(error))
            else:
                self._observer = observer
