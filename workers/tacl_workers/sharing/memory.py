"""Divides a guaranteed leg's spare memory among opportunistic legs. Figures include a process's CUDA context."""

from collections.abc import Mapping
from itertools import permutations
from typing import NamedTuple

from tacl_workers.sharing.probe import Samples

# A leg is given this many times its peak.
MARGIN = 1.1
# The share of the device's memory that is moved from one leg to another in one step.
SLICE = 0.05


class Need(NamedTuple):
    """A leg's memory. It cannot run in less than `floor_gb`, and spills to the host in less than `want_gb`."""

    floor_gb: float
    want_gb: float


def divide(spare_gb: float, needs: Mapping[str, Need], legs: int) -> dict[str, float]:
    """Give each leg its floor, then the same fraction of what it wants beyond that. Split any rest `legs` ways."""
    room_gb = max(0.0, spare_gb - sum(need.floor_gb for need in needs.values()))
    wanted_gb = sum(need.want_gb - need.floor_gb for need in needs.values())
    part = 1.0 if room_gb >= wanted_gb else room_gb / wanted_gb
    extra_gb = max(0.0, room_gb - wanted_gb) / max(1, legs)
    return {name: floor_gb + part * (want_gb - floor_gb) + extra_gb for name, (floor_gb, want_gb) in needs.items()}


class MemoryBalancer:
    """Moves a slice of memory from one spilling leg to another, and keeps the move if they get faster in sum."""

    def __init__(self, caps_gb: dict[str, float], needs: Mapping[str, Need], slice_gb: float) -> None:
        self.caps_gb, self.needs, self._slice_gb = caps_gb, needs, slice_gb
        self._spilling = [name for name, need in needs.items() if need.floor_gb < need.want_gb]
        self._untried = list(permutations(self._spilling, 2))
        self._fastest_s: dict[str, float] = {}
        # The best caps so far, and the batch times under them.
        self._best: tuple[dict[str, float], dict[str, float]] | None = None
        self._measure()

    def observe(self, totals: Mapping[str, tuple[int, float]]) -> None:
        """Take each leg's total batches and their seconds, and try the next move once all legs have a new sample."""
        if not self._untried:
            return
        for name in self._spilling:
            if batch_s := self._samples[name].close(*totals[name]):
                self._batch_s[name], self._fastest_s[name] = batch_s, min(batch_s, self._fastest_s.get(name, batch_s))
        if len(self._batch_s) < len(self._spilling):
            return
        if self._best is None or self._speed(self._batch_s) > self._speed(self._best[1]):
            self._best = self.caps_gb, self._batch_s
        else:
            self._untried.pop()
        self.caps_gb = self._best[0]
        while self._untried:
            giver, taker = self._untried[-1]
            spare_gb = self.caps_gb[giver] - self.needs[giver].floor_gb
            if (gb := min(self._slice_gb, spare_gb, self.needs[taker].want_gb - self.caps_gb[taker])) > 1e-6:
                self.caps_gb = self.caps_gb | {giver: self.caps_gb[giver] - gb, taker: self.caps_gb[taker] + gb}
                break
            self._untried.pop()
        self._measure()

    def _measure(self) -> None:
        self._samples, self._batch_s = {name: Samples() for name in self._spilling}, dict[str, float]()

    def _speed(self, batch_s: Mapping[str, float]) -> float:
        return sum(self._fastest_s[name] / seconds for name, seconds in batch_s.items())
