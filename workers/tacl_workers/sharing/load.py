"""Reports to the scheduler how busy a worker is and how much memory it has free, for gap filling."""

from collections import deque
from statistics import fmean

from tacl.core.events import Loaded

FIRST_S, EVERY_S, WINDOW_S = 3.0, 15.0, 30.0


class LoadReporter:
    def __init__(self, worker: str) -> None:
        self._worker, self._about = worker, (tuple[str, ...](), True)
        self._readings: deque[tuple[float, float, float]] = deque()
        self._due_s = 0.0

    def note(
        self, now_s: float, attempts: tuple[str, ...], utilisation: float | None, free_gb: float, *, paced: bool
    ) -> None:
        """Take a reading. Earlier readings are dropped when the legs change, or when batch times start to come."""
        if (attempts, paced) != self._about:
            self._about, self._due_s = (attempts, paced), now_s + FIRST_S
            self._readings.clear()
        if utilisation is not None:
            self._readings.append((now_s, utilisation, free_gb))
        while self._readings and self._readings[0][0] < now_s - WINDOW_S:
            self._readings.popleft()

    def report(self, now_s: float) -> Loaded | None:
        """The report that is due, if one is."""
        if now_s < self._due_s or not self._readings:
            return None
        self._due_s, (attempts, paced) = now_s + EVERY_S, self._about
        _, utilisations, free_gb = zip(*self._readings, strict=True)
        return Loaded(self._worker, attempts, round(fmean(utilisations), 3), round(min(free_gb), 3), paced)
