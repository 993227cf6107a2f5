"""Divides what one sensor reads among the legs that use its hardware, so that no joule is counted twice."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from tacl.core.domain import Energy

BUSY_EVERY_S, IDLE_EVERY_S = 0.2, 2.0
WATTS_WINDOW_S = 1.0


class Sensor(Protocol):
    def take(self, work: float, legs: int) -> Energy:
        """The energy above idle since the last call that is due to `legs` legs, which did `work` in that time."""


class LegEnergy:
    """One leg's share of a sensor's energy. `work` returns the leg's running total in the sensor's unit."""

    def __init__(self, work: Callable[[], float]) -> None:
        self.work, self.counted_work = work, 0.0
        self.energy = Energy()
        self.watts: float | None = None
        self.work_per_s: float | None = None
        self._mark = time.monotonic(), 0.0, 0.0

    def add(self, energy: Energy, share: float) -> None:
        self.energy += Energy(energy.measured_j * share, energy.estimated_j * share)
        now_s, (then_s, then_j, then_work) = time.monotonic(), self._mark
        if (took_s := now_s - then_s) >= WATTS_WINDOW_S:
            self.watts = (self.energy.total_j - then_j) / took_s
            self.work_per_s = (self.counted_work - then_work) / took_s
            self._mark = now_s, self.energy.total_j, self.counted_work


class Meter:
    def __init__(self, sensor: Sensor) -> None:
        self._sensor, self._lock = sensor, threading.Lock()
        self._accounts: list[LegEnergy] = []
        self._sampled_s = 0.0

    def open(self, work: Callable[[], float]) -> LegEnergy:
        with self._lock:
            self._sample()
            self._accounts.append(account := LegEnergy(work))
        return account

    def close(self, account: LegEnergy) -> None:
        with self._lock:
            self._sample()
            self._accounts.remove(account)

    def sample_if_due(self) -> None:
        with self._lock:
            if time.monotonic() - self._sampled_s >= (BUSY_EVERY_S if self._accounts else IDLE_EVERY_S):
                self._sample()

    def _sample(self) -> None:
        self._sampled_s = time.monotonic()
        works = [max(0.0, account.work() - account.counted_work) for account in self._accounts]
        total = sum(works)
        energy = self._sensor.take(total, len(works))
        for account, work in zip(self._accounts, works, strict=True):
            account.counted_work += work
            account.add(energy, work / total if total else 0.0)
