"""A ledger's tables as of one record, kept in the store so that no start has to read every record before that."""

import gzip
import shutil
import sqlite3
import tempfile
import zlib
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec

from tacl.core.domain import Value
from tacl.errors import TaclError
from tacl.store import records
from tacl.store.exclusions import Exclusions
from tacl.store.history import History
from tacl.views.data import Extent

KEY = "summary.gz"


class LedgerTotals(msgspec.Struct):
    """What a ledger keeps beside its tables. Each field is explained at its property in `Ledger`."""

    answered: dict[str, Extent] = {}
    live: dict[str, Extent] = {}
    shrunk: dict[str, tuple[int, records.Shrunk]] = {}
    accepted: dict[str, Extent] = {}
    exclusions: Exclusions = msgspec.field(default_factory=Exclusions)


class Heading(Value, frozen=True):
    """The first line of a summary's file. The rest is an SQLite database, whose tables are those of `schema`."""

    last: records.Record
    schema: str
    sizes: LedgerTotals = msgspec.field(default_factory=LedgerTotals)


def save(history: History, heading: Heading, database: sqlite3.Connection) -> None:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as packed:
        with closing(sqlite3.connect(copy := Path(scratch, "copy"))) as target:
            target.execute("PRAGMA synchronous = OFF")
            _copy(database, target, own=database)
        with gzip.open(packed, "wb", compresslevel=1) as file, copy.open("rb") as tables:
            file.write(records.encode(heading))
            shutil.copyfileobj(tables, file)
        packed.seek(0)
        history.files.put(KEY, iter(partial(packed.read, 1 << 20), b""))


def load(history: History, schema: str, database: sqlite3.Connection) -> Heading | None:
    """Fill the database from the summary.

    Returns None, and does nothing, if that is missing, damaged or out of date.
    """
    with tempfile.TemporaryDirectory() as scratch:
        try:
            with history.files.open(KEY) as packed, gzip.open(packed) as file:
                heading = records.decode(file.readline(), Heading, KEY)
                if heading.schema != schema or history.record(heading.last.number) != heading.last:
                    return None
                with open(copy := Path(scratch, "copy"), "wb") as tables:
                    shutil.copyfileobj(file, tables)
        except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, TaclError):
            return None
        with closing(sqlite3.connect(copy)) as source:
            _copy(source, database, own=database)
    return heading


def _copy(source: sqlite3.Connection, target: sqlite3.Connection, *, own: sqlite3.Connection) -> None:
    """Copy a database. SQLite cannot do that inside a transaction, so that of the scratch database `own` is paused."""
    own.execute("COMMIT")
    try:
        source.backup(target)
    finally:
        own.execute("BEGIN")
