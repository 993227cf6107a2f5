"""The planner's own thread. Its kernels let go of the interpreter, so a search never holds up reports."""

import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from tacl.events import Event
from tacl.planner import Changes, Planner
from tacl.views import Forecast
from tacl_daemon.metrics import Metrics
from tacl_daemon.scheduler.forecasts import forecasts_of

LONGEST_SLEEP_S = 5.0
# The pause between two readings of the plan, for each update read. It keeps them to a few per cent of this thread.
FORECAST_PAUSE_S = 0.002


class Planning:
    def __init__(
        self, now_s: Callable[[], float], propose: Callable[[Sequence[Event]], None], metrics: Metrics
    ) -> None:
        self._now_s, self._propose, self._metrics = now_s, propose, metrics
        self._inbox: queue.SimpleQueue[Changes | None] = queue.SimpleQueue()
        self._watched: list[str] = []
        self._stale, self._forecast_s = False, 0.0
        # Replaced whole, and only when it differs.
        self.forecasts: dict[str, Forecast] = {}

    def tell(self, changes: Changes) -> None:
        self._inbox.put(changes)

    def watch(self, updates: list[str]) -> None:
        """Keep `forecasts` for these updates."""
        if updates != self._watched:
            self._watched, self._stale = updates, True
            self.nudge()

    def nudge(self) -> None:
        self._inbox.put(None)

    def run(self, over: threading.Event) -> None:
        planner, searching = Planner(seed=secrets.randbits(31)), False
        while not over.is_set():
            wake_s = min(planner.wake_s, self._forecast_s) if self._stale else planner.wake_s
            news = self._gather(0.0 if searching else min(wake_s - self._now_s(), LONGEST_SLEEP_S))
            with self._metrics.planning.time() if news or searching else nullcontext():
                for changes in news:
                    planner.absorb(changes)
                searching = planner.improve()
                proposals = planner.proposals(self._now_s())
            self._propose(proposals)
            self._forecast(planner)

    def _forecast(self, planner: Planner) -> None:
        self._stale = self._now_s() < self._forecast_s
        if not self._stale:
            forecasts = forecasts_of(planner, self._watched)
            self._forecast_s = self._now_s() + FORECAST_PAUSE_S * len(forecasts)
            if forecasts != self.forecasts:
                self.forecasts = forecasts

    def _gather(self, wait_s: float) -> list[Changes]:
        try:
            news = [self._inbox.get(timeout=max(wait_s, 0.001))]
        except queue.Empty:
            return []
        news += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        return [changes for changes in news if changes is not None]
