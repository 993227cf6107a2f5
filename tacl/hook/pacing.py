"""The trainer's side of sharing a worker: it times its batches, and on a GPU it announces its gaps or keeps to them.

The worker and the trainer each replace one small file of JSON in the folder TACL_SHARE.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tacl.hook import gaps

GRANT, REPORT = "grant.json", "pace.json"
READ_EVERY_S, REPORT_EVERY_S = 0.05, 0.2
# How often a waiting neighbour looks for a window.
POLL_S = 0.0005


def post(file: Path, text: bytes) -> None:
    """A reader sees the old text or the new, whole."""
    draft = file.with_suffix(f".{os.getpid()}")
    draft.write_bytes(text)
    draft.replace(file)


class Device:
    """A processor, whose work is done when a call returns and whose memory cannot be capped."""

    def finish(self) -> None:
        """Wait for the work that has been launched."""

    def when_finished(self, then: Callable[[], None]) -> None:
        """Call `then`, from any thread, once the work that has been launched is done. This does not wait."""
        then()

    def fit(self, cap_gb: float | None, guaranteed: bool) -> None:
        """Called between batches."""

    def figures(self) -> dict[str, float]:
        return {}


class Pieces:
    """How long a neighbour's pieces of work take. A piece is a whole batch if a window holds one, and else a module."""

    def __init__(self) -> None:
        self.split = False
        self._seconds: dict[int, float] = {}
        self._index, self._batch_s, self._began_s = 0, 0.0, 0.0
        self._next_overrun_s = 0.0

    def begin(self, now_s: float) -> None:
        self._began_s = now_s

    def end(self, now_s: float) -> None:
        if self._began_s:
            self._seconds[self._index], self._began_s = now_s - self._began_s, 0.0
            self._index += 1

    def end_batch(self, window_s: float) -> None:
        took_s = sum(self._seconds[index] for index in range(self._index))
        # A batch takes longer in pieces than whole.
        self._index, self._batch_s = 0, min(self._batch_s, took_s) if self.split else took_s
        if self.split != (self._batch_s > window_s):
            self.split = not self.split
            self._seconds = {0: self._batch_s} if not self.split or len(self._seconds) == 1 else {}

    def may_begin(self, window: gaps.Window, share: float, now_s: float) -> bool:
        """The next piece must fit the rest of the window. One that fits none starts with a window, at its share."""
        piece_s = self._seconds.get(self._index, 0.0)
        if now_s + piece_s < window.closes_s:
            return True
        slack_s = max(4 * POLL_S, window.length_s / 20)
        if piece_s < window.length_s - slack_s or now_s > window.opened_s + slack_s or now_s < self._next_overrun_s:
            return False
        self._next_overrun_s = now_s + (piece_s / share if piece_s > window.length_s else window.length_s)
        return True


class Pacer:
    def __init__(self, folder: Path) -> None:
        self.device, self.phase = Device(), "training"
        self._folder, self._pid = folder, os.getpid()
        self._grant: dict[str, Any] = {"share": 1.0, "cap_gb": None, "serial": 0, "guaranteed": True}
        self._fitted = self._grant
        # By phase: the batches that are done, their seconds, and the seconds of the one under way.
        self._totals = {"training": [0, 0.0, 0.0], "validation": [0, 0.0, 0.0]}
        self._beat, self._paused = 0, False
        self._read_s = self._reported_s = self._fitted_s = float("-inf")
        self._counted_s = time.monotonic()
        # The trainer launches no work until its next call.
        self._resting = False
        self._pieces: Pieces | None = None
        self._timer: gaps.GapTimer | None = None
        # While the guaranteed leg's device still works on the last batch: what to call once it is done.
        self._begin_gap: Callable[[], None] | None = None
        self._announcing = threading.Lock()

    def enter(self, phase: str) -> None:
        if phase != self.phase:
            self._count()
            self.phase = phase

    def skip(self) -> None:
        """The time since the last call belongs to no batch."""
        self._counted_s = time.monotonic()

    def step(self, *, ends_batch: bool, rests: bool = False) -> None:
        """A neighbour waits here until it may go on. `rests`: the trainer launches no work until the next call."""
        now_s, rested, self._resting = time.monotonic(), self._resting, rests
        between_pieces = ends_batch or rested or bool(self._pieces and self._pieces.split)
        if not (between_pieces or now_s - self._read_s >= READ_EVERY_S) or os.getpid() != self._pid:
            return
        self._read(now_s)
        pieces = self._pieces if between_pieces else None
        # Caps are applied between batches, so for a lower one it runs on to there even if it is to pause.
        waits = (pieces or not self._grant["share"]) and (ends_batch or not self._must_shrink())
        if waits:
            self.device.finish()
        self._count()
        if pieces:
            pieces.end(self._counted_s)
        if self._timer:
            self._announce(self._timer, rested=rested, ends_batch=ends_batch)
        if ends_batch:
            totals = self._totals[self.phase]
            totals[:] = totals[0] + 1, totals[1] + totals[2], 0.0
            if pieces:
                pieces.end_batch(self._gaps.read().length_s)
            if self._grant["serial"] != self._fitted["serial"] or now_s - self._fitted_s >= REPORT_EVERY_S:
                self._fit()
        if waits:
            self._wait(between_batches=ends_batch)
        if pieces and not rests:
            pieces.begin(self._counted_s)
        self._report()

    def begin(self) -> None:
        """Call it before the first batch."""
        self._read(time.monotonic())
        self._fit()
        self._report()
        self.skip()

    @cached_property
    def _gaps(self) -> gaps.GapFile:
        return gaps.GapFile(self._folder.parent / gaps.FILE)

    def _announce(self, timer: gaps.GapTimer, *, rested: bool, ends_batch: bool) -> None:
        """A gap begins when the device has finished a batch, and ends with the first call after the trainer's rest."""
        share = self._grant["neighbours_share"]

        def begin_gap() -> None:
            with self._announcing:
                if self._begin_gap is begin_gap:
                    timer.begin_gap(time.monotonic(), share)
                    self._begin_gap = None

        if (overdue := self._begin_gap) and (rested or ends_batch):
            overdue()  # The device is still at work, so this gap is empty.
        if rested:
            timer.end_gap(time.monotonic())
        if ends_batch:
            self._begin_gap = begin_gap
            self.device.when_finished(begin_gap)

    def _wait(self, *, between_batches: bool) -> None:
        while between_batches or not self._must_shrink():
            share, pieces = self._grant["share"], None if self._resting else self._pieces
            if share and (not pieces or pieces.may_begin(self._gaps.read(), share, time.monotonic())):
                break
            self._report(paused=not share)
            time.sleep(POLL_S if share else READ_EVERY_S)
            self._read(time.monotonic())
            if between_batches and self._grant["serial"] != self._fitted["serial"]:
                self._fit()
        self.skip()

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
        if now_s - self._read_s < READ_EVERY_S:
            return
        self._read_s = now_s
        with suppress(OSError):
            self._grant = json.loads((self._folder / GRANT).read_bytes())
        in_gaps, guaranteed = self._grant.get("neighbours_share") is not None, self._grant["guaranteed"]
        self._timer = (self._timer or gaps.GapTimer(self._gaps)) if in_gaps and guaranteed else None
        self._pieces = (self._pieces or Pieces()) if in_gaps and 0 < self._grant["share"] < 1 else None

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
