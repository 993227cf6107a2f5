"""Makes one pool's jobs match its rentals, on a thread of its own, for as long as this scheduler leads.

A rental is the scheduler's record that a worker should be up, and a job is what the engine runs for it. A rental's job
is started at most once, by the leader that granted the rental. A job without a rental is stopped. A rental whose job is
gone is ended, and the planner may then ask for another.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import NamedTuple, TypeVar

import structlog

from tacl.core.events import Event, RentalEnded, StartDelayed
from tacl.core.pools import Identity
from tacl.errors import TaclError
from tacl_daemon.engines.engine import Engine, EngineJob, one_line

CALLS_AT_ONCE = 16
# The time between two listings of a pool with no job, and the share of the time that listing may take.
IDLE_LISTING_S, LISTING_SHARE = 60.0, 0.1
# A job that is still there this long after a stop is stopped again.
STOP_AGAIN_S = 20.0

T = TypeVar("T")

log = structlog.get_logger()


class WantedWorker(NamedTuple):
    worker: str
    joined: bool
    # It has taken longer than the pool's starts usually do.
    overdue: bool = False


class Reconciler:
    """`report` appends an event to the log. `confirm` raises unless this scheduler still leads."""

    def __init__(
        self,
        engine: Engine,
        wanted: dict[str, WantedWorker],
        report: Callable[[Event], None],
        confirm: Callable[[], None],
    ) -> None:
        self.engine, self._report, self._confirm = engine, report, confirm
        # The key of this and the next collections is a rental's id. Other threads replace `_wanted` whole.
        self._wanted = wanted
        self._jobs: dict[str, EngineJob] = {}
        # When its start returned, or else when this leader first knew of it. No rental in here is started again.
        self._started_s = dict.fromkeys(wanted, time.monotonic())
        self._inherited = set(wanted)
        self._ended: set[str] = set()
        self._stopped_s: dict[str, float] = {}
        self._stop_errors: dict[str, str] = {}
        # The workers that a call is under way for.
        self._calling: set[str] = set()
        self._todo: deque[EngineJob | Identity] = deque()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._listed_s, self._pause_s, self._listing_error = -inf, 0.0, ""
        # A failed start may have left a job that no listing has shown yet.
        self._unsure, self._closed = True, False
        self._delay: StartDelayed | None = None
        # For other threads to read: the jobs that will soon be preempted, and any failure of the engine.
        self.preempting: list[EngineJob] = []
        self.problem = ""

    @property
    def has_nothing_to_stop(self) -> bool:
        """Whether no job is known or wanted. If jobs cannot be listed, it goes by the last listing."""
        return not (self._wanted or self._jobs or self._calling or (self._unsure and not self._listing_error))

    def want(self, wanted: dict[str, WantedWorker]) -> None:
        if wanted != self._wanted:
            self._wanted = wanted
            self._inbox.put(self._todo.clear)

    def close(self) -> None:
        """End the thread. The jobs keep running, and the next leader takes them over."""
        self._closed = True
        self._inbox.put(self._todo.clear)

    def run(self) -> None:
        while not self._closed:
            pause_s = max(self._pause_s, IDLE_LISTING_S * (self.has_nothing_to_stop and not self._listing_error))
            if (wait_s := self._listed_s + pause_s - time.monotonic()) <= 0:
                self._list_jobs()
                continue
            self._dispatch()
            with suppress(queue.Empty):
                self._inbox.get(timeout=min(wait_s, self._pause_s))()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get_nowait()()
            stop_error = next(iter(self._stop_errors.values()), "")
            self.problem = (self._listing_error and f"cannot list its jobs: {self._listing_error}") or stop_error

    def _list_jobs(self) -> None:
        began_s = time.monotonic()
        listed, error = self._try(self.engine.jobs)
        if listed is not None:
            # If we still lead after the listing, no listed job can be a later leader's.
            self._confirm()
            # Of two jobs for one rental, the one that is not gone counts.
            jobs = {job.rental: job for job in sorted(listed, key=lambda job: job.state != "gone")}
            self._jobs = {rental: job for rental, job in jobs.items() if job.state != "gone"}
            self._unsure = bool(self._calling)
            self._end_finished_rentals(jobs)
        if error and error != self._listing_error:
            log.error("cannot list a pool's jobs", pool=self.engine.name, error=error)
        self._listing_error, self._listed_s = error, time.monotonic()
        self._pause_s = max(self.engine.listing_pause_s, (self._listed_s - began_s) / LISTING_SHARE * (not error))
        self._watch_starts()
        self._drop_old_rentals()
        self._todo.clear()

    def _end_finished_rentals(self, jobs: dict[str, EngineJob]) -> None:
        """End the rentals whose jobs are over."""
        wanted = self._wanted
        self.preempting = [job for job in jobs.values() if job.state == "preempting"]
        for rental, (worker, joined, _) in wanted.items():
            if worker in self._calling:
                continue
            if (job := jobs.get(rental)) is None:
                if rental in self._started_s:
                    # An earlier leader may have died before it came to this start, which is no fault of the pool's.
                    blameless = joined or rental in self._inherited
                    self._end(rental, worker, "its job was removed before its worker joined", preempted=blameless)
                continue
            self._started_s.setdefault(rental, time.monotonic())
            if job.state in ("ended", "gone") or (job.state == "stuck" and not joined):
                words = "" if joined or job.state == "stuck" else self.engine.last_output(job)
                reason = ": ".join(filter(None, [job.reason, words]))
                self._end(rental, worker, reason, preempted=job.preempted and joined)

    def _watch_starts(self) -> None:
        """End the rentals whose workers have not joined by `start_timeout`, and report the oldest overdue start."""
        now_s, timeout_s, delay = time.monotonic(), self.engine.settings.start_timeout, None
        for rental, (worker, joined, overdue) in self._wanted.items():
            if joined or rental not in self._started_s or rental in self._ended:
                continue
            job = self._jobs.get(rental)
            reason = (job.reason if job else "") or "its worker has not joined"
            if job and job.state == "running":
                reason += ", but its worker has not joined"
            if now_s - self._started_s[rental] > timeout_s:
                self._end(rental, worker, f"{reason}; given up after {timeout_s:g} s")
            elif overdue and delay is None:
                delay = StartDelayed(worker, rental, one_line(reason))
        if delay and delay != self._delay:
            self._report(delay)
        self._delay = delay

    def _drop_old_rentals(self) -> None:
        wanted, jobs = self._wanted, self._jobs
        self._started_s = {rental: at_s for rental, at_s in self._started_s.items() if rental in wanted}
        self._ended &= wanted.keys()
        self._inherited &= wanted.keys()
        self._stopped_s = {rental: at_s for rental, at_s in self._stopped_s.items() if rental in jobs}
        self._stop_errors = {rental: error for rental, error in self._stop_errors.items() if rental in jobs}

    def _end(self, rental: str, worker: str, reason: str, *, preempted: bool = False) -> None:
        if rental not in self._ended:
            self._ended.add(rental)
            self._report(RentalEnded(worker, rental, preempted, "" if preempted else one_line(reason)))

    def _dispatch(self) -> None:
        if not self._todo and len(self._calling) < CALLS_AT_ONCE:
            self._todo.extend(self._differences())
        while self._todo and len(self._calling) < CALLS_AT_ONCE and not self._closed:
            if (item := self._todo.popleft()).worker in self._calling:
                continue
            self._calling.add(item.worker)
            call = self._stop if isinstance(item, EngineJob) else self._start
            threading.Thread(target=call, args=(item,), daemon=True).start()

    def _differences(self) -> list[EngineJob | Identity]:
        """The jobs to stop, first since that saves money, and the workers to start once no old job has their name."""
        wanted, own, stale_s = self._wanted, self.engine.settings, time.monotonic() - STOP_AGAIN_S
        surplus = [job for job in self._jobs.values() if job.rental not in wanted and job.state != "ending"]
        todo: list[EngineJob | Identity] = [job for job in surplus if self._stopped_s.get(job.rental, -inf) < stale_s]
        errors = {job.worker: self._stop_errors[job.rental] for job in surplus if job.rental in self._stop_errors}
        taken = {job.worker for job in todo}
        for rental, (worker, _, _) in wanted.items():
            if rental in self._started_s or rental in self._ended or worker in self._calling:
                continue
            # Without a listing, it could not stop what it started, or tell whether the name is free.
            if error := errors.get(worker) or self._listing_error:
                self._end(rental, worker, error)
            elif worker not in taken:
                todo.append(Identity(worker, rental, own.device, own.leave_after))
        return todo

    # These two run on threads of their own, and pass their results to the reconciler's thread.

    def _start(self, identity: Identity) -> None:
        self._inbox.put(partial(self._on_started, identity, *self._try(partial(self.engine.start, identity))))

    def _stop(self, job: EngineJob) -> None:
        self._inbox.put(partial(self._on_stopped, job, self._try(partial(self.engine.stop, job))[1]))

    def _on_started(self, identity: Identity, job: EngineJob | None, error: str) -> None:
        self._calling.remove(identity.worker)
        self._started_s[identity.rental] = time.monotonic()
        if job:
            self._jobs[job.rental] = job
            log.info("worker asked for", pool=self.engine.name, worker=job.worker, job=job.id)
        else:
            self._unsure = True
            self._end(identity.rental, identity.worker, error)

    def _on_stopped(self, job: EngineJob, error: str) -> None:
        self._calling.remove(job.worker)
        self._stopped_s[job.rental] = time.monotonic()
        if error:
            self._stop_errors[job.rental] = f"cannot stop {job.worker}: {error}"
            log.error("cannot stop a worker", pool=self.engine.name, worker=job.worker, error=error)
        else:
            self._stop_errors.pop(job.rental, None)
            log.info("worker given back", pool=self.engine.name, worker=job.worker, job=job.id)

    def _try(self, call: Callable[[], T]) -> tuple[T | None, str]:
        """Return the call's result, or its error as text. No engine error may make the scheduler give up its lease."""
        try:
            return call(), ""
        except (TaclError, OSError) as error:
            return None, one_line(str(error)) or type(error).__name__
        except Exception as bug:
            log.exception("internal error", pool=self.engine.name)
            return None, one_line(repr(bug))
