"""A few threads that run any number of recurring jobs, each when it is due or woken."""

import threading
import time
from collections import deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count

from tacl.core.domain import NEVER

THREADS, MOST_THREADS = 4, 64
# If jobs have waited this long and no thread has come free, the threads are stuck, as on a dead mount, and more start.
STALL_S = 3.0
SHORTEST_SLEEP_S, LONGEST_SLEEP_S = 0.005, 1.0

# A job does one step, and returns the seconds until its next. With NEVER, it waits until it is woken.
Job = Callable[[], float]


class JobPool:
    """A job never runs on two threads at once. `run_until` hands out the jobs that are due, on its caller's thread."""

    def __init__(self) -> None:
        self._changed, self._work = threading.Condition(), threading.Condition()
        self._due_s: dict[Job, float] = {}
        # A heap of due times. It may hold stale entries for jobs that have since been woken earlier.
        self._timers: list[tuple[float, int, Job]] = []
        self._order = count()
        self._ready: deque[Job] = deque()
        # The jobs that are ready or running, with the time at which each was handed out.
        self._out_s: dict[Job, float] = {}
        self._is_changed = self._is_closed = False
        self._threads, self._moved_s = 0, 0.0

    def wake(self, job: Job, after_s: float = 0.0) -> None:
        """Make the job run within `after_s` seconds. Any thread may call this."""
        with self._changed:
            if (due_s := time.monotonic() + after_s) < self._due_s.get(job, NEVER):
                self._due_s[job] = due_s
                self._set_timer(job)

    def busy_s(self, job: Job) -> float:
        """How long the job's current step has been queued or running, or 0."""
        return time.monotonic() - self._out_s.get(job, time.monotonic())

    def run_until(self, end_s: float, stop: threading.Event) -> None:
        """Hand out the jobs that come due until `end_s`, which is on the monotonic clock."""
        while (now_s := time.monotonic()) < end_s and not stop.is_set():
            with self._changed:
                due = []
                while self._timers and self._timers[0][0] <= now_s:
                    due_s, _, job = heappop(self._timers)
                    if self._due_s.get(job) == due_s and job not in self._out_s:
                        del self._due_s[job]
                        self._out_s[job] = now_s
                        due.append(job)
                self._is_changed, next_s = False, self._timers[0][0] if self._timers else NEVER
            self._hand_out(due, now_s)
            sleep_s = max(min(next_s - now_s, end_s - now_s, LONGEST_SLEEP_S), SHORTEST_SLEEP_S)
            with self._changed:
                self._changed.wait_for(lambda: self._is_changed, sleep_s)

    def close(self, patience_s: float) -> None:
        """Start no more steps, and wait up to `patience_s` for those that are running."""
        with self._work:
            self._is_closed = True
            self._work.notify_all()
            self._work.wait_for(lambda: not self._threads, patience_s)

    def _set_timer(self, job: Job) -> None:
        if job in self._out_s or job not in self._due_s:
            return
        if len(self._timers) > 2 * len(self._due_s) + 100:
            self._timers = [timer for timer in self._timers if self._due_s.get(timer[2]) == timer[0]]
            heapify(self._timers)
        heappush(self._timers, (self._due_s[job], next(self._order), job))
        if self._timers[0][2] == job:
            self._is_changed = True
            self._changed.notify_all()

    def _hand_out(self, jobs: list[Job], now_s: float) -> None:
        with self._work:
            if not self._ready:
                self._moved_s = now_s
            self._ready.extend(jobs)
            wanted = min(len(self._out_s), THREADS)
            if now_s > self._moved_s + STALL_S:
                wanted, self._moved_s = min(self._threads + THREADS, MOST_THREADS), now_s
            for _ in range(wanted - self._threads):
                self._threads += 1
                threading.Thread(target=self._serve, daemon=True, name="watch").start()
            if jobs:
                self._work.notify_all()

    def _serve(self) -> None:
        while job := self._take():
            pause_s = job()
            with self._changed:
                del self._out_s[job]
                if pause_s < NEVER:
                    self._due_s[job] = min(self._due_s.get(job, NEVER), time.monotonic() + pause_s)
                self._set_timer(job)

    def _take(self) -> Job | None:
        """Wait for a job. None ends the thread: the pool is closed, or the thread is a spare one with no work."""
        with self._work:
            self._work.wait_for(lambda: self._ready or self._is_closed or self._threads > THREADS + len(self._out_s))
            if self._ready and not self._is_closed:
                self._moved_s = time.monotonic()
                return self._ready.popleft()
            self._threads -= 1
            self._work.notify_all()
            return None
