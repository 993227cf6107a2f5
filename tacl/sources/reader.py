"""Decides how much of a file is complete. In doubt it waits, so that nothing half-written is passed on."""

import codecs
import lzma
import math
import posixpath
import shutil
import tempfile
import zlib
from typing import IO, Literal, NamedTuple

import structlog

from tacl.config.model import ModelConfig
from tacl.errors import TaclError
from tacl.sources import rows
from tacl.sources.pieces import Piece
from tacl.sources.source import Source, Stat, digest, fingerprint
from tacl.sources.writers import has_writer

log = structlog.get_logger()

# How long a file must stand still: once its writer has closed it, and where that cannot be known.
SETTLE_S, BLIND_SETTLE_S = 1.0, 30.0
# A new file of lines that is open, or stops mid-line, is taken for a copy under way for this long.
DOUBT_S = 10.0
# A last line without its end waits this long if its file has been growing, or if it looks cut short.
LONG_DOUBT_S = 600.0
# A file that has become shorter may be on its way to a longer copy of itself.
SHRUNK_S = 30.0

_UTF16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

Event = Literal["written", "closed", "renamed"]


class Sighting(NamedTuple):
    """What is known of a file apart from its bytes."""

    path: str
    stat: Stat
    # For how long it has not changed, and for how long it has been waited for.
    still_s: float
    waited_s: float
    # The last notification about it, if any.
    event: Event | None = None


class Reading(NamedTuple):
    """`complete` spans all that may be learnt so far. With a `why`, more may follow in `again_s` with no change."""

    complete: Piece | None
    why: str = ""
    again_s: float = math.inf


class Reader:
    """For one pass over a source, as it remembers the markers that it has looked for."""

    def __init__(self, source: Source, model: ModelConfig) -> None:
        self.source, self._model = source, model
        self._markers: dict[str, Stat | None] = {}

    def read(self, seen: Sighting, before: Piece | None) -> Reading:
        """`before` is an earlier reading, which saves counting again. Raises OSError or TaclError if unreadable."""
        path, stat = seen.path, seen.stat
        if before and before.stamp == stat.stamp and before.end == stat.size:
            return Reading(before)
        if not stat.size:
            return Reading(None)
        if path.splitlines() != [path]:
            raise TaclError("its name has a line break, so it cannot be listed for a trainer; rename it")
        marker = self._marker(posixpath.dirname(path)) if self._model.marker else None
        if self._model.marker and not marker:
            return Reading(None, f"its folder has no {self._model.marker} yet", SETTLE_S + seen.waited_s / 10)
        kind, packing = rows.kind_of(path)
        kind = "text" if kind == "other" and self._model.lines else kind
        if kind == "other" and self.source.is_atomic:
            return Reading(_whole(seen, 1, digest(stat.stamp.encode())))
        with self.source.open(path) as file:
            vouched = self.source.is_atomic or (marker is not None and marker.changed_s >= stat.changed_s)
            wait_s, why = self._settling(seen, file, vouched)
            if before and not self.source.contains(before, path, stat):
                if stat.size < before.checked and not vouched:
                    wait_s = max(wait_s, self._patience(SHRUNK_S) - seen.still_s)
                if wait_s > 0:
                    return Reading(None, why, wait_s)
                before = None
            head = b"" if packing or kind in ("other", "parquet") else _head(file)
            # UTF-16 cannot be cut at a line-feed byte.
            if head and not head.startswith(_UTF16) and b"\0" not in head[:200]:
                layout = rows.layout_of(head, kind, self._model.header)
                reading = self._lines(seen, file, head, layout, before, (wait_s, why), vouched)
            elif wait_s > 0:
                return Reading(None, why, wait_s)
            else:
                reading = self._file(seen, file, kind, packing)
        now = self.source.stat(path)
        may_grow = not vouched and reading.complete is not None and reading.complete.header is not None
        if now and (now.stamp == stat.stamp or (may_grow and now.size > stat.size)):
            return reading
        return Reading(None, "it is being written", SETTLE_S)

    def _patience(self, default_s: float) -> float:
        return default_s if self._model.settle is None else self._model.settle

    def _is_sealed(self, seen: Sighting) -> bool:
        """A rename, or a copy that restores the file's time, is the last thing that happens to a finished file."""
        return self.source.is_near and (seen.event == "renamed" or seen.stat.changed_s > seen.stat.written_s)

    def _settling(self, seen: Sighting, file: IO[bytes], vouched: bool) -> tuple[float, str]:
        """How much longer to wait before the file counts as finished, and why."""
        writer = has_writer(file.fileno()) if self.source.is_near else None
        if writer is None and (seen.event == "closed" or self._is_sealed(seen)):
            writer = False
        elif writer is None and seen.event == "written" and seen.still_s < LONG_DOUBT_S:
            writer = True
        if writer:
            return SETTLE_S + min(seen.still_s / 10, 60), "a program has it open for writing"
        settle_s = 0.0 if vouched else self._patience(BLIND_SETTLE_S if writer is None else SETTLE_S)
        return settle_s - seen.still_s, "it has only just changed"

    def _file(self, seen: Sighting, file: IO[bytes], kind: rows.Kind, packing: str | None) -> Reading:
        count: int | None = 1
        if kind == "parquet" and not packing:
            count = rows.parquet_rows(file, seen.stat.size)
        elif kind not in ("other", "parquet"):
            count = self._all_rows(file, kind, packing)
        if count is None:
            return Reading(None, "its end is missing")
        mark = digest(seen.stat.stamp.encode()) if self.source.is_atomic else fingerprint(file, seen.stat.size)
        return Reading(_whole(seen, count, mark))

    def _all_rows(self, file: IO[bytes], kind: rows.Kind, packing: str | None) -> int | None:
        """Of a file of lines that cannot be cut, as it is compressed or in UTF-16."""
        from fsspec.compression import compr

        file.seek(0)
        try:
            text = compr[packing](file, mode="rb")
            if not (head := _head(text)).startswith(_UTF16):
                return self._count(text, kind) if packing or b"\0" not in head[:200] else 1
            text.seek(0)
            with tempfile.TemporaryFile() as narrow:
                shutil.copyfileobj(codecs.EncodedFile(text, "utf-8", "utf-16", errors="replace"), narrow)
                return self._count(narrow, kind)
        except EOFError:
            return None
        except (zlib.error, lzma.LZMAError) as error:
            raise TaclError(f"it cannot be unpacked: {error}") from None

    def _count(self, text: IO[bytes], kind: rows.Kind) -> int:
        layout = rows.layout_of(_head(text), kind, self._model.header)
        text.seek(layout.header)
        count, _, rest = layout.count(text, math.inf)
        return count + len(layout.filled([rest]))

    def _lines(
        self,
        seen: Sighting,
        file: IO[bytes],
        head: bytes,
        layout: rows.Layout,
        before: Piece | None,
        settling: tuple[float, str],
        vouched: bool,
    ) -> Reading:
        wait_s, why = settling
        header = layout.header if before is None or before.header is None else before.header
        start, count = (rows.next_row(file, before.end), before.rows_through) if before else (header, 0)
        # Once a file has shown that it grows by whole lines, they need not wait for the rest.
        grows = before is not None and start == before.end
        patient_s = 0.0 if grows else self._patience(DOUBT_S) - seen.waited_s
        if wait_s > 0 and patient_s > 0:
            return Reading(None, why, min(wait_s, patient_s))
        if before and start > before.end and _went_on(file, before.end):
            log.warning("a row that had been taken as whole went on", file=seen.path, row=count, see='"settle"')
        file.seek(start)
        more, taken, rest = layout.count(file, max(seen.stat.size - start, 0))
        count, end = count + more, start + taken
        if not layout.filled([rest]):
            wait_s, why = math.inf, ""
        elif wait_s <= 0:
            doubt_s = self._doubt_s(seen, layout.judge_last(rest), grows, vouched)
            wait_s, why = doubt_s - seen.still_s, "its last line has no end"
            fresh_s = self._patience(DOUBT_S) - seen.still_s
            if wait_s <= 0:
                count, end, wait_s, why = count + 1, end + len(rest), math.inf, ""
            elif not grows and not vouched and fresh_s > 0 and patient_s > -DOUBT_S:
                return Reading(None, why, fresh_s)  # Later on it is no copy, but a stream that stops mid-line.
        if not count or end > seen.stat.size:
            return Reading(None, why, wait_s)
        first = layout.filled(layout.split(head[header:] + b"\n"))[:1]
        lead = digest(head[:header], b"".join(first)[:256].rstrip())
        mark, stat = fingerprint(file, end), seen.stat
        piece = Piece(seen.path, header, end, 0, count, header, end, mark, lead, stat.stamp, stat.written_s)
        return Reading(piece, why, wait_s)

    def _doubt_s(self, seen: Sighting, verdict: str, grows: bool, vouched: bool) -> float:
        """How long a finished-looking file must stand still before its unended last line counts as a row."""
        if verdict == "torn":
            return math.inf
        if verdict == "whole" or vouched or (self._is_sealed(seen) and verdict != "short"):
            return 0.0
        if verdict == "short":
            return LONG_DOUBT_S
        return self._patience(LONG_DOUBT_S if grows or verdict == "unlikely" else DOUBT_S)

    def _marker(self, folder: str) -> Stat | None:
        """The marker in the folder, or in the nearest one above it."""
        if folder not in self._markers:
            own = self.source.stat(posixpath.join(folder, self._model.marker or ""))
            self._markers[folder] = own or (self._marker(posixpath.dirname(folder)) if folder else None)
        return self._markers[folder]


def _head(file: IO[bytes]) -> bytes:
    """Enough of the file's start to hold its header, however many columns that names."""
    file.seek(0)
    head = file.read(rows.HEAD_BYTES)
    while len(head.splitlines()) < 3 and len(head) < rows.MAX_ROW_BYTES and (more := file.read(len(head))):
        head += more
    return head


def _went_on(file: IO[bytes], offset: int) -> bool:
    file.seek(offset - 1)
    return not set(file.read(2)) & set(b"\r\n")


def _whole(seen: Sighting, count: int, mark: str) -> Piece:
    stat = seen.stat
    return Piece(seen.path, 0, stat.size, 0, count, None, stat.size, mark, mark, stat.stamp, stat.written_s)
