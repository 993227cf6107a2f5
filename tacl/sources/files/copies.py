"""Turns pieces into the files that a trainer reads."""

import os
import shutil
from collections.abc import Iterable
from functools import partial
from itertools import chain, compress, groupby, islice
from pathlib import Path
from typing import IO

from tacl.config.data import SourceConfig
from tacl.errors import TaclError
from tacl.sources.files import names, rows
from tacl.sources.files.tree import LOOKUPS_PER_LISTING, FileStat, Tree
from tacl.sources.pieces import Piece, joined
from tacl.sources.protocol import Fetch, Fetched, Outdated
from tacl.system import remote


class Copier:
    """Copies the wanted rows of a file of lines under its header, since it may grow while the trainer runs.

    Other local files are read in place. With `urls`, so is a remote file if all of it is wanted.
    """

    def __init__(self, tree: Tree, config: SourceConfig, fetch: Fetch) -> None:
        self._tree, self._config, self._fetch = tree, config, fetch
        # What the trainer gets for each path.
        self._given: dict[str, str] = {}
        self._in_place: dict[str, tuple[int, float, str]] = {}

    def fetch(self, pieces: Iterable[Piece]) -> Fetched:
        tree, rest = self._tree, iter(pieces)
        first = list(islice(rest, LOOKUPS_PER_LISTING + 1))
        stat_of = tree.stats(len(first))
        for path, group in groupby(chain(first, rest), key=lambda piece: piece.path):
            try:
                self._add(path, list(group), stat_of(path))
            except (FileNotFoundError, EOFError):
                raise Outdated(f"{self._shown(path)} was changed or deleted while it was being fetched") from None
            except OSError as error:
                raise OSError(error.errno, f"{self._shown(path)}: {error.strerror or error}") from None
        # A table of labels names the images beside it, so they must be beside its copy too.
        for path in self._in_place if tree.is_local and len(self._in_place) < len(self._given) else ():
            os.symlink(tree.url(path), self._make_target(path))
        return Fetched(list(self._given.values()), self._check)

    def _add(self, path: str, parts: list[Piece], stat: FileStat | None) -> None:
        tree, since_s, last = self._tree, self._fetch.since_s, max(parts, key=lambda piece: piece.checked)
        if ".." in path[len(tree.prefix) :].split("/") or path.startswith("/"):
            raise TaclError(f"{self._shown(path)} leads out of the data's folder; rename it")
        if stat is None or not tree.contains(last, path, stat):
            raise Outdated(f"{self._shown(path)} was changed or deleted after it was listed for the update")
        ranges = [(part.start, part.end) for part in joined(piece.range for piece in parts)]
        is_cut = since_s is not None and last.first_s is not None and last.first_s < since_s
        is_full = stat.size == last.checked or (names.is_packed(path) and stat.stamp == last.stamp)
        is_all = not is_cut and (last.header is None or (is_full and ranges == [(last.header, last.checked)]))
        if is_all and (last.header is None if tree.is_local else self._fetch.urls):
            self._given[path], self._in_place[path] = tree.url(path), (stat.size, stat.written_s, stat.stamp)
            return

        def write(target: Path) -> None:
            with open(target, "wb") as copy:
                if is_all:
                    with tree.open_raw(path) as file:
                        _copy(file, copy, 0, stat.size)
                elif last.header is None:
                    self._cut_parquet(last, copy)
                else:
                    self._cut_lines(last, ranges, copy, is_cut)
            now = tree.stat(path)
            if not (now == stat or (not (is_all and names.is_packed(path)) and tree.contains(last, path, now))):
                raise Outdated(f"{self._shown(path)} was changed while it was being fetched")

        if is_cut or not self._config.gives_all:
            write(self._make_target(path))
        else:
            self._fetch.keep(
                f"{tree.url(path)} {last.fingerprint} {ranges} {is_all and stat.size}", self._make_target(path), write
            )

    def _cut_lines(self, piece: Piece, ranges: list[tuple[int, int]], target: IO[bytes], is_cut: bool) -> None:
        with self._tree.open(piece.path) as opened, opened.writing_alike(target) as copy:
            file, layout = opened.file, None
            if is_cut:
                head = file.read((piece.header or 0) + rows.HEAD_BYTES)
                layout = rows.layout_of(head, names.kind_of(piece.path), self._config.header)
            _copy(file, copy, 0, piece.header or 0)
            for start, end in ranges:
                first = start if start == piece.header else rows.next_row(file, start)
                stop = end if end == ranges[-1][1] else rows.next_row(file, end)
                if layout is None:
                    _copy(file, copy, first, stop)
                    continue
                file.seek(first)
                write = partial(self._write_recent, copy, layout, piece.time)
                write(layout.filled([layout.count(file, stop - first, write)[2]]))

    def _write_recent(self, copy: IO[bytes], layout: rows.Layout, column: str, found: list[bytes]) -> None:
        since_s = self._fetch.since_s or 0.0
        copy.write(b"".join(compress(found, (time_s >= since_s for time_s in layout.times_s(found, column)))))

    def _cut_parquet(self, piece: Piece, target: IO[bytes]) -> None:
        from pyarrow import parquet as files

        from tacl.sources import parquet

        with self._tree.open(piece.path) as opened, opened.writing_alike(target) as copy:
            file = files.ParquetFile(opened.file, pre_buffer=False)
            with files.ParquetWriter(copy, file.schema_arrow) as writer:
                for batch in file.iter_batches(parquet.BATCH_ROWS, use_threads=False):
                    writer.write(batch.filter(parquet.times_s(batch, piece.time) >= (self._fetch.since_s or 0.0)))

    def _make_target(self, path: str) -> Path:
        """The local path for a file's copy, with its folders made.

        A bucket may have both the keys "day1" and "day1/p.csv". The copy of the first is then moved to another folder.
        """
        into, prefix = self._fetch.into, self._tree.prefix
        file = into / path[len(prefix) :]
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            clash = next(parent for parent in file.parents if parent.is_file())
            (aside := into.with_name(f"{into.name}-{len(self._given)}") / clash.relative_to(into)).parent.mkdir(
                parents=True
            )
            self._given[prefix + str(clash.relative_to(into))] = str(shutil.move(clash, aside))
            file.parent.mkdir(parents=True)
        file.unlink(missing_ok=True)
        self._given[path] = str(file)
        return file

    def _check(self) -> None:
        """Raise Outdated if a file read in place has changed. If it is gone, the trainer has read it or failed."""
        stat_of = self._tree.stats(len(self._in_place))
        for path, (size, written_s, stamp) in self._in_place.items():
            now = stat_of(path)
            if now and ((now.size, now.written_s) != (size, written_s) if self._tree.is_local else now.stamp != stamp):
                raise Outdated(f"{self._shown(path)} was changed while the trainer ran")

    def _shown(self, path: str) -> str:
        return remote.shown(self._tree.url(path))


def _copy(file: IO[bytes], copy: IO[bytes], start: int, end: int) -> None:
    file.seek(start)
    while start < end:
        if not (chunk := file.read(min(end - start, 4 * rows.CHUNK_BYTES))):
            raise EOFError
        start += copy.write(chunk)
