"""The parts of the leading scheduler's state that the status page and the API may read."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from tacl.config import Config
from tacl.core.domain import Reading
from tacl.machine import State
from tacl.views.forecasts import Forecast
from tacl.views.history.reader import CopyOfLeader
from tacl.views.history.recorder import Recorder
from tacl.views.history.totals import Rates
from tacl.views.status import Reports

# An update that a page has shown keeps its forecast for this long.
WANTED_S, MOST_WANTED = 30.0, 1000


@dataclass
class LeaderState:
    """`state` and `recorder` change only under `lock`, so copy from them briefly. The rest is replaced whole."""

    state: State
    recorder: Recorder
    lock: threading.Lock
    now_s: Callable[[], float]
    # None: there is no project, and so no store.
    config: Config | None = None
    # None: those of the config.
    rates: Rates | None = None
    reports: Reports | None = None
    forecasts: Mapping[str, Forecast] = field(default_factory=dict)
    readings: Mapping[str, Reading] = field(default_factory=dict)
    copy: CopyOfLeader = lambda: None
    # A line for the top of every page.
    notice: str = ""
    _wanted: dict[str, float] = field(default_factory=dict)

    def want(self, updates: Iterable[str]) -> None:
        """Ask for these updates to be among `forecasts` soon."""
        fresh = dict.fromkeys(updates, time.monotonic())
        kept = [(name, at_s) for name, at_s in self._wanted.items() if name not in fresh]
        self._wanted = dict([*kept, *fresh.items()][-MOST_WANTED:])

    def wanted(self) -> list[str]:
        since_s = time.monotonic() - WANTED_S
        return [name for name, at_s in self._wanted.items() if at_s > since_s]
