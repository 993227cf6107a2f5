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

LONGEST_SLEEP_S = 5.0


class Planning:
    def __init__(
        self, now_s: Callable[[], float], propose: Callable[[Sequence[Event]], None], metrics: Metrics
    ) -> None:
        self._now_s, self._propose, self._metrics = now_s, propose, metrics
        self._inbox: queue.SimpleQueue[Changes | None] = queue.SimpleQueue()
        self._watched: list[str] = []
        # Replaced whole, and only when it differs.
        self.forecasts: dict[str, Forecast] = {}

    def tell(self, changes: Changes) -> None:
        self._inbox.put(changes)

    def watch(self, updates: list[str]) -> None:
        """Keep `forecasts` for these updates."""
        if updates != self._watched:
            self._watched = updates
            self.nudge()

    def nudge(self) -> None:
        self._inbox.put(None)

    def run(self, over: threading.Event) -> None:
        planner, searching = Planner(seed=secrets.randbits(31)), False
        while not over.is_set():
            news = self._gather(0.0 if searching else min(planner.wake_s - self._now_s(), LONGEST_SLEEP_S))
            with self._metrics.planning.time() if news or searching else nullcontext():
                for changes in news:
                    planner.absorb(changes)
                searching = planner.improve()
                proposals = planner.proposals(self._now_s())
            self._propose(proposals)
            forecasts = {update: found for update in self._watched if (found := planner.forecast(update))}
            if forecasts != self.forecasts:
                self.forecasts = forecasts

    def _gather(self, wait_s: float) -> list[Changes]:
        try:
            news = [self._inbox.get(timeout=max(wait_s, 0.001))]
        except queue.Empty:
            return []
        news += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        return [changes for changes in news if changes is not None]
