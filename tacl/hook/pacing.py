"""The trainer's side of sharing a worker: it times its batches, and idles as much as it is told to.

The worker and the trainer each replace one small file of JSON in the folder TACL_SHARE.
"""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

GRANT, REPORT = "grant.json", "pace.json"
READ_EVERY_S, REPORT_EVERY_S = 0.05, 0.2
# The idle time of a longer batch is spread over it.
LONG_BATCH_S = 0.1
# After this long without a call the worker has taken over with signals, so the rest is paid for.
LONGEST_WORK_S = 1.0
# Shorter sleeps are saved up.
SHORTEST_SLEEP_S = 0.001


def post(file: Path, text: bytes) -> None:
    """A reader sees the old text or the new, whole."""
    draft = file.with_suffix(f".{os.getpid()}")
    draft.write_bytes(text)
    draft.replace(file)


class Device:
    """A processor, whose work is done when a call returns and whose memory cannot be capped."""

    def finish(self) -> None:
        """Wait for the work that has been launched."""

    def fit(self, cap_gb: float | None, guaranteed: bool) -> None:
        """Called between batches."""

    def figures(self) -> dict[str, float]:
        return {}


class Pacer:
    def __init__(self, folder: Path) -> None:
        self.device, self.phase = Device(), "training"
        self._folder, self._pid = folder, os.getpid()
        self._grant: dict[str, Any] = {"share": 1.0, "cap_gb": None, "serial": 0, "guaranteed": True}
        self._fitted = self._grant
        # By phase: the batches that are done, their seconds, and the seconds of the one under way.
        self._totals = {"training": [0, 0.0, 0.0], "validation": [0, 0.0, 0.0]}
        self._beat, self._paused, self._long = 0, False, False
        self._read_s = self._reported_s = self._fitted_s = float("-inf")
        self._counted_s = self._woke_s = time.monotonic()

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self._count()
            self.phase = phase

    def skip(self) -> None:
        """The time since the last call belongs to no batch."""
        self._counted_s = time.monotonic()

    def step(self, *, ends_batch: bool) -> None:
        """Idle here for the work done so far, or until a pause ends."""
        now_s = time.monotonic()
        if not (ends_batch or self._long or now_s - self._read_s >= READ_EVERY_S) or os.getpid() != self._pid:
            return
        self._read(now_s)
        share = self._grant["share"]
        # Caps are applied between batches, so for a lower one it runs on to there even if it is to pause.
        overdue = share == 0 or self._long or now_s - self._woke_s > LONG_BATCH_S
        idles = share < 1 and (ends_batch or (overdue and not self._must_shrink()))
        if idles:
            self.device.finish()
        self._count()
        if ends_batch:
            totals = self._totals[self.phase]
            self._long = share < 1 and totals[2] > LONG_BATCH_S
            totals[:] = totals[0] + 1, totals[1] + totals[2], 0.0
            if self._grant["serial"] != self._fitted["serial"] or now_s - self._fitted_s >= REPORT_EVERY_S:
                self._fit()
        if idles:
            self._idle(between_batches=ends_batch)
        elif share == 1:
            self._woke_s = now_s
        self._report()

    def begin(self) -> None:
        """Call it before the first batch."""
        self._read(time.monotonic())
        self._fit()
        self._report()
        self.skip()

    def _idle(self, *, between_batches: bool) -> None:
        began_s = now_s = time.monotonic()
        worked_s = min(began_s - self._woke_s, LONGEST_WORK_S)
        while between_batches or not self._must_shrink():
            share = self._grant["share"]
            left_s = began_s + worked_s * (1 / share - 1) - now_s if share else READ_EVERY_S
            if left_s < SHORTEST_SLEEP_S:
                break
            self._report(paused=not share)
            time.sleep(min(left_s, READ_EVERY_S))
            self._read(now_s := time.monotonic())
            if between_batches and self._grant["serial"] != self._fitted["serial"]:
                self._fit()
        if now_s > began_s:
            self._counted_s = self._woke_s = now_s

    def _must_shrink(self) -> bool:
        new_gb, old_gb = self._grant["cap_gb"], self._fitted["cap_gb"]
        return new_gb is not None and (old_gb is None or new_gb < old_gb)

    def _fit(self) -> None:
        self._fitted, self._fitted_s = self._grant, time.monotonic()
        self.device.fit(self._grant["cap_gb"], self._grant["guaranteed"])

    def _count(self) -> None:
        then_s, self._counted_s = self._counted_s, time.monotonic()
        self._totals[self.phase][2] += self._counted_s - then_s

    def _read(self, now_s: float) -> None:
        if now_s - self._read_s >= READ_EVERY_S:
            self._read_s = now_s
            with suppress(OSError):
                self._grant = json.loads((self._folder / GRANT).read_bytes())

    def _report(self, *, paused: bool = False) -> None:
        now_s = time.monotonic()
        if paused == self._paused and now_s - self._reported_s < REPORT_EVERY_S:
            return
        self._beat, self._paused, self._reported_s = self._beat + 1, paused, now_s
        batches, busy_s, _ = self._totals[self.phase]
        report = {"beat": self._beat, "serial": self._fitted["serial"], "paused": paused, "phase": self.phase}
        report.update(batches=batches, busy_s=busy_s, **self.device.figures())
        with suppress(OSError):  # Training goes on, and the worker takes the silence as a reason for care.
            post(self._folder / REPORT, json.dumps(report).encode())


_pacer: Pacer | None = None


def current(*, start: bool = True) -> Pacer | None:
    """None outside tacl, and on a worker that takes no neighbours."""
    global _pacer
    if _pacer is None and start and os.environ.get("TACL_SHARE"):
        _pacer = Pacer(Path(os.environ["TACL_SHARE"]))
    return _pacer
