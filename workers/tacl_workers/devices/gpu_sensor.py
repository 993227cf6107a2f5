"""A board's energy above idle: from its counter, else from its power, else estimated from its power limit."""

import time

from tacl.core.domain import Energy
from tacl_workers.devices.nvml import Gpu

# Shares of the power limit, for a board that has not been seen idle and for one with no sensor; and a limit to assume.
IDLE_SHARE, BUSY_SHARE, USUAL_LIMIT_W = 0.1, 0.6, 250.0
# What holding any process adds to a board's idle draw. An H100 goes from 73 W to between 117 and 120 W.
AWAKE_OVER_IDLE = 0.6


class GpuSensor:
    """Work is in seconds of the whole board. Energy is an estimate if other programs or MIG slices share it."""

    def __init__(self, board: Gpu, *, sliced: bool) -> None:
        self._board, self._sliced = board, sliced
        self._limit_w = board.limit_w() or USUAL_LIMIT_W
        self._read_s, self._counter_j, self._power_w = time.monotonic(), board.energy_j(), board.power_w()
        self._idle_w: float | None = None
        self._has_other_programs = False
        # The counter moves in steps, so one reading can be below idle. That deficit is taken off the next reading.
        self._deficit_j = self._deficit_s = 0.0
        self._watch_idle()

    @property
    def source(self) -> str:
        if self._counter_j is None and self._power_w is None:
            return "estimated from its power limit"
        reading = "NVML's energy counter" if self._counter_j is not None else "NVML's power readings"
        return f"estimated from the board's share of {reading}" if self._sliced else reading

    @property
    def idle_w(self) -> float:
        return IDLE_SHARE * self._limit_w if self._idle_w is None else self._idle_w

    def take(self, work: float, legs: int) -> Energy:
        then_s, then_j, then_w = self._read_s, self._counter_j, self._power_w
        self._counter_j, self._power_w, self._read_s = self._board.energy_j(), self._board.power_w(), time.monotonic()
        took_s = self._read_s - then_s
        if not legs:
            self._watch_idle()
            return Energy()
        if self._counter_j and then_j is not None and self._counter_j >= then_j:
            joules = self._counter_j - then_j
        elif self._power_w is not None and then_w is not None:
            joules = (self._power_w + then_w) / 2 * took_s
        else:
            return Energy(estimated_j=BUSY_SHARE * self._limit_w * work)
        if self._idle_w is not None and self._power_w is not None and self._power_w < self._idle_w:
            # The idle power was measured on a board that was still warm, and the board has not been idle since.
            self._deficit_j = max(0.0, self._deficit_j - (self._idle_w - self._power_w) * self._deficit_s)
            self._idle_w = self._power_w
        above_j = joules - self.idle_w * took_s - self._deficit_j
        self._deficit_j, above_j = max(0.0, -above_j), max(0.0, above_j)
        self._deficit_s = self._deficit_s + took_s if self._deficit_j else 0.0
        if self._sliced and self._has_other_programs:
            above_j *= min(1.0, work / took_s)
        exact = not (self._sliced or self._has_other_programs or self._idle_w is None)
        return Energy(measured_j=above_j) if exact else Energy(estimated_j=above_j)

    def _watch_idle(self) -> None:
        self._deficit_j, self._deficit_s, self._has_other_programs = 0.0, 0.0, self._board.has_processes()
        # The lowest reading counts, since a board stays warm for some seconds after work.
        if self._power_w is not None and not self._board.is_working():
            self._idle_w = self._power_w if self._idle_w is None else min(self._idle_w, self._power_w)
