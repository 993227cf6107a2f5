"""Divides the memory that the guaranteed leg leaves over. Every figure is for a whole process, with its context."""

from collections.abc import Mapping
from itertools import permutations
from typing import NamedTuple

from tacl_workers.sharing.probe import Samples

# What a leg is given beyond its peak.
MARGIN = 1.1
# How much of the device one trade moves.
SLICE = 0.05


class Need(NamedTuple):
    """It cannot run in less than `floor_gb`, and spills in less than `want_gb`."""

    floor_gb: float
    want_gb: float


def divide(spare_gb: float, needs: Mapping[str, Need], heads: int) -> dict[str, float]:
    """Floors first, then the same part of each one's want. What is still left is split among `heads`."""
    room_gb = max(0.0, spare_gb - sum(need.floor_gb for need in needs.values()))
    wanted_gb = sum(need.want_gb - need.floor_gb for need in needs.values())
    part = 1.0 if room_gb >= wanted_gb else room_gb / wanted_gb
    extra_gb = max(0.0, room_gb - wanted_gb) / max(1, heads)
    return {name: floor_gb + part * (want_gb - floor_gb) + extra_gb for name, (floor_gb, want_gb) in needs.items()}


class Trader:
    """Moves a slice from one spilling leg to another, and keeps the move if their summed relative speed rises."""

    def __init__(self, caps_gb: dict[str, float], needs: Mapping[str, Need], slice_gb: float) -> None:
        self.caps_gb, self.needs, self._slice_gb = caps_gb, needs, slice_gb
        self._traders = [name for name, need in needs.items() if need.floor_gb < need.want_gb]
        self._untried = list(permutations(self._traders, 2))
        self._fastest_s: dict[str, float] = {}
        # The best caps so far, and the batch times under them.
        self._best: tuple[dict[str, float], dict[str, float]] | None = None
        self._measure()

    def observe(self, totals: Mapping[str, tuple[int, float]]) -> None:
        """`totals` are each leg's batches and their seconds."""
        if not self._untried:
            return
        for name in self._traders:
            if batch_s := self._samples[name].close(*totals[name]):
                self._batch_s[name], self._fastest_s[name] = batch_s, min(batch_s, self._fastest_s.get(name, batch_s))
        if len(self._batch_s) < len(self._traders):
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
        self._samples, self._batch_s = {name: Samples() for name in self._traders}, dict[str, float]()

    def _speed(self, batch_s: Mapping[str, float]) -> float:
        return sum(self._fastest_s[name] / seconds for name, seconds in batch_s.items())
