"""Decides how much of a file is complete. In doubt it waits, so that nothing half-written is passed on."""

import math
import os
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import replace as with_fields
from functools import partial
from typing import IO, NamedTuple

import structlog
from msgspec.structs import replace

from tacl.config.data import SourceConfig
from tacl.errors import TaclError
from tacl.sources.files import content, names, rows
from tacl.sources.files.content import Content
from tacl.sources.files.row_summary import RowSummary
from tacl.sources.files.sketches import RowHashes
from tacl.sources.files.tree import ARCHIVED, FileStat, Tree, local_stat
from tacl.sources.files.writers import has_writer
from tacl.sources.pieces import Piece
from tacl.sources.protocol import FileEvent

log = structlog.get_logger()

# How long a file must be unchanged: once its writer has closed it, and if it is unknown whether it has a writer.
SETTLE_S, BLIND_SETTLE_S = 1.0, 30.0
# For this long, a new file of lines that is open, or that ends mid-line, is taken for an unfinished copy.
DOUBT_S = 10.0
# A last line with no line end waits this long if its file has been growing, or if it looks cut short.
LONG_DOUBT_S = 600.0
# How long to wait for a file that has become shorter, since a longer copy may be overwriting it.
SHRUNK_S = 30.0


class FileState(NamedTuple):
    """What is known of a file apart from its bytes."""

    path: str
    stat: FileStat
    # How long it has been unchanged, and how long it has been incomplete.
    still_s: float
    waited_s: float
    # The last notification about it, if any.
    event: FileEvent | None = None


class ReadResult(NamedTuple):
    """`complete` has all of a file's rows that may be learnt so far.

    `why` says why there may be more. The file should be read again in `again_s`, even if it does not change.
    """

    complete: Piece | None
    why: str = ""
    again_s: float = math.inf
    # Whether the file stays incomplete until a person mends it.
    is_stuck: bool = False
    # The hashes of all its rows. Only if this read began at the first row, and each row is to be learnt once.
    hashes: RowHashes | None = None


class FileReader:
    """Use one for a single pass over a source, since it caches the marker files that it finds.

    `similar_file` returns a known file of lines with one of the given leads. A file that begins like it is cut into
    rows like it, whatever its name.
    """

    def __init__(
        self, tree: Tree, config: SourceConfig, similar_file: Callable[[Iterable[str]], Piece | None] | None = None
    ) -> None:
        self.tree, self._config, self._similar_file = tree, config, similar_file
        self._time = config.time if config.window_s else None
        self._markers: dict[str, FileStat | None] = {}

    def is_identified_by_etag(self, path: str) -> bool:
        """Whether the object need not be read. Its ETag shows any change, and only matching renames needs content."""
        return self.tree.is_atomic and self._config.gives_all and self._is_blob(path)

    def _is_blob(self, path: str) -> bool:
        """Whether neither its name nor the config says that the file has rows."""
        return names.kind_of(path) == "other" and not self._config.lines and not names.may_be_json(path)

    def lacks_times(self, piece: Piece) -> bool:
        return bool(self._time) and piece.time != self._time and names.kind_of(piece.path) not in ("other", "text")

    def read(self, seen: FileState, before: Piece | None) -> ReadResult:
        """Find the complete rows, counting on from the earlier result `before`. Raises OSError or TaclError."""
        path, stat = seen.path, seen.stat
        before = None if before and self.lacks_times(before) else before
        if stat.stamp.endswith(ARCHIVED):
            if before and not self._config.gives_all and self.tree.contains(before, path, stat):
                return ReadResult(before)
            self._check_restored(path)
        if before and before.stamp == stat.stamp and (before.end == stat.size or names.is_packed(path)):
            return ReadResult(before)
        if not stat.size and not before:
            return ReadResult(None)
        if path.splitlines() != [path]:
            raise TaclError("its name has a line break, so it cannot be listed for a trainer; rename it")
        marker = self._marker(posixpath.dirname(path)) if self._config.marker else None
        if self._config.marker and not marker:
            return ReadResult(None, f"its folder has no {self._config.marker} yet", SETTLE_S + seen.waited_s / 10)
        if self.is_identified_by_etag(path):
            mark = content.digest(stat.stamp.removesuffix(ARCHIVED).encode())
            return ReadResult(Piece(path, 0, stat.size, 0, 1, None, stat.size, mark, mark, stat.stamp, stat.written_s))
        is_finished = self.tree.is_atomic or (marker is not None and marker.changed_s >= stat.changed_s)
        with self.tree.open_raw(path) as raw:
            settling = self._settling_wait(seen, raw, is_finished)
            if settling[0] > 0 and names.is_packed(path):
                return ReadResult(None, settling[1], settling[0])
            try:
                with content.content_of(raw, path) as opened:
                    result = self._read(seen, opened, before, settling, is_finished)
            except EOFError:
                result = _end_missing(seen)
        now = self.tree.stat(path) if not self.tree.is_atomic or result.complete is None else stat
        may_grow = not is_finished and result.complete is not None and result.complete.header is not None
        if now and (now.stamp == stat.stamp or (may_grow and now.size > stat.size)):
            return result
        return ReadResult(None, "it is being written", SETTLE_S)

    def read_blob(self, path: str, stat: FileStat, still_s: float) -> Piece | None:
        """A faster `read` for a small, local, uncompressed file without rows. None if the file needs `read`.

        `still_s` is how long it has been unchanged. The piece is returned only if the file is plainly complete.
        """
        size = stat.size
        if not (0 < size <= content.SAMPLE_BYTES and self._is_blob(path) and path.isprintable()) or self._config.marker:
            return None
        try:
            descriptor = os.open(self.tree.url(path), os.O_RDONLY)
            try:
                writer = has_writer(descriptor) if self.tree.sees_all_writes else None
                if writer or still_s < self._settle_s(BLIND_SETTLE_S if writer is None else SETTLE_S):
                    return None
                data = os.read(descriptor, size)
                if len(data) != size or local_stat(os.fstat(descriptor)).stamp != stat.stamp:
                    return None
            finally:
                os.close(descriptor)
        except OSError:
            return None
        if self._similar_file and self._similar_file(rows.possible_leads(data[: rows.HEAD_BYTES])):
            return None  # It is a file of lines that was rotated to another name.
        digest = content.digest(data)
        return Piece(path, 0, size, 0, 1, None, size, digest, digest, stat.stamp, stat.written_s)

    def _read(
        self, seen: FileState, opened: Content, before: Piece | None, settling: tuple[float, str], is_finished: bool
    ) -> ReadResult:
        (wait_s, why), path, stat = settling, seen.path, seen.stat
        if before and not self.tree.contains(before, path, stat, opened):
            if stat.size < before.checked and opened.is_raw and not is_finished:
                wait_s = max(wait_s, self._settle_s(SHRUNK_S) - seen.still_s)
            if wait_s > 0:
                return ReadResult(None, why, wait_s)
            before = None
        if not stat.size:
            return ReadResult(None)
        if before and before.header is None and not self._config.gives_all:
            return ReadResult(replace(before, stamp=stat.stamp))
        if found := self._layout(path, opened.file, before):
            size = stat.size if opened.is_raw else self.tree.prefixes(path, stat).fingerprint(opened.file, math.inf)[1]
            before = before if before and before.header is not None else None
            return self._read_lines(
                seen, opened.file, size, *found, before, settling, is_finished or opened.packer is not None
            )
        return ReadResult(None, why, wait_s) if wait_s > 0 else self._read_whole(seen, opened)

    def _layout(self, path: str, file: IO[bytes], before: Piece | None) -> tuple[bytes, rows.Layout] | None:
        """The first bytes of a file of lines, and how it is cut into rows. None for any other file."""
        kind = names.kind_of(path)
        if kind == "parquet":
            return None
        if kind == "other" and self._config.lines:
            kind = "text"
        if kind == "other" and not (self._similar_file or before or names.may_be_json(path)):
            return None
        start = _FileHead(file)
        known = (
            before
            if before and before.header is not None
            else self._similar_file(start.leads())
            if self._similar_file
            else None
        )
        if kind == "other" and names.may_be_json(path) and rows.are_json_lines(path, start.head):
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

    def _settle_s(self, default_s: float) -> float:
        return default_s if self._config.settle is None else self._config.settle

    def _was_finalised(self, seen: FileState) -> bool:
        """Whether it was renamed, or had its time restored by a copy. Both happen only to a finished file."""
        return self.tree.sees_all_writes and (seen.event == "renamed" or seen.stat.changed_s > seen.stat.written_s)

    def _settling_wait(self, seen: FileState, file: IO[bytes], is_finished: bool) -> tuple[float, str]:
        """How much longer to wait before the file counts as finished, and why."""
        writer = has_writer(file.fileno()) if self.tree.sees_all_writes else None
        if writer is None and (seen.event == "closed" or self._was_finalised(seen)):
            writer = False
        elif writer is None and seen.event == "written" and seen.still_s < LONG_DOUBT_S:
            writer = True
        if writer:
            return SETTLE_S + min(seen.still_s / 10, 60), "a program has it open for writing"
        settle_s = 0.0 if is_finished else self._settle_s(BLIND_SETTLE_S if writer is None else SETTLE_S)
        return settle_s - seen.still_s, "it has only just changed"

    def _read_whole(self, seen: FileState, opened: Content) -> ReadResult:
        """One piece for a file that is not made of lines, and so is learnt all at once."""
        path, stat, summary = seen.path, seen.stat, None
        if names.kind_of(path) == "parquet":
            summary = RowSummary(self._config)
            if not summary.add_parquet(opened):
                return _end_missing(seen)
        if self.tree.is_atomic and self._config.gives_all:
            mark, size = content.digest(stat.stamp.removesuffix(ARCHIVED).encode()), stat.size
            lead = mark
        else:
            wanted = stat.size if opened.is_raw else math.inf
            mark, size = self.tree.prefixes(path, stat).fingerprint(opened.file, wanted)
            lead = mark if size <= content.SAMPLE_BYTES else content.sample(opened.file, size)
        piece = Piece(
            path, 0, size, 0, summary.rows if summary else 1, None, size, mark, lead, stat.stamp, stat.written_s
        )
        if summary is None:
            return ReadResult(piece)
        return ReadResult(summary.described(piece, None), hashes=summary.hashes) if summary.rows else ReadResult(None)

    def _read_lines(
        self,
        seen: FileState,
        file: IO[bytes],
        size: int,
        head: bytes,
        layout: rows.Layout,
        before: Piece | None,
        settling: tuple[float, str],
        is_finished: bool,
    ) -> ReadResult:
        """Count the rows after `before`, and decide whether a last line without a line end is complete."""
        wait_s, why = settling
        header, summary, is_stuck = layout.header, RowSummary(self._config), False
        start, count = (rows.next_row(file, before.end), before.rows_through) if before else (header, 0)
        # Once a file has shown that it grows by whole lines, they need not wait for the rest.
        grows = before is not None and start == before.end
        doubt_left_s = 0.0 if grows else self._settle_s(DOUBT_S) - seen.waited_s
        if wait_s > 0 and doubt_left_s > 0:
            return ReadResult(None, why, min(wait_s, doubt_left_s))
        if before and start > before.end and _row_continued(file, before.end):
            log.warning("a row that had been taken as whole went on", file=seen.path, row=count, see='"settle"')
        file.seek(start)
        add_lines = partial(summary.add_lines, layout=layout)
        more, taken, rest = layout.count(file, max(size - start, 0), add_lines, is_to_the_end=True)
        count, end = count + more, start + taken
        if not layout.filled([rest]):
            wait_s, why = math.inf, ""
        elif wait_s <= 0:
            doubt_s = self._last_line_wait_s(seen, layout.judge_last(rest), grows, is_finished)
            wait_s, why = doubt_s - seen.still_s, "its last line has no end"
            fresh_s = self._settle_s(DOUBT_S) - seen.still_s
            if wait_s <= 0:
                summary.add_lines([rest], layout)
                count, end, wait_s, why = count + 1, end + len(rest), math.inf, ""
            elif not grows and not is_finished and fresh_s > 0 and doubt_left_s > -DOUBT_S:
                # If it stays so for longer, it is not a copy but a stream that pauses mid-line, and its rows are taken.
                return ReadResult(None, why, fresh_s)
            elif wait_s == math.inf and (wait_s := (DOUBT_S if b"\n" in rest else LONG_DOUBT_S) - seen.still_s) <= 0:
                problem = "a quote is left open" if layout.delimiter else "the JSON is broken"
                why = f"line {_line_at(file, end):,}: {problem}, so the rows from there on are not learnt; mend it"
                wait_s, is_stuck = math.inf, True
        if not count or end > size:
            return ReadResult(None, why, wait_s, is_stuck)
        mark, stat = self.tree.prefixes(seen.path, seen.stat).fingerprint(file, end)[0], seen.stat
        lead = rows.lead_of(head, layout)
        piece = Piece(seen.path, header, end, 0, count, header, end, mark, lead, stat.stamp, stat.written_s)
        return ReadResult(summary.described(piece, before), why, wait_s, is_stuck, None if before else summary.hashes)

    def _last_line_wait_s(self, seen: FileState, verdict: str, grows: bool, is_finished: bool) -> float:
        """How long a finished-looking file must be unchanged before a last line with no line end counts as a row."""
        if verdict == "torn":
            return math.inf
        if verdict == "whole" or is_finished or (self._was_finalised(seen) and verdict != "short"):
            return 0.0
        if verdict == "short":
            return LONG_DOUBT_S
        return self._settle_s(LONG_DOUBT_S if grows or verdict == "unlikely" else DOUBT_S)

    def _marker(self, folder: str) -> FileStat | None:
        """The marker in the folder, or in the nearest one above it."""
        if folder not in self._markers:
            own = self.tree.stat(posixpath.join(folder, self._config.marker or ""))
            self._markers[folder] = own or (
                self._marker(posixpath.dirname(folder)) if len(folder) > len(self.tree.prefix) else None
            )
        return self._markers[folder]


class _FileHead:
    """A file's first bytes, which are read only if they are needed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._head = file, b""

    @property
    def head(self) -> bytes:
        """Enough bytes to hold the file's header, however many columns that names."""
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


def _end_missing(seen: FileState) -> ReadResult:
    if seen.still_s < LONG_DOUBT_S:
        return ReadResult(None, "its end is missing", LONG_DOUBT_S - seen.still_s)
    return ReadResult(None, "its end is missing; write it again, or delete it", is_stuck=True)


def _line_at(file: IO[bytes], offset: int) -> int:
    file.seek(0)
    starts = range(0, offset, rows.CHUNK_BYTES)
    return 1 + sum(file.read(min(rows.CHUNK_BYTES, offset - start)).count(b"\n") for start in starts)


def _row_continued(file: IO[bytes], offset: int) -> bool:
    """Whether a last line that was taken as a whole row, up to `offset`, has since become longer."""
    file.seek(offset - 1)
    return not set(file.read(2)) & set(b"\r\n")
