"""Decides how much of a file is complete. In doubt it waits, so that nothing half-written is passed on."""

import math
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import replace as with_fields
from typing import IO, NamedTuple

import structlog
from msgspec.structs import replace

from tacl.config.data import SourceConfig
from tacl.errors import TaclError
from tacl.sources.files import content, names, rows
from tacl.sources.files.content import Content
from tacl.sources.files.sketches import RowHashes
from tacl.sources.files.tally import RowTally
from tacl.sources.files.tree import ARCHIVED, Stat, Tree
from tacl.sources.files.writers import has_writer
from tacl.sources.pieces import Piece
from tacl.sources.protocol import FileEvent

log = structlog.get_logger()

# How long a file must stand still: once its writer has closed it, and where that cannot be known.
SETTLE_S, BLIND_SETTLE_S = 1.0, 30.0
# A new file of lines that is open, or stops mid-line, is taken for a copy under way for this long.
DOUBT_S = 10.0
# A last line without its end waits this long if its file has been growing, or if it looks cut short.
LONG_DOUBT_S = 600.0
# A file that has become shorter may be on its way to a longer copy of itself.
SHRUNK_S = 30.0


class Sighting(NamedTuple):
    """What is known of a file apart from its bytes."""

    path: str
    stat: Stat
    # For how long it has not changed, and for how long it has been waited for.
    still_s: float
    waited_s: float
    # The last notification about it, if any.
    event: FileEvent | None = None


class Reading(NamedTuple):
    """`complete` spans all that may be learnt so far. With a `why`, more may follow in `again_s` with no change."""

    complete: Piece | None
    why: str = ""
    again_s: float = math.inf
    # Whether the `why` will hold until a person sees to the file.
    is_stuck: bool = False
    # Of all its rows, if this reading began at the first and each row is to be learnt once.
    hashes: RowHashes | None = None


class Reader:
    """For one pass over a source, as it remembers the markers that it has looked for.

    `relative` gives a known file of lines that has one of some leads. A file that begins alike is cut alike.
    """

    def __init__(
        self, tree: Tree, config: SourceConfig, relative: Callable[[Iterable[str]], Piece | None] | None = None
    ) -> None:
        self.tree, self._config, self._relative = tree, config, relative
        self._time = config.time if config.window_s else None
        self._markers: dict[str, Stat | None] = {}

    def is_known_by_its_stamp(self, path: str) -> bool:
        """An object's ETag tells whether it has changed. Only following it to another name takes its content."""
        is_opaque = names.kind_of(path) == "other" and not self._config.lines and not _may_be_json(path)
        return self.tree.is_atomic and self._config.gives_all and is_opaque

    def lacks_times(self, piece: Piece) -> bool:
        return bool(self._time) and piece.time != self._time and names.kind_of(piece.path) not in ("other", "text")

    def read(self, seen: Sighting, before: Piece | None) -> Reading:
        """`before` is an earlier reading, which saves counting again. Raises OSError or TaclError if unreadable."""
        path, stat = seen.path, seen.stat
        before = None if before and self.lacks_times(before) else before
        if stat.stamp.endswith(ARCHIVED):
            if before and not self._config.gives_all and self.tree.contains(before, path, stat):
                return Reading(before)
            self._check_restored(path)
        if before and before.stamp == stat.stamp and (before.end == stat.size or names.is_packed(path)):
            return Reading(before)
        if not stat.size and not before:
            return Reading(None)
        if path.splitlines() != [path]:
            raise TaclError("its name has a line break, so it cannot be listed for a trainer; rename it")
        marker = self._marker(posixpath.dirname(path)) if self._config.marker else None
        if self._config.marker and not marker:
            return Reading(None, f"its folder has no {self._config.marker} yet", SETTLE_S + seen.waited_s / 10)
        if self.is_known_by_its_stamp(path):
            mark = content.digest(stat.stamp.removesuffix(ARCHIVED).encode())
            return Reading(Piece(path, 0, stat.size, 0, 1, None, stat.size, mark, mark, stat.stamp, stat.written_s))
        vouched = self.tree.is_atomic or (marker is not None and marker.changed_s >= stat.changed_s)
        with self.tree.open_raw(path) as raw:
            settling = self._settling(seen, raw, vouched)
            if settling[0] > 0 and names.is_packed(path):
                return Reading(None, settling[1], settling[0])
            try:
                with content.content_of(raw, path) as opened:
                    reading = self._read(seen, opened, before, settling, vouched)
            except EOFError:
                reading = _without_end(seen)
        now = self.tree.stat(path) if not self.tree.is_atomic or reading.complete is None else stat
        may_grow = not vouched and reading.complete is not None and reading.complete.header is not None
        if now and (now.stamp == stat.stamp or (may_grow and now.size > stat.size)):
            return reading
        return Reading(None, "it is being written", SETTLE_S)

    def _read(
        self, seen: Sighting, opened: Content, before: Piece | None, settling: tuple[float, str], vouched: bool
    ) -> Reading:
        (wait_s, why), path, stat = settling, seen.path, seen.stat
        if before and not self.tree.contains(before, path, stat, opened):
            if stat.size < before.checked and opened.is_raw and not vouched:
                wait_s = max(wait_s, self._patience(SHRUNK_S) - seen.still_s)
            if wait_s > 0:
                return Reading(None, why, wait_s)
            before = None
        if not stat.size:
            return Reading(None)
        if before and before.header is None and not self._config.gives_all:
            return Reading(replace(before, stamp=stat.stamp))
        if found := self._layout(path, opened.file, before):
            size = stat.size if opened.is_raw else self.tree.prefixes(path, stat).fingerprint(opened.file, math.inf)[1]
            before = before if before and before.header is not None else None
            return self._lines(seen, opened.file, size, *found, before, settling, vouched or opened.packer is not None)
        return Reading(None, why, wait_s) if wait_s > 0 else self._file(seen, opened)

    def _layout(self, path: str, file: IO[bytes], before: Piece | None) -> tuple[bytes, rows.Layout] | None:
        """The start of a file of lines, and how it is cut into rows."""
        kind = names.kind_of(path)
        if kind == "parquet":
            return None
        if kind == "other" and self._config.lines:
            kind = "text"
        if kind == "other" and not (self._relative or before or _may_be_json(path)):
            return None
        start = _Start(file)
        known = (
            before
            if before and before.header is not None
            else self._relative(start.leads())
            if self._relative
            else None
        )
        if kind == "other" and _may_be_json(path) and rows.are_json_lines(path, start.head):
            kind = "json"
        elif kind == "other" and known is not None:
            kind = "table" if (known.header or 0) > len(b"BOM") else "text"
        if kind == "other":
            return None
        if (head := start.head).startswith(b"\0\0"):
            raise TaclError(
                "line 1 starts with NUL bytes, as when a log is truncated under a writer that does not append; "
                "remove them, and have the writer open it for appending"
            )
        if b"\0" in head[:200].partition(b"\n")[0]:
            return None
        layout = rows.layout_of(head, kind, self._config.header)
        return head, layout if known is None else with_fields(layout, header=known.header or 0)

    def _check_restored(self, path: str) -> None:
        try:
            self.tree.system.cat_file(self.tree.url(path), 0, 1)
        except OSError:
            raise TaclError("it is archived in Glacier; restore it, or move it out of the data") from None

    def _patience(self, default_s: float) -> float:
        return default_s if self._config.settle is None else self._config.settle

    def _is_sealed(self, seen: Sighting) -> bool:
        """A rename, or a copy that restores the file's time, is the last thing that happens to a finished file."""
        return self.tree.is_near and (seen.event == "renamed" or seen.stat.changed_s > seen.stat.written_s)

    def _settling(self, seen: Sighting, file: IO[bytes], vouched: bool) -> tuple[float, str]:
        """How much longer to wait before the file counts as finished, and why."""
        writer = has_writer(file.fileno()) if self.tree.is_near else None
        if writer is None and (seen.event == "closed" or self._is_sealed(seen)):
            writer = False
        elif writer is None and seen.event == "written" and seen.still_s < LONG_DOUBT_S:
            writer = True
        if writer:
            return SETTLE_S + min(seen.still_s / 10, 60), "a program has it open for writing"
        settle_s = 0.0 if vouched else self._patience(BLIND_SETTLE_S if writer is None else SETTLE_S)
        return settle_s - seen.still_s, "it has only just changed"

    def _file(self, seen: Sighting, opened: Content) -> Reading:
        path, stat, tally = seen.path, seen.stat, None
        if names.kind_of(path) == "parquet":
            tally = RowTally(self._config)
            if not tally.add_parquet(opened):
                return _without_end(seen)
        if self.tree.is_atomic and self._config.gives_all:
            mark, size = content.digest(stat.stamp.removesuffix(ARCHIVED).encode()), stat.size
            lead = mark
        else:
            wanted = stat.size if opened.is_raw else math.inf
            mark, size = self.tree.prefixes(path, stat).fingerprint(opened.file, wanted)
            lead = mark if size <= content.SAMPLE_BYTES else content.sample(opened.file, size)
        piece = Piece(path, 0, size, 0, tally.rows if tally else 1, None, size, mark, lead, stat.stamp, stat.written_s)
        if tally is None:
            return Reading(piece)
        return Reading(tally.described(piece, None), hashes=tally.hashes) if tally.rows else Reading(None)

    def _lines(
        self,
        seen: Sighting,
        file: IO[bytes],
        size: int,
        head: bytes,
        layout: rows.Layout,
        before: Piece | None,
        settling: tuple[float, str],
        vouched: bool,
    ) -> Reading:
        wait_s, why = settling
        header, tally, is_stuck = layout.header, RowTally(self._config), False
        start, count = (rows.next_row(file, before.end), before.rows_through) if before else (header, 0)
        # Once a file has shown that it grows by whole lines, they need not wait for the rest.
        grows = before is not None and start == before.end
        patient_s = 0.0 if grows else self._patience(DOUBT_S) - seen.waited_s
        if wait_s > 0 and patient_s > 0:
            return Reading(None, why, min(wait_s, patient_s))
        if before and start > before.end and _went_on(file, before.end):
            log.warning("a row that had been taken as whole went on", file=seen.path, row=count, see='"settle"')
        file.seek(start)
        more, taken, rest = layout.count(file, max(size - start, 0), lambda found: tally.add_lines(found, layout))
        count, end = count + more, start + taken
        if not layout.filled([rest]):
            wait_s, why = math.inf, ""
        elif wait_s <= 0:
            doubt_s = self._doubt_s(seen, layout.judge_last(rest), grows, vouched)
            wait_s, why = doubt_s - seen.still_s, "its last line has no end"
            fresh_s = self._patience(DOUBT_S) - seen.still_s
            if wait_s <= 0:
                tally.add_lines([rest], layout)
                count, end, wait_s, why = count + 1, end + len(rest), math.inf, ""
            elif not grows and not vouched and fresh_s > 0 and patient_s > -DOUBT_S:
                return Reading(None, why, fresh_s)  # Later on it is no copy, but a stream that stops mid-line.
            elif wait_s == math.inf and (wait_s := (DOUBT_S if b"\n" in rest else LONG_DOUBT_S) - seen.still_s) <= 0:
                problem = "a quote is left open" if layout.delimiter else "the JSON is broken"
                why = f"line {_line_at(file, end):,}: {problem}, so the rows from there on are not learnt; mend it"
                wait_s, is_stuck = math.inf, True
        if not count or end > size:
            return Reading(None, why, wait_s, is_stuck)
        mark, stat = self.tree.prefixes(seen.path, seen.stat).fingerprint(file, end)[0], seen.stat
        lead = rows.lead_of(head, layout)
        piece = Piece(seen.path, header, end, 0, count, header, end, mark, lead, stat.stamp, stat.written_s)
        return Reading(tally.described(piece, before), why, wait_s, is_stuck, None if before else tally.hashes)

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
            own = self.tree.stat(posixpath.join(folder, self._config.marker or ""))
            self._markers[folder] = own or (
                self._marker(posixpath.dirname(folder)) if len(folder) > len(self.tree.prefix) else None
            )
        return self._markers[folder]


class _Start:
    """A file's first bytes, which are read only if they are needed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._head = file, b""

    @property
    def head(self) -> bytes:
        """Enough to hold its header, however many columns that names."""
        if not self._head:
            self._file.seek(0)
            head = self._file.read(rows.HEAD_BYTES)
            while (
                len(head.splitlines()) < 3 and len(head) < rows.MAX_ROW_BYTES and (more := self._file.read(len(head)))
            ):
                head += more
            self._head = head
        return self._head

    def leads(self) -> Iterable[str]:
        self._file.seek(0)
        yield from rows.possible_leads(self._file.read(rows.HEAD_BYTES))


def _may_be_json(path: str) -> bool:
    return "json" in path[-10:].lower() and names.unpacked(path).lower().endswith(".json")


def _without_end(seen: Sighting) -> Reading:
    if seen.still_s < LONG_DOUBT_S:
        return Reading(None, "its end is missing", LONG_DOUBT_S - seen.still_s)
    return Reading(None, "its end is missing; write it again, or delete it", is_stuck=True)


def _line_at(file: IO[bytes], offset: int) -> int:
    file.seek(0)
    starts = range(0, offset, rows.CHUNK_BYTES)
    return 1 + sum(file.read(min(rows.CHUNK_BYTES, offset - start)).count(b"\n") for start in starts)


def _went_on(file: IO[bytes], offset: int) -> bool:
    file.seek(offset - 1)
    return not set(file.read(2)) & set(b"\r\n")
