"""File change events from inotify, with one descriptor and one thread for all the models of a process."""

import os
import sys
import threading
from contextlib import suppress
from typing import Any

import structlog

from tacl.sources.protocol import FileEvent, Listener

log = structlog.get_logger()

# A burst of writes is read in one go.
GATHER_MS, LINGER_MS = 20, 1000


class FolderEvents:
    """`listen` returns False on systems other than Linux, and when the kernel's limit on watches is reached."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inotify: Any = None
        # By the kernel's number for a folder, and then by owner. Several models may share a folder.
        self._listeners: dict[int, dict[object, Listener]] = {}
        self._watches: dict[object, set[int]] = {}
        self._has_warned = False

    def listen(self, folder: str, owner: object, listener: Listener) -> bool:
        """Report changes in the folder, but not in its subfolders. This replaces the owner's earlier listener."""
        if sys.platform != "linux":
            return False
        from inotify_simple import INotify, flags

        changes = flags.CREATE | flags.MODIFY | flags.CLOSE_WRITE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
        try:
            with self._lock:
                if self._inotify is None:
                    self._inotify = INotify()
                    threading.Thread(target=self._read, args=(self._inotify,), daemon=True, name="inotify").start()
                inotify = self._inotify
            watch = inotify.add_watch(folder, changes | flags.MOVE_SELF | flags.DELETE_SELF | flags.ONLYDIR)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        except OSError as error:
            if not self._has_warned:
                log.warning("polling, as notifications cannot be had", folder=folder, error=str(error))
            self._has_warned = True
            return False
        with self._lock:
            self._listeners.setdefault(watch, {})[owner] = listener
            self._watches.setdefault(owner, set()).add(watch)
        return True

    def forget(self, owner: object) -> None:
        with self._lock:
            for watch in self._watches.pop(owner, ()):
                del self._listeners[watch][owner]
                if not self._listeners[watch]:
                    del self._listeners[watch]
                    with suppress(OSError):
                        self._inotify.rm_watch(watch)

    def close(self) -> None:
        """Drop all listeners. The reading thread then ends, and closes the descriptor."""
        with self._lock:
            self._inotify, self._listeners, self._watches = None, {}, {}

    def _read(self, inotify: Any) -> None:
        with inotify:
            while self._inotify is inotify:
                for notice in inotify.read(LINGER_MS, GATHER_MS):
                    self._pass_on(notice.wd, notice.mask, os.fsdecode(notice.name))

    def _pass_on(self, watch: int, mask: int, name: str) -> None:
        from inotify_simple import flags

        with self._lock:
            groups = self._listeners.values() if mask & flags.Q_OVERFLOW else [self._listeners.get(watch, {})]
            listeners = [listener for group in groups for listener in group.values()]
            if mask & flags.IGNORED:
                for owner in self._listeners.pop(watch, ()):
                    self._watches[owner].discard(watch)
        events: dict[int, FileEvent] = {flags.MODIFY: "written", flags.CLOSE_WRITE: "closed", flags.MOVED_TO: "renamed"}
        for listener in listeners:
            listener(name, bool(mask & flags.ISDIR), events.get(mask))
