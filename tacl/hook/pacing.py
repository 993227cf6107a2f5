"""The trainer's side of sharing a worker: it times its batches, and on a GPU it announces or waits for gaps.

The worker writes GRANT and the trainer writes REPORT, two small JSON files in the folder TACL_SHARE.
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
# How often a waiting opportunistic leg checks for an open window.
POLL_S = 0.0005


def post(file: Path, text: bytes) -> None:
    """Replace the file atomically, so that a reader sees all of the old text or all of the new."""
    draft = file.with_suffix(f".{os.getpid()}")
    draft.write_bytes(text)
    draft.replace(file)


class Device:
    """The device that a trainer computes on. This base is a CPU: its work is synchronous, and its memory has no cap."""

    def finish(self) -> None:
        """Wait for the work that has been launched."""

    def when_finished(self, then: Callable[[], None]) -> None:
        """Call `then`, from any thread, once the work that has been launched is done. This does not wait."""
        then()

    def apply_cap(self, cap_gb: float | None, guaranteed: bool) -> None:
        """Keep to this much memory, or to no cap. It is called between batches."""

    def memory_report(self) -> dict[str, float]:
        """The `peak_gb` and `floor_gb` for the report to the worker, as far as they are known."""
        return {}


class ChunkTimes:
    """How long each chunk of an opportunistic leg's batch takes. The leg can wait for a window only between chunks.

    A chunk is the whole batch if that fits a window. Otherwise the batch is `split`, and a chunk is one module.
    """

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
        # A split batch takes longer than a whole one, so the shortest time is kept.
        self._index, self._batch_s = 0, min(self._batch_s, took_s) if self.split else took_s
        if self.split != (self._batch_s > window_s):
            self.split = not self.split
            self._seconds = {0: self._batch_s} if not self.split or len(self._seconds) == 1 else {}

    def may_begin(self, window: gaps.Window, share: float, now_s: float) -> bool:
        """Whether the next chunk fits the rest of the window.

        A chunk that is longer than any window may begin when one opens, but only as often as the leg's share allows.
        """
        chunk_s = self._seconds.get(self._index, 0.0)
        if now_s + chunk_s < window.closes_s:
            return True
        slack_s = max(4 * POLL_S, window.length_s / 20)
        if chunk_s < window.length_s - slack_s or now_s > window.opened_s + slack_s or now_s < self._next_overrun_s:
            return False
        self._next_overrun_s = now_s + (chunk_s / share if chunk_s > window.length_s else window.length_s)
        return True


class Pacer:
    """Times a trainer's batches, reports them to the worker, and makes the trainer obey the worker's grant."""

    def __init__(self, folder: Path) -> None:
        self.device, self.phase = Device(), "training"
        self._folder, self._pid = folder, os.getpid()
        self._grant: dict[str, Any] = {"share": 1.0, "cap_gb": None, "serial": 0, "guaranteed": True}
        self._applied = self._grant
        # By phase: the batches that are done, their seconds, and the seconds of the one under way.
        self._totals = {"training": [0, 0.0, 0.0], "validation": [0, 0.0, 0.0]}
        self._beat, self._paused = 0, False
        self._read_s = self._reported_s = self._applied_s = float("-inf")
        self._counted_s = time.monotonic()
        # The trainer launches no work on its device until its next call of `step`.
        self._is_idle = False
        self._chunks: ChunkTimes | None = None
        self._timer: gaps.GapTimer | None = None
        # While the guaranteed leg's device still works on the last batch: what to call once it is done.
        self._begin_gap: Callable[[], None] | None = None
        self._announcing = threading.Lock()

    def enter(self, phase: str) -> None:
        """Count the time from now on towards this phase: "training" or "validation"."""
        if phase != self.phase:
            self._count()
            self.phase = phase

    def skip(self) -> None:
        """Count the time since the last call towards no batch, as after a wait or a checkpoint."""
        self._counted_s = time.monotonic()

    def step(self, *, ends_batch: bool, then_idle: bool = False) -> None:
        """Mark a point between modules or batches. A throttled trainer waits here until it may go on.

        `then_idle`: the trainer launches no work on its device until the next call.
        """
        now_s, was_idle, self._is_idle = time.monotonic(), self._is_idle, then_idle
        between_chunks = ends_batch or was_idle or bool(self._chunks and self._chunks.split)
        if not (between_chunks or now_s - self._read_s >= READ_EVERY_S) or os.getpid() != self._pid:
            return
        self._read(now_s)
        chunks = self._chunks if between_chunks else None
        # A cap is applied only between batches, so a trainer with a lower cap finishes its batch before it pauses.
        waits = (chunks or not self._grant["share"]) and (ends_batch or not self._must_shrink())
        if waits:
            self.device.finish()
        self._count()
        if chunks:
            chunks.end(self._counted_s)
        if self._timer:
            self._announce(self._timer, was_idle=was_idle, ends_batch=ends_batch)
        if ends_batch:
            totals = self._totals[self.phase]
            totals[:] = totals[0] + 1, totals[1] + totals[2], 0.0
            if chunks:
                chunks.end_batch(self._gaps.read().length_s)
            if self._grant["serial"] != self._applied["serial"] or now_s - self._applied_s >= REPORT_EVERY_S:
                self._apply_cap()
        if waits:
            self._wait(between_batches=ends_batch)
        if chunks and not then_idle:
            chunks.begin(self._counted_s)
        self._report()

    def begin(self) -> None:
        """Call it before the first batch."""
        self._read(time.monotonic())
        self._apply_cap()
        self._report()
        self.skip()

    @cached_property
    def _gaps(self) -> gaps.GapFile:
        return gaps.GapFile(self._folder.parent / gaps.FILE)

    def _announce(self, timer: gaps.GapTimer, *, was_idle: bool, ends_batch: bool) -> None:
        """A gap begins when the device has finished a batch, and ends when the trainer next launches work."""
        share = self._grant["neighbours_share"]

        def begin_gap() -> None:
            with self._announcing:
                if self._begin_gap is begin_gap:
                    timer.begin_gap(time.monotonic(), share)
                    self._begin_gap = None

        if (overdue := self._begin_gap) and (was_idle or ends_batch):
            overdue()  # The device is still at work, so this gap is empty.
        if was_idle:
            timer.end_gap(time.monotonic())
        if ends_batch:
            self._begin_gap = begin_gap
            self.device.when_finished(begin_gap)

    def _wait(self, *, between_batches: bool) -> None:
        while between_batches or not self._must_shrink():
            share, chunks = self._grant["share"], None if self._is_idle else self._chunks
            if share and (not chunks or chunks.may_begin(self._gaps.read(), share, time.monotonic())):
                break
            self._report(paused=not share)
            time.sleep(POLL_S if share else READ_EVERY_S)
            self._read(time.monotonic())
            if between_batches and self._grant["serial"] != self._applied["serial"]:
                self._apply_cap()
        self.skip()

    def _must_shrink(self) -> bool:
        new_gb, old_gb = self._grant["cap_gb"], self._applied["cap_gb"]
        return new_gb is not None and (old_gb is None or new_gb < old_gb)

    def _apply_cap(self) -> None:
        self._applied, self._applied_s = self._grant, time.monotonic()
        self.device.apply_cap(self._grant["cap_gb"], self._grant["guaranteed"])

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
        self._chunks = (self._chunks or ChunkTimes()) if in_gaps and 0 < self._grant["share"] < 1 else None

    def _report(self, *, paused: bool = False) -> None:
        now_s = time.monotonic()
        if paused == self._paused and now_s - self._reported_s < REPORT_EVERY_S:
            return
        self._beat, self._paused, self._reported_s = self._beat + 1, paused, now_s
        batches, busy_s, _ = self._totals[self.phase]
        report = {"beat": self._beat, "serial": self._applied["serial"], "paused": paused, "phase": self.phase}
        report.update(batches=batches, busy_s=busy_s, **self.device.memory_report())
        with suppress(OSError):  # Training goes on. A worker that gets no reports falls back on signals.
            post(self._folder / REPORT, json.dumps(report).encode())


_pacer: Pacer | None = None


def current(*, start: bool = True) -> Pacer | None:
    """This process's pacer, which `start` creates. None outside tacl, and on a worker without `neighbours`."""
    global _pacer
    if _pacer is None and start and os.environ.get("TACL_SHARE"):
        _pacer = Pacer(Path(os.environ["TACL_SHARE"]))
    return _pacer
