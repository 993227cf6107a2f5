"""The planner's own thread. Its compiled kernels release the GIL, so a search never holds up reports."""

import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from tacl.core.events import Event
from tacl.planner import Observation, Planner, interpreted
from tacl.views.forecasts import Forecast
from tacl_daemon.metrics import Metrics
from tacl_daemon.scheduler import compiler
from tacl_daemon.scheduler.forecasts import forecasts_of

LONGEST_SLEEP_S = 5.0
# The pause between two readings of the plan, for each update read. It keeps them to a few per cent of this thread.
FORECAST_PAUSE_S = 0.002


class Planning:
    def __init__(
        self,
        now_s: Callable[[], float],
        changes: Callable[[], Observation | None],
        propose: Callable[[Sequence[Event]], None],
        metrics: Metrics,
    ) -> None:
        self._now_s, self._changes, self._propose, self._metrics = now_s, changes, propose, metrics
        self._woken = threading.Event()
        self._watched: list[str] = []
        self._stale, self._forecast_s = False, 0.0
        # Replaced whole, and only when it differs.
        self.forecasts: dict[str, Forecast] = {}

    def watch(self, updates: list[str]) -> None:
        """Keep `forecasts` for these updates."""
        if updates != self._watched:
            self._watched, self._stale = updates, True
            self.wake()

    def wake(self) -> None:
        self._woken.set()

    def run(self, over: threading.Event) -> None:
        planner, searching = Planner(seed=secrets.randbits(31)), False
        while not over.is_set():
            wake_s = min(planner.wake_s, self._forecast_s) if self._stale else planner.wake_s
            self._woken.wait(0.001 if searching else min(max(wake_s - self._now_s(), 0.001), LONGEST_SLEEP_S))
            self._woken.clear()
            news, is_compiling = self._changes(), compiler.is_running()
            with interpreted() if is_compiling else nullcontext():
                with self._metrics.planning.time() if news or searching else nullcontext():
                    if news:
                        planner.absorb(news)
                    # Until the kernels are compiled, updates are only inserted. Annealing would be too slow.
                    searching = planner.improve(moves=0) if is_compiling else planner.improve()
                    proposals = planner.proposals(self._now_s())
                self._propose(proposals)
                self._forecast(planner)

    def _forecast(self, planner: Planner) -> None:
        self._stale = self._now_s() < self._forecast_s
        if not self._stale:
            forecasts = forecasts_of(planner, self._watched)
            self._forecast_s = self._now_s() + FORECAST_PAUSE_S * max(len(forecasts), len(self._watched))
            if forecasts != self.forecasts:
                self.forecasts = forecasts
