"""A leg's downloads and uploads. They run in the background, and are retried while the store does not answer."""

import errno
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

import structlog

from tacl.core.backoff import backoff_s
from tacl.core.events import LegEnd
from tacl.errors import TaclError

T = TypeVar("T")

# How long a store that does not answer is retried: for inputs, and for results that took training to get.
FETCH_TIMEOUT_S, SAVE_TIMEOUT_S = 30.0, 900.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 15.0
# Errors that a retry will not cure.
_PERMANENT = {
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EACCES,
    errno.EPERM,
    errno.ENOENT,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EFBIG,
    errno.ELOOP,
    errno.ENAMETOOLONG,
}

log = structlog.get_logger()


class EarlyEnd(Exception):
    """Ends a leg's work with a result other than "finished". `status` is the exit status of a command that failed."""

    def __init__(self, result: LegEnd, cause: str = "", status: int = 0) -> None:
        self.result, self.cause, self.status = result, cause, status


class JobQueue:
    """Runs jobs in order on one daemon thread.

    A call to the store cannot be interrupted, and a ThreadPoolExecutor would keep the process alive until it returns.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        self._jobs.put((job, future := Future[T]()))
        return future

    def close(self) -> None:
        """End the thread after the jobs that are queued. It does not wait for them."""
        self._jobs.put(None)

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)


class Transfers(JobQueue):
    """One leg's calls to the store and the sources. All waiting ends as soon as `killed` is done."""

    def __init__(self, worker: str, model: str, killed: Future[None]) -> None:
        super().__init__()
        self._worker, self._model, self._killed = worker, model, killed

    def run(self, what: str, job: Callable[[], T], timeout_s: float = FETCH_TIMEOUT_S) -> T:
        """Queue the job with retries, and wait for its result. Raises EarlyEnd if the leg is killed first."""
        future: Future[Any] = self.submit(lambda: self.retry(what, job, timeout_s))
        wait([future, self._killed], return_when=FIRST_COMPLETED)
        if not future.done():
            raise EarlyEnd("interrupted")
        result: T = future.result()
        return result

    def retry(self, what: str, job: Callable[[], T], timeout_s: float) -> T:
        """Call the job in this thread until it raises no OSError. `what` completes "could not ..." in the error."""
        give_up_s, failures = time.monotonic() + timeout_s, 0
        while True:
            try:
                return job()
            except OSError as error:
                failures += 1
                pause_s = backoff_s(failures, FIRST_PAUSE_S, LONGEST_PAUSE_S)
                is_permanent = error.errno in _PERMANENT or isinstance(error, FileNotFoundError | PermissionError)
                if is_permanent or time.monotonic() > give_up_s or wait([self._killed], pause_s).done:
                    raise TaclError(f"worker {self._worker} could not {what}: {error}") from None
                if failures == 1:
                    log.warning(f"cannot {what}; trying again", model=self._model, why=str(error))

    def flush(self) -> None:
        """Wait until every queued job has run, or the leg is killed."""
        wait([self.submit(lambda: None), self._killed], return_when=FIRST_COMPLETED)
