"""A Delta table as a source. deltalake knows its state; a commit that only adds files is read from the log itself."""

import json
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import deltalake
import duckdb
import numpy as np
import pyarrow as pa
from pyarrow import parquet as files

from tacl.config.data import SourceConfig
from tacl.errors import TaclError
from tacl.sources import parquet, times
from tacl.sources.files.tree import Tree
from tacl.sources.pieces import Piece
from tacl.sources.protocol import Catalog, CatalogContext, Fetch, Fetched, Outdated, SourceReport
from tacl.sources.tables.catalog import NewRowsCatalog, WholeTableCatalog
from tacl.sources.tables.hashes import Hashes
from tacl.sources.tables.increments import fetch_increments
from tacl.sources.tables.rows import Chunk, Scan
from tacl.views.data import Extent

# DuckDB only hashes rows here, so it starts no thread, writes no file and fetches no extension.
_DUCKDB: Any = {"threads": 1, "autoinstall_known_extensions": False, "temp_directory": ""}
_CHANGED_ROWS = re.compile(r"num(target)?(rows(inserted|updated|deleted)|(updated|deleted)rows)")


class _DataFile(NamedTuple):
    path: str
    partition: dict[str, Any]
    rows: int | None
    # Whether the file can be read directly: it has no deletion vector, and lies in the table's folder.
    is_plain: bool


class _Commit(NamedTuple):
    version: int
    stamp: str
    # Files with rows that the table did not have. A compaction has none.
    added: list[_DataFile]
    removes_rows: bool
    changes_schema: bool
    info: dict[str, Any]

    @property
    def changes_data(self) -> bool:
        return bool(self.added) or self.removes_rows

    @property
    def only_appends(self) -> bool:
        return not self.removes_rows and not self.changes_schema and all(file.is_plain for file in self.added)

    @property
    def changed_rows(self) -> int:
        metrics = (self.info.get("operationMetrics") or {}).items()
        told = [int(value) for name, value in metrics if _CHANGED_ROWS.fullmatch(name.replace("_", "").lower())]
        return sum(told) if told and self.removes_rows else sum(file.rows or 0 for file in self.added)


class DeltaSource:
    has_log = True

    def __init__(self, config: SourceConfig, tree: Tree) -> None:
        self.config, self._tree, self.poll_s = config, tree, 1.0 if tree.is_local else 10.0
        # A cursor, the schema at that cursor, and whether the table uses column mapping.
        self._layout: tuple[str, Any, bool] | None = None

    def catalog(self, context: CatalogContext) -> Catalog:
        return (
            WholeTableCatalog(_DeltaSummary(self), self.config)
            if self.config.gives_all
            else NewRowsCatalog(self, self.config, context)
        )

    def still_has(self, pieces: Iterable[Piece]) -> bool:
        return all(piece.lead.startswith(piece.fingerprint + "rows") for piece in pieces)

    def inspect(self) -> SourceReport:
        with self.as_os_errors():
            self.open()
        return SourceReport()

    def fetch(self, pieces: Iterable[Piece], fetch: Fetch) -> Fetched:
        if not self.config.gives_all:
            return fetch_increments(self, self.config.name, pieces, fetch)
        if (piece := next(iter(pieces), None)) is None:
            return Fetched()
        try:
            with self.as_os_errors():
                if not piece.stamp.isdecimal() or not self.commit(int(piece.stamp)):
                    raise FileNotFoundError
                table = self.open(int(piece.stamp))
                if not piece.fingerprint.startswith(table.metadata().id):
                    raise FileNotFoundError
                return self._fetch_version(table, fetch)
        except FileNotFoundError:
            raise Outdated(f"{self.config.shown} no longer has its version {piece.stamp}") from None

    def everything(self) -> Scan:
        with self.as_os_errors():
            table = self.open()
            schema, version = _schema(table), table.version()
            cursor = self.cursor_at(version)
            self._layout = cursor, schema, _has_mapping(table)
        return Scan(self._chunks(_scanned(table, schema)), cursor, version)

    def after(self, cursor: str) -> Scan | None:
        commits = self.commits_after(cursor)
        if commits is None or not all(commit.only_appends for commit in commits):
            return None
        version, added = _version_of(cursor), [file for commit in commits for file in commit.added]
        end = json.dumps(commits[-1][:2]) if commits else cursor
        layout = self._layout if self._layout and self._layout[0] == cursor else None
        if not added:
            self._layout = layout and (end, *layout[1:])
            return Scan((chunk for chunk in list[Chunk]()), end, _version_of(end))
        if layout is None:
            with self.as_os_errors():
                layout = cursor, _schema(table := self.open(version)), _has_mapping(table)
        _, schema, has_mapping = layout
        self._layout = end, schema, has_mapping
        tables = (table for file in added for table in self._read(file, schema))
        return None if has_mapping else Scan(self._chunks(tables), end, _version_of(end))

    def count_before(self, cursor: str) -> int:
        raise NotImplementedError("the log tells of every change")

    def may_have_updated(self, cursor: str) -> bool:
        commits = self.commits_after(cursor)
        return commits is None or any(
            each.removes_rows and each.added and each.info.get("operation") != "DELETE" for each in commits
        )

    def open(self, version: int | None = None) -> Any:
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        options = (
            {"endpoint_url": endpoint, "allow_http": "true"} if endpoint and self._tree.root.startswith("s3") else None
        )
        return deltalake.DeltaTable(self._tree.root, version, storage_options=options)

    def cursor_at(self, version: int) -> str:
        """A cursor is a version with the stamp of its log file, which tells a replaced table from the original."""
        stat = self._tree.stat(self._log_path(version))
        return json.dumps([version, stat.stamp if stat else ""])

    def commits_after(self, cursor: str) -> list[_Commit] | None:
        """The commits since the cursor. None if the log has been cleaned up since, or the table was replaced."""
        version, found = _version_of(cursor), list[_Commit]()
        if self.cursor_at(version) != cursor or cursor.endswith('""]'):
            return None
        while commit := self.commit(version + len(found) + 1):
            found.append(commit)
        return found

    def commit(self, version: int) -> _Commit | None:
        if (stat := self._tree.stat(path := self._log_path(version))) is None:
            return None
        with self.as_os_errors(), self._tree.open_raw(path) as file:
            actions = [json.loads(line) for line in file.read().splitlines() if line.strip()]

        def of_kind(kind: str) -> list[Any]:
            return [action[kind] for action in actions if action.get(kind) and action[kind].get("dataChange", True)]

        added = [
            _DataFile(
                unquote(add["path"]),
                add.get("partitionValues") or {},
                json.loads(add.get("stats") or "{}").get("numRecords"),
                not add.get("deletionVector") and _is_relative(add["path"]),
            )
            for add in of_kind("add")
        ]
        info: dict[str, Any] = next(iter(of_kind("commitInfo")), {})
        return _Commit(
            version, stat.stamp, added, bool(of_kind("remove")), bool(of_kind("metaData") or of_kind("protocol")), info
        )

    def spans_s(self, table: Any, actions: Any) -> Iterator[tuple[float | None, float | None]]:
        """For each file, the times of its first and last row, or None where the log does not have them."""
        names = actions.schema.names
        if self.config.time:
            column = parquet.column_named(self.config.time, _schema(table).names)
            for first, last in ((f"partition.{column}",) * 2, (f"min.{column}", f"max.{column}")):
                if first in names:
                    # The log has times cut to the millisecond, and none for a file without statistics.
                    firsts_s, lasts_s = parquet.times_s(actions, first), parquet.times_s(actions, last) + 0.001
                    return ((None, None) if own[0] == np.inf else own for own in zip(firsts_s, lasts_s, strict=True))
            return iter([(None, None)] * actions.num_rows)
        folders = ("/".join(f"{name}={value}" for name, value in file.partition.items()) for file in _files(actions))
        found_s = [times.partition_s(folder, self.config.window_s or 0.0) for folder in folders]
        if None in found_s:
            raise TaclError('a window needs "time" to name a column of times, as the table has no date partitions')
        return zip(found_s, found_s, strict=True)

    def rows_of(self, file: _DataFile) -> int:
        if file.rows is not None:
            return file.rows
        with self._tree.open_raw(self._tree.prefix + file.path) as opened:
            return int(files.read_metadata(opened).num_rows)

    @contextmanager
    def as_os_errors(self) -> Iterator[None]:
        """Turn deltalake's errors into OSError. It has no type for a missing file, so that is told from its message."""
        try:
            yield
        except (OSError, TaclError):
            raise
        except Exception as error:
            lost = "not found" in str(error).lower()
            raise (FileNotFoundError if lost else OSError)(str(error).strip().partition("\n")[0]) from None

    def _log_path(self, version: int) -> str:
        return f"{self._tree.prefix}_delta_log/{version:020}.json"

    def _fetch_version(self, table: Any, fetch: Fetch) -> Fetched:
        schema, actions, since_s = _schema(table), pa.table(table.get_add_actions(flatten=True)), fetch.since_s
        found = list(_files(actions))
        if _has_mapping(table) or not all(file.is_plain for file in found):
            tables = (self._recent(each, table, since_s) for each in _scanned(table, schema))
            return Fetched(parquet.write_parts(tables, fetch.into), is_repeatable=False)
        spans_s = self.spans_s(table, actions) if since_s is not None else iter([(None, None)] * len(found))
        fetch.into.mkdir(parents=True, exist_ok=True)
        paths: list[Path] = []
        for file, (first_s, last_s) in sorted(zip(found, spans_s, strict=True), key=lambda each: each[0].path):
            if since_s is not None and last_s is not None and last_s < since_s:
                continue
            cut_s = since_s if since_s is not None and (first_s is None or first_s < since_s) else None
            paths.append(path := fetch.into / f"part-{len(paths):06}.parquet")
            key = f"{table.metadata().id} {file.path} {cut_s} {schema}"
            fetch.keep(key, path, partial(self._write, file, schema, table, cut_s))
        return Fetched(list(map(str, paths)))

    def _write(self, file: _DataFile, schema: Any, table: Any, since_s: float | None, target: Path) -> None:
        with files.ParquetWriter(target, schema) as writer:
            for part in self._read(file, schema):
                writer.write(self._recent(part, table, since_s))

    def _recent(self, rows: Any, table: Any, since_s: float | None) -> Any:
        """The rows that are in the window that starts at `since_s`."""
        if since_s is None:
            return rows
        if self.config.time:
            return rows.filter(parquet.times_s(rows, self.config.time) >= since_s)
        partitions = rows.select(table.metadata().partition_columns).to_pylist()
        folders = ("/".join(f"{name}={value}" for name, value in each.items()) for each in partitions)
        return rows.filter(
            pa.array(
                [(times.partition_s(each, self.config.window_s or 0.0) or 0) >= since_s for each in folders], pa.bool_()
            )
        )

    def _read(self, file: _DataFile, schema: Any) -> Iterator[Any]:
        """A file's rows in the table's schema: with its partition's columns, and nulls in columns added later."""
        with self._tree.open_raw(self._tree.prefix + file.path) as opened:
            for batch in files.ParquetFile(opened, pre_buffer=False, coerce_int96_timestamp_unit="us").iter_batches(
                parquet.BATCH_ROWS, use_threads=False
            ):
                columns = [
                    pa.repeat(_partition_value(file.partition[field.name], field.type), batch.num_rows)
                    if field.name in file.partition
                    else batch.column(field.name).cast(field.type)
                    if field.name in batch.schema.names
                    else pa.nulls(batch.num_rows, field.type)
                    for field in schema
                ]
                yield pa.Table.from_arrays(columns, schema=schema)

    def _chunks(self, tables: Iterator[Any]) -> Generator[Chunk, None, None]:
        with self.as_os_errors(), duckdb.connect(config=_DUCKDB) as database:
            database.execute("SET TimeZone = 'UTC'")
            for table in tables:
                names = table.schema.names
                # An empty cell adds nothing, so a column that is added changes no row until it has a value.
                cells = ", ".join(f"'{at}=' || c{at}::VARCHAR" for at in range(len(names)))
                key = next((at for at, name in enumerate(names) if name.lower() == "id"), 0)
                database.register("batch", table.rename_columns([f"c{at}" for at in range(len(names))]))
                hashes = f"md5_number_lower(concat_ws(chr(31), {cells})) AS content, md5_number_lower(concat(c{key}))"
                query = f"SELECT {hashes} AS key FROM batch"
                found = database.execute(query).fetchnumpy()
                yield Chunk(Hashes(found["content"], found["key"]), table.nbytes, partial(table.slice, 0))


class _DeltaSummary:
    """The `TableSummary` of a Delta table, from its log alone. An append costs only the reading of its commit."""

    def __init__(self, source: DeltaSource) -> None:
        self._source, self.poll_s = source, source.poll_s
        self._cursor: str | None = None
        # The table's id, and the last version that changed its data.
        self._id, self._data_version = "", 0
        self._rows = self._files = self.changes = 0
        # Each file's rows and times, for a window.
        self._spans: list[tuple[int, float | None, float | None]] = []

    def look(self, now_s: float) -> None:
        source = self._source
        commits = source.commits_after(self._cursor) if self._cursor else None
        self.changes += sum(commit.changed_rows for commit in commits or ())
        if commits is not None and all(commit.only_appends for commit in commits):
            added = [file for commit in commits for file in commit.added]
            if not added or source.config.window_s is None:
                self._rows, self._files = self._rows + sum(map(source.rows_of, added)), self._files + len(added)
                self._data_version = max([self._data_version, *(each.version for each in commits if each.changes_data)])
                self._cursor = json.dumps(commits[-1][:2]) if commits else self._cursor
                return
        with source.as_os_errors():
            self._count(source.open())

    def extent(self, since_s: float | None) -> Extent:
        rows = self._rows
        if since_s is not None:
            shares = ((count, times.share_since(first_s, last_s, since_s)) for count, first_s, last_s in self._spans)
            rows = sum(max(round(count * share), share > 0) for count, share in shares)
        digest = f"{self._id}.{self._data_version}"
        return Extent(rows, self._files, self._rows, since_s, digest, _version_of(self._cursor or "[0]"))

    def _count(self, table: Any) -> None:
        source, actions, version = self._source, pa.table(table.get_add_actions(flatten=True)), table.version()
        counts = list(map(source.rows_of, _files(actions)))
        if source.config.window_s is not None:
            self._spans = [
                (count, *span_s) for count, span_s in zip(counts, source.spans_s(table, actions), strict=True)
            ]
        self._data_version = version
        while self._data_version and (commit := source.commit(self._data_version)) and not commit.changes_data:
            self._data_version -= 1
        self._id, self._rows, self._files = table.metadata().id, sum(counts), len(counts)
        self._cursor = source.cursor_at(version)


def _version_of(cursor: str) -> int:
    version = json.loads(cursor)[0]
    return version if isinstance(version, int) else -1


def _schema(table: Any) -> Any:
    return pa.schema([field.remove_metadata() for field in pa.schema(table.schema().to_arrow())])


def _has_mapping(table: Any) -> bool:
    return bool(table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none")


def _is_relative(path: str) -> bool:
    return ":/" not in path and not path.startswith("/") and ".." not in unquote(path).split("/")


def _files(actions: Any) -> Iterator[_DataFile]:
    names = [name for name in actions.schema.names if not name.startswith(("min.", "max.", "null_count."))]
    for add in actions.select(names).to_pylist():
        partition = {
            name.removeprefix("partition."): value for name, value in add.items() if name.startswith("partition.")
        }
        deleted, rows = add.get("deletion_vector.cardinality") or 0, add["num_records"]
        yield _DataFile(
            unquote(add["path"]), partition, rows and rows - deleted, not deleted and _is_relative(add["path"])
        )


def _scanned(table: Any, schema: Any) -> Iterator[Any]:
    """All rows as Arrow tables, with small batches joined. It yields at least one table."""
    batches: list[Any] = []
    for batch in pa.RecordBatchReader.from_stream(table.scan()):
        batches.append(pa.table(batch).select(schema.names).cast(schema))
        if len(batches) >= 1000 or sum(map(len, batches)) >= parquet.BATCH_ROWS:
            yield pa.concat_tables(batches)
            batches = []
    yield pa.concat_tables([schema.empty_table(), *batches])


def _partition_value(value: Any, kind: Any) -> Any:
    """A partition's value as an Arrow scalar of that type. The log has every value as text."""
    if not isinstance(value, str) or pa.types.is_string(kind):
        return pa.scalar(None if value == "" else value, kind)
    if pa.types.is_timestamp(kind):
        return pa.scalar(round(times.seconds([value], "partition")[0] * 1e6), pa.timestamp("us", kind.tz)).cast(kind)
    return pa.scalar(value or None, pa.string()).cast(kind)
