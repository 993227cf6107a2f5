"""Excluded data in the sources: what a path matches, which versions have learnt it, and how it is left out."""

import os
import posixpath
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tacl.bus.messages import new_id
from tacl.config import locate
from tacl.config.data import MAIN, SourceConfig
from tacl.core.units import show_names
from tacl.errors import TaclError
from tacl.sources.files.source import Files
from tacl.sources.files.tree import Visitor
from tacl.sources.kinds import open_source
from tacl.sources.patterns import Patterns, partition, shown
from tacl.sources.pieces import Piece, prefix_of, source_of
from tacl.sources.protocol import Fetch, Fetched, Source
from tacl.store import ModelStore, provenance
from tacl.store.ledger import Ledger
from tacl.store.records import Held, Version


class Found(NamedTuple):
    """What some patterns match."""

    # The files that they match in the sources now.
    files: int
    # For each table with such rows, the first of its own versions that may have had them.
    tables: dict[str, int]
    # The matching files that have rows, each with a sketch of those.
    samples: list[Piece]
    # How many learnt files with rows are gone and left no sketch, so that copies of their rows cannot be recognised.
    untraceable: int


def pattern_of(path: str, sources: Sequence[SourceConfig], project: Path) -> str:
    """`path` is absolute, a URL, or relative to the project's folder or else to its source, as in "labels:a.csv"."""
    configs, source = {each.name: each for each in sources}, None
    name, colon, rest = path.partition(":")
    if colon and name in configs and not rest.startswith("//"):
        source, path = name, rest
    whole = locate(path, project).removeprefix("file://").rstrip("/")
    roots = {each.name: _root(each) for each in sources if isinstance(each.data, str) and source in (None, each.name)}
    inside = [(root, name) for name, root in roots.items() if f"{whole}/".startswith(f"{root}/")]
    if inside:
        root, source = max(inside, key=lambda each: len(each[0]))
        path = whole[len(root) + 1 :]
    elif "://" in path or os.path.isabs(path):
        places = ", ".join(each.shown for each in sources if source in (None, each.name))
        raise TaclError(f"{_safe(path)} is not in the model's data, which is {places}")
    path = posixpath.normpath(path)
    if path == "." or path.split("/")[0] == "..":
        raise TaclError(f"name a file, a folder or a partition inside {configs[source or MAIN].shown}, not {path!r}")
    return prefix_of(source or MAIN) + path


def find(patterns: Sequence[str], sources: Sequence[SourceConfig], ledger: Ledger) -> Found:
    """Raises TaclError for a pattern that matches nothing now and nothing that was learnt, as after a typing error."""
    from tacl.sources.files.excluded_rows import samples_of

    files, tables, samples, untraceable = 0, {}, list[Piece](), 0
    for config in sources:
        if not (own := [pattern for pattern in patterns if source_of(pattern) == config.name]):
            continue
        source = open_source(config)
        if isinstance(source, Files):
            matches = Patterns(own).match
            there = [path for path, _ in source.tree.scan(source.tree.prefix, Visitor()) if matches(path)]
            learnt = {piece.path: piece.whole for piece, _ in ledger.entries() if matches(piece.path)}
            known = {*there, *learnt}
            unmatched = [each for each in own if each not in known and not any(map(Patterns([each]).match, known))]
            files += len(there)
            sampled = {piece.path: piece for piece in samples_of(() if unmatched else there, source.tree, config)}
            samples += (piece for piece in (learnt | sampled).values() if piece.sketch)
            gone = (learnt[path] for path in learnt.keys() - set(there) if not path.startswith("/"))
            untraceable += sum(piece.rows > 1 and not piece.sketch for piece in gone)
        else:
            firsts = {pattern: _first_table_version(source, pattern) for pattern in own}
            unmatched = [pattern for pattern, first in firsts.items() if first is None]
            tables[config.name] = min(first or 0 for first in firsts.values())
        if unmatched:
            raise TaclError(f"nothing in {config.shown} matches {shown(unmatched[0])!r}, so nothing was excluded")
    return Found(files, tables, samples, untraceable)


def versions_that_learnt(
    patterns: Sequence[str], found: Found, versions: Iterable[Version], store: ModelStore, ledger: Ledger
) -> tuple[int, ...]:
    """Those that were given any of the data, and those that started from one of these. `versions` are oldest first."""
    matches = Patterns(patterns).match
    entries = [(piece, version) for piece, version in ledger.entries("state != 'repeat'") if matches(piece.path)]
    first_learners = {version for _, version in entries}
    contents = {piece.fingerprint for piece, _ in entries}
    # A compacted file has the rows of files that unknown versions learnt.
    is_compacted = any(matches(piece.path) for piece, _ in ledger.entries("state = 'learnt' AND version IS NULL"))

    def was_given(version: Version) -> bool:
        for name, first in found.tables.items():
            extent = version.extents.get(name)
            if (version.data or extent) and (extent is None or extent.version is None or extent.version >= first):
                return True
        if version.version in first_learners or (is_compacted and version.data):
            return True
        older = provenance.older_pieces(store, version) if version.restart and entries else ()
        return any(matches(piece.path) or piece.fingerprint in contents for piece in older)

    learnt: dict[int | None, None] = {}
    for version in versions:
        if version.base in learnt or was_given(version):
            learnt[version.version] = None
    return tuple(filter(None, learnt))


def hold_copies(pieces: Iterable[Piece], sources: Sequence[SourceConfig], ledger: Ledger) -> bool:
    """Hold those of an update's pieces that have an excluded file's rows, and say whether there were any.

    A piece that a person has released from such a hold passes. Raises Overtaken if the ledger was behind.
    """
    sampled = {number: each.samples for number, each in ledger.exclusions.active.items() if each.samples}
    if not sampled:
        return False
    from tacl.sources.files.excluded_rows import copies_among

    store, since = ledger.history, f"state = 'released' AND version IS NULL AND record > {max(sampled)}"
    released = {piece.fingerprint for piece, _ in ledger.entries(since)}
    listed, copies = [piece for piece in pieces if piece.fingerprint not in released], dict[Piece, str]()
    samples = [piece for listing in sampled.values() for piece in store.pieces(listing.key)]
    for config in sources:
        own = [piece for piece in samples if source_of(piece.path) == config.name]
        if own and isinstance(source := open_source(config), Files):
            wanted = (piece for piece in listed if source_of(piece.path) == config.name)
            copies |= copies_among(wanted, own, source.tree, config)
    if data := store.write_pieces(f"data/{new_id()}.jsonl", sorted(copies, key=lambda piece: piece.path)):
        originals = show_names([shown(path) for path in dict.fromkeys(copies.values())], 3)
        ledger.commit(Held(reason="excluded", data=data, detail=f"it has the excluded rows of {originals}"))
    return bool(copies)


def fetch_without(patterns: Sequence[str], config: SourceConfig, pieces: Iterable[Piece], fetch: Fetch) -> Fetched:
    """Fetch pieces, less a table's excluded rows. Excluded files are never among the pieces."""
    source, own = open_source(config), [pattern for pattern in patterns if source_of(pattern) == config.name]
    if not own or isinstance(source, Files):
        return source.fetch(pieces, fetch)
    from tacl.sources.tables.excluded import without_excluded

    return without_excluded(source.fetch(pieces, fetch), own)


def has_only_excluded_rows(
    pieces: Iterable[Piece], patterns: Sequence[str], sources: Sequence[SourceConfig], store: ModelStore
) -> bool:
    """Whether the pieces are all of tables that give each row once, and exclusions leave none of their rows."""
    names = set(map(source_of, patterns))
    tables = {each.name: each for each in sources if each.name in names and not each.gives_all and is_table(each)}
    if not tables:
        return False
    from pyarrow import parquet

    by_source: dict[str, list[Piece]] = {}
    for piece in pieces:
        if (name := source_of(piece.path)) not in tables:
            return False
        by_source.setdefault(name, []).append(piece)
    for name, own in by_source.items():
        with tempfile.TemporaryDirectory() as scratch:
            paths = fetch_without(patterns, tables[name], own, Fetch(Path(scratch, "rows"), store)).paths
            if any(parquet.read_metadata(path).num_rows for path in paths):
                return False
    return True


def is_table(config: SourceConfig) -> bool:
    return not isinstance(open_source(config), Files)


def _safe(path: str) -> str:
    return SourceConfig(data=path).shown


def _root(config: SourceConfig) -> str:
    return Files(config, None).tree.root


def _first_table_version(source: Source, pattern: str) -> int | None:
    """None if the table never had such rows. 0 if it cannot say since when it has had them."""
    from pyarrow import compute

    from tacl.sources.tables.excluded import is_value, rows_in

    if (values := partition(pattern)) is None:
        raise TaclError(
            f"{source.config.shown} is a table, whose rows move between files; "
            f'exclude a partition or a value such as "day=2027-01-02", not {shown(pattern)!r}'
        )
    table: Any = source
    has_whole_log = table.has_log and table.commit(0) is not None
    for number in count() if has_whole_log else ():
        if (commit := table.commit(number)) is None:
            break
        if any(not values.keys() <= file.partition.keys() for file in commit.added):
            break  # It is not partitioned by these columns, so its rows must be read.
        for file in commit.added:
            if all(is_value(str(file.partition[name]), value) for name, value in values.items()):
                return number
    with closing(table.everything().chunks) as chunks:
        return 0 if any(compute.any(rows_in(chunk.table(), [values])).as_py() for chunk in chunks) else None
