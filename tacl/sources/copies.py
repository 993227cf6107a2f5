"""Turns pieces into the files that a trainer reads."""

import os
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import IO

from tacl.errors import TaclError
from tacl.sources import rows
from tacl.sources.pieces import Piece, joined
from tacl.sources.source import Source
from tacl.system import remote


def fetch(source: Source, pieces: Iterable[Piece], count: int, into: Path, *, urls: bool) -> list[str]:
    """One path for each of the `count` files, whose pieces must follow each other.

    A file of lines may grow while the trainer runs, so its rows are copied, under their header. Other local
    files are read in place. With `urls`, so are remote files of which all is wanted.
    """
    stat_of, in_place = source.stats(count), []
    paths: list[str] = []
    for path, group in groupby(pieces, key=lambda piece: piece.path):
        parts = list(group)
        last = max(parts, key=lambda piece: piece.checked)
        if ".." in path.split("/") or path.startswith("/"):
            raise TaclError(f"{remote.shown(source.url(path))} leads out of the data's folder; rename it")
        if not source.contains(last, path, stat := stat_of(path)):
            raise TaclError(f"{remote.shown(source.url(path))} was changed or deleted after the update had started")
        ranges = [(part.start, part.end) for part in joined(piece.range for piece in parts)]
        is_all = last.header is None or (stat is not None and ranges == [(last.header, stat.size)])
        if (last.header is None) if source.is_local else (urls and is_all):
            in_place.append(len(paths))
            paths.append(source.url(path))
            continue
        paths.append(str(_made_room(into / path)))
        with source.open(path) as file, open(paths[-1], "wb") as copy:
            _copy(file, copy, 0, last.header or 0)
            for start, end in ranges:
                first = start if start == last.header else rows.next_row(file, start)
                _copy(file, copy, first, end if end == ranges[-1][1] else rows.next_row(file, end))
        if not source.contains(last, path, source.stat(path)):
            raise TaclError(f"{remote.shown(source.url(path))} was changed while it was being fetched")
    # A table of labels names the images beside it, so they must be beside its copy too.
    for at in in_place if source.is_local and len(in_place) < len(paths) else ():
        link = _made_room(into / paths[at].removeprefix(source.root + "/"))
        os.symlink(paths[at], link)
        paths[at] = str(link)
    return paths


def _made_room(file: Path) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)
    return file


def _copy(file: IO[bytes], copy: IO[bytes], start: int, end: int) -> None:
    file.seek(start)
    while start < end:
        chunk = file.read(min(end - start, 4 * rows.CHUNK_BYTES))
        if not chunk:
            raise TaclError(f"{copy.name} became shorter while it was being fetched")
        start += copy.write(chunk)
