"""The project behind the HTTP API. It is read from Redis and the store, so a standby answers as the leader does."""

import threading
from collections.abc import Callable

from tacl.actions.context import Caller, Context
from tacl.bus import Bus
from tacl.config import Config
from tacl.store import Store
from tacl.views.history.reader import CopyOfLeader, Reader


class Backend:
    """What all calls share. `config` gives the scheduler's present config."""

    def __init__(self, config: Callable[[], Config], bus: Bus) -> None:
        self.config, self.bus, self.store = config, bus, Store(config().store)
        self.copy_of_leader: CopyOfLeader = lambda: None
        # It is loaded once, and then follows the log. One call at a time may use it.
        self.reader: Reader | None = None
        self.reader_lock = threading.Lock()


class CallContext(Context):
    """The context of one call. Whoever runs a step of its action calls `end_step` afterwards, on the same thread."""

    is_remote = True

    def __init__(self, backend: Backend, caller: Caller) -> None:
        super().__init__(backend.config(), backend.bus, caller)
        self.store, self._backend, self._has_lock = backend.store, backend, False

    def history(self) -> Reader:
        backend = self._backend
        if self._has_lock and backend.reader:
            return backend.reader
        self._has_lock = self._has_lock or backend.reader_lock.acquire()
        # A reader that fails halfway through the log is not used again.
        reader, backend.reader = backend.reader, None
        if reader:
            reader.catch_up()
        backend.reader = reader or Reader(self.config, backend.bus, backend.copy_of_leader)
        return backend.reader

    def require_own_pool(self) -> None:
        """The scheduler has checked that as it started."""

    def end_step(self) -> None:
        if self._has_lock:
            self._has_lock = False
            self._backend.reader_lock.release()
