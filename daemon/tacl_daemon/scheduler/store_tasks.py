"""Runs the state machine's tasks in the store on a thread pool: one at a time for each model, retried until done."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import structlog

from tacl.bus import Bus
from tacl.config import Config
from tacl.core.backoff import backoff_s
from tacl.core.events import Concluded, Event, PinDelayed
from tacl.core.instructions import Discard, Measure, Pin, Publish
from tacl.errors import TaclError
from tacl.store import Store
from tacl.store.files import StoreLost
from tacl_daemon.releases import Releases
from tacl_daemon.releases.chains import NoUpstreamYet

THREADS = 8
# If models have waited this long and no thread has come free, those are stuck, as on a dead mount, and more start.
STALL_S = 5.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0
# An update that waits for the first version of its upstream looks for that this often.
UPSTREAM_PAUSE_S = 1.5

Task = Measure | Pin | Publish | Discard
Job = Callable[[], None]
log = structlog.get_logger()


class StoreTasks:
    """It lasts as long as the process, so jobs under a new lease queue behind those still running from the last."""

    def __init__(self, config: Config, bus: Bus | None = None) -> None:
        self.releases = Releases(config, bus)
        self._pool = ThreadPoolExecutor(THREADS, "store")
        self._lock = threading.Lock()
        # A model is here while it has a job under way, with the jobs behind that one.
        self._backlog: dict[str, deque[Job]] = {}
        self._waiting: deque[str] = deque()
        self._moved_s = 0.0
        # What keeps failing: by model, and by whether it is housekeeping or an update's task.
        self._errors: dict[tuple[str, str], Exception] = {}
        self._closed = False

    def carry_out(self, task: Task, answer: Callable[[Event], None], over: threading.Event) -> None:
        """Queue the task, whose result goes to `answer`. Retries end once `over` is set: the next leader asks again."""
        self._queue(task.model, partial(self._try, task, answer, over, 0))

    def maintain(self, model: str, open_updates: set[str], over: threading.Event) -> None:
        """Queue housekeeping, unless the model has a job under way, which could pin an update not in `open_updates`."""

        def job() -> None:
            if not over.is_set():
                with self._noting_errors(model, "housekeeping"):
                    self.releases.maintain(model, open_updates)

        self._replace_stuck_threads()
        if model not in self._backlog:
            self._queue(model, job)

    def errors(self) -> dict[str, str]:
        """For each model whose work in the store fails now, why."""
        return {model: str(error) for (model, _), error in self._errors.copy().items()}

    def has_lost_all(self, config: Config) -> bool:
        """Whether every history has vanished or gone back, as when the store is not mounted. It may read the store."""
        lost = {model for (model, _), error in self._errors.copy().items() if isinstance(error, StoreLost)}
        store, models = Store(config.store), config.models.keys()
        return bool(lost & models) and not any(store.model(name).last() for name in models - lost)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        self.releases.close()

    def _try(self, task: Task, answer: Callable[[Event], None], over: threading.Event, failures: int) -> None:
        if over.is_set():
            self._errors.pop((task.model, "task"), None)
            return
        if isinstance(task, Discard):
            with self._noting_errors(task.model, "discard"):
                self.releases.discard(task)
            self._errors.pop((task.model, "discard"), None)  # Housekeeping finds any leftovers.
            return
        with self._noting_errors(task.model, "task"):
            try:
                answer(self._answer(task))
            except NoUpstreamYet:
                if not failures:  # It need not hold its worker until the scheduler finds the pin slow.
                    answer(PinDelayed(task.update))
                self._queue_later(UPSTREAM_PAUSE_S, task.model, partial(self._try, task, answer, over, 1))
            except TaclError as error:
                answer(Concluded(task.update, "failed", reason=str(error)))
            except Exception:
                pause_s = backoff_s(failures + 1, FIRST_PAUSE_S, LONGEST_PAUSE_S)
                self._queue_later(pause_s, task.model, partial(self._try, task, answer, over, failures + 1))
                raise

    def _queue_later(self, pause_s: float, model: str, job: Job) -> None:
        timer = threading.Timer(pause_s, self._queue, (model, job))
        timer.daemon = True
        timer.start()

    def _answer(self, task: Measure | Pin | Publish) -> Event:
        if isinstance(task, Measure):
            return self.releases.measure(task)
        return self.releases.pin(task) if isinstance(task, Pin) else self.releases.publish(task)

    @contextmanager
    def _noting_errors(self, model: str, kind: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if str(self._errors.get((model, kind))) != str(error):
                expected = isinstance(error, OSError | TaclError)
                log.error("store trouble; will try again", model=model, error=str(error), exc_info=not expected)
            self._errors[model, kind] = error.with_traceback(None)
        else:
            self._errors.pop((model, kind), None)

    def _queue(self, model: str, job: Job) -> None:
        with self._lock:
            if model in self._backlog:
                self._backlog[model].append(job)
            elif not self._closed:
                self._backlog[model] = deque([job])
                if not self._waiting:
                    self._moved_s = time.monotonic()
                self._waiting.append(model)
                self._pool.submit(self._work)

    def _replace_stuck_threads(self) -> None:
        with self._lock:
            if self._waiting and not self._closed and time.monotonic() > self._moved_s + STALL_S:
                self._pool.shutdown(wait=False, cancel_futures=True)
                self._pool, self._moved_s = ThreadPoolExecutor(THREADS, "store"), time.monotonic()
                for _ in self._waiting:
                    self._pool.submit(self._work)

    def _work(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            model, self._moved_s = self._waiting.popleft(), time.monotonic()
        while True:
            with self._lock:
                if not self._backlog[model]:
                    del self._backlog[model]
                    return
                job = self._backlog[model].popleft()
            job()
