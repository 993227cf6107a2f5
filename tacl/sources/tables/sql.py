"""A table or a query of an SQL database as a source. Rows are streamed, and no connection is kept between looks."""

import hashlib
import heapq
import json
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from cachetools import LRUCache

from tacl.config.data import SourceConfig, Sql
from tacl.errors import TaclError
from tacl.sources import parquet, times
from tacl.sources.pieces import Piece
from tacl.sources.protocol import Catalog, CatalogContext, Fetch, Fetched, Outdated, SourceReport
from tacl.sources.tables.catalog import NewRowsCatalog, WholeTableCatalog
from tacl.sources.tables.hashes import Hashes, Numbers
from tacl.sources.tables.increments import fetch_increments
from tacl.sources.tables.rows import Chunk, Scan
from tacl.sources.tables.tracker import KnownRows, RowTracker
from tacl.views.data import Extent

# Each check reads this many of the latest rows again, which finds most rows that commit late without an audit.
OVERLAP_ROWS = 500
CONNECT_S = 10

_CURSORS: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, datetime, date, Decimal)}
_ARROW = {
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bool: pa.bool_(),
    date: pa.date32(),
    bytes: pa.binary(),
}
_PLAIN = (*_ARROW, Decimal, time, timedelta, list)
_encode = msgspec.msgpack.Encoder(enc_hook=str).encode


class SqlTable:
    has_log = False

    def __init__(self, config: SourceConfig, sql: Sql) -> None:
        self.config, self._sql = config, sql
        try:
            url = sa.make_url(sql.sql.replace("postgres://", "postgresql://", 1))
            options = {"connect_timeout": CONNECT_S} if url.get_driver_name().startswith("psycopg") else {}
            self._engine = sa.create_engine(url, poolclass=sa.NullPool, hide_parameters=True, connect_args=options)
        except ImportError as error:
            raise TaclError(f'its database needs the driver "{error.name}"; install that beside tacl') from None
        except (sa.exc.ArgumentError, ValueError):
            raise TaclError('"sql" is not a URL that SQLAlchemy knows; write a password\'s "@" as "%40"') from None
        self._file = url.database if url.get_backend_name() == "sqlite" and "uri" not in url.query else None
        self._secrets = [
            str(each) for each in (url.password, *(url.query.get(key) for key in ("password", "pwd"))) if each
        ]
        self.poll_s = 2.0 if self._file else 5.0
        self._schema, _, self._table = (sql.table or "").rpartition(".")
        query = (sql.query or "").strip().rstrip(";").replace(":", r"\:")
        self._from = sa.text(f"({query}\n) AS source") if query else sa.table(self._table, schema=self._schema or None)
        self._reflected: tuple[list[str], dict[str, Any]] | None = None

    def catalog(self, context: CatalogContext) -> Catalog:
        return (
            WholeTableCatalog(_SqlSummary(self), self.config)
            if self.config.gives_all
            else NewRowsCatalog(self, self.config, context)
        )

    def fetch(self, pieces: Iterable[Piece], fetch: Fetch) -> Fetched:
        if not self.config.gives_all:
            return fetch_increments(self, self.config.name, pieces, fetch)
        expected, given = sum(piece.rows for piece in pieces), 0

        def tables() -> Iterator[Any]:
            nonlocal given
            for names, rows in self._batches(None):
                table = self._arrow(names, rows)
                if fetch.since_s is not None:
                    table = table.filter(self._times_s(names, rows) >= fetch.since_s)
                given += table.num_rows
                yield table

        paths = parquet.write_parts(tables(), fetch.into) if expected else []
        if 2 * given < expected:
            raise Outdated(f"{self.config.shown} has {given:,} rows to train on, and had {expected:,}")
        return Fetched(paths, is_repeatable=False)

    def still_has(self, pieces: Iterable[Piece]) -> bool:
        return all(piece.lead.startswith(piece.fingerprint + "rows") for piece in pieces)

    def inspect(self) -> SourceReport:
        with self._connected() as connection:
            self._cursor_column(connection)
        return SourceReport()

    def everything(self) -> Scan:
        return self._scan(None)

    def after(self, cursor: str) -> Scan | None:
        column, floor = _decoded(cursor)
        return self._scan(floor) if column == self._sql.cursor else None

    def count_before(self, cursor: str) -> int:
        if (floor := _decoded(cursor)[1]) is None:
            return 0
        with self._connected() as connection:
            column = self._cursor_column(connection)
            count = sa.select(sa.func.count()).select_from(self._from)
            return sum(
                connection.scalar(count.where(where)) or 0 for where in (column < _parameter(floor), column.is_(None))
            )

    def may_have_updated(self, cursor: str) -> bool:
        return False

    def _scan(self, floor: object) -> Scan:
        def chunks() -> Generator[Chunk, None, None]:
            highest: list[Any] = []
            for names, rows in self._batches(floor):
                at = names.index(parquet.column_named(self._sql.cursor, names))
                try:
                    highest = heapq.nlargest(
                        OVERLAP_ROWS, [*highest, *(row[at] for row in rows if row[at] is not None)][::-1]
                    )
                except TypeError:
                    raise TaclError(f'the cursor "{self._sql.cursor}" has values of several types') from None
                yield self._chunk(names, rows)
            scan.cursor = _encoded(self._sql.cursor, highest[-1] if len(highest) == OVERLAP_ROWS else floor)

        scan = Scan(chunks())
        return scan

    def _batches(self, floor: object) -> Iterator[tuple[list[str], list[tuple[Any, ...]]]]:
        """Column names and rows from cursor value `floor` on, as the driver gives them. At least one batch."""
        with self._connected() as connection:
            column, query = self._cursor_column(connection), sa.select(sa.text("*")).select_from(self._from)
            self._reflected = self._reflected or self._reflect(connection)
            query = query if floor is None else query.where(column >= _parameter(floor))
            result, is_empty = connection.execute(query.execution_options(yield_per=parquet.BATCH_ROWS)), True
            for rows in result.partitions():
                yield list(result.keys()), list(map(tuple, rows))
                is_empty = False
            if is_empty:
                yield list(result.keys()), []

    def _chunk(self, names: list[str], rows: list[tuple[Any, ...]]) -> Chunk:
        assert self._reflected is not None
        # A row's key is its primary key, or else its column "id", or else its cursor.
        keys = self._reflected[0] or [name for name in names if name.lower() == "id"][:1] or [self._sql.cursor]
        places = [names.index(parquet.column_named(key, names)) for key in keys]
        contents = [_encode(row if row[-1] is not None else _without_trailing_nulls(row)) for row in rows]
        key_hashes = _hashed(map(_encode, zip(*([row[at] for row in rows] for at in places), strict=True)))
        hashes = Hashes(_hashed(contents), key_hashes)
        if self.config.window_s is not None:
            hashes = hashes._replace(times_s=self._times_s(names, rows))
        return Chunk(hashes, sum(map(len, contents)), partial(self._arrow, names, rows))

    def _times_s(self, names: list[str], rows: list[tuple[Any, ...]]) -> Any:
        at = names.index(name := parquet.column_named(self.config.time or self._sql.cursor, names))
        try:
            return np.array(times.seconds([row[at] for row in rows], name))
        except TaclError as error:
            raise TaclError(f'{error}; a window needs "time" to name a column of times') from None

    def _arrow(self, names: list[str], rows: list[tuple[Any, ...]]) -> Any:
        assert self._reflected is not None
        columns = zip(*rows, strict=True) if rows else [()] * len(names)
        return pa.table(
            [_array(values, self._reflected[1].get(name)) for name, values in zip(names, columns, strict=True)], names
        )

    def _reflect(self, connection: sa.Connection) -> tuple[list[str], dict[str, Any]]:
        """A table's primary key, and the Arrow types of those of its columns that have a plain one."""
        types: dict[str, Any] = {}
        if not self._table:
            return [], types
        inspector, where = sa.inspect(connection), (self._table, self._schema or None)
        for column in inspector.get_columns(*where):
            with suppress(NotImplementedError):
                types[column["name"]] = _ARROW.get(column["type"].python_type)
        return inspector.get_pk_constraint(*where)["constrained_columns"], types

    def _cursor_column(self, connection: sa.Connection) -> Any:
        names = list(connection.execute(sa.select(sa.text("*")).select_from(self._from).where(sa.text("1 = 0"))).keys())
        if twice := [name for name in names if names.count(name) > 1]:
            raise TaclError(f'the query has two columns "{twice[0]}"; rename one with AS')
        return sa.column(sa.quoted_name(parquet.column_named(self._sql.cursor, names), True))

    @contextmanager
    def _connected(self) -> Iterator[sa.Connection]:
        """A connection that never commits. Database errors become OSError, with any password masked."""
        if self._file and not os.path.exists(self._file):
            raise OSError(f"there is no file {self._file}")  # SQLite would make an empty one.
        try:
            with self._engine.connect() as connection:
                yield connection
        except sa.exc.SQLAlchemyError as error:
            text = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
            for secret in self._secrets:
                text = text.replace(secret, "***")
            raise OSError(text) from None


class _SqlSummary:
    """The `TableSummary` of an SQL table. The digest is the sum of its rows' hashes."""

    def __init__(self, table: SqlTable) -> None:
        self._tracker, self.poll_s = RowTracker(table, KnownRows), table.poll_s
        self._extents: LRUCache[tuple[float | None, int], Extent] = LRUCache(4)
        self.look = self._tracker.look

    @property
    def changes(self) -> int:
        return self._tracker.changes

    def extent(self, since_s: float | None) -> Extent:
        if (key := (since_s, self.changes)) not in self._extents:
            found, rows, total = self._tracker.found, 0, 0
            for part in found.parts if len(found.parts) < 100 else [found.added]:
                contents = part.contents if since_s is None else part.contents[part.times_s >= since_s]
                rows, total = rows + len(contents), total + int(contents.sum())
            self._extents[key] = Extent(rows, 1, found.rows, since_s, f"{rows:x}.{total % 2**64:x}")
        return self._extents[key]


def _hashed(rows: Iterable[bytes]) -> Numbers:
    blake = hashlib.blake2s
    return np.frombuffer(b"".join([blake(row).digest() for row in rows]), "<u8")[::4].copy()


def _without_trailing_nulls(row: tuple[Any, ...]) -> tuple[Any, ...]:
    """So that adding a column to the table changes no row's hash until the row has a value in it."""
    while row and row[-1] is None:
        row = row[:-1]
    return row


def _array(values: Sequence[Any], declared: Any) -> Any:
    """An Arrow column. UUIDs, JSON and other values that have no plain Arrow type become text."""
    first = next((value for value in values if value is not None), None)
    if first is None:
        return pa.nulls(len(values), declared or pa.null())
    if isinstance(first, _PLAIN):
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values)
    texts = (
        value if value is None else json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)
        for value in values
    )
    return pa.array(texts, pa.string())


def _parameter(value: object) -> Any:
    """A query parameter that goes back to the driver as it came, with no cast."""
    return sa.bindparam(None, value, type_=sa.types.NullType())


def _encoded(column: str, floor: object) -> str:
    if floor is not None and type(floor).__name__ not in _CURSORS:
        raise TaclError(f'the cursor "{column}" must be a number, a time or text, not {type(floor).__name__}')
    return msgspec.json.encode([column, type(floor).__name__, floor]).decode()


def _decoded(cursor: str) -> tuple[str, object]:
    found: list[Any] = msgspec.json.decode(cursor)
    column, kind, floor = [*found, None][:3]
    return str(column), msgspec.convert(floor, _CURSORS[kind]) if kind in _CURSORS else None
