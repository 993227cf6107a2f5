"""Takes the rows of excluded partitions out of what was fetched from a table."""

import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any

import pyarrow as pa
from pyarrow import compute
from pyarrow import parquet as files

from tacl.sources import parquet
from tacl.sources.patterns import partition
from tacl.sources.protocol import Fetched


def without_excluded(fetched: Fetched, patterns: Iterable[str]) -> Fetched:
    """Files that are left empty are dropped, but for one that gives the columns."""
    partitions = list(filter(None, map(partition, patterns)))
    empty = [path for path in fetched.paths if not _filter_file(path, partitions)] if partitions else []
    dropped = set(empty[1:] if len(empty) == len(fetched.paths) else empty)
    for path in dropped:
        os.unlink(path)
    fetched.paths = [path for path in fetched.paths if path not in dropped]
    return fetched


def rows_in(table: Any, partitions: Sequence[Mapping[str, str]]) -> Any:
    """For each row of an Arrow table, whether it is in any of the partitions. Values are compared as text."""

    def has(name: str, value: str) -> Any:
        texts = table.column(parquet.column_named(name, table.schema.names)).cast(pa.string())
        own = [text for text in compute.unique(texts).to_pylist() if text is not None and is_value(text, value)]
        return compute.is_in(texts, pa.array(own, pa.string()))

    return reduce(compute.or_, (reduce(compute.and_, map(has, each, each.values())) for each in partitions))


def is_value(text: str, pattern: str) -> bool:
    return text == pattern or fnmatchcase(text, pattern)


def _filter_file(path: str, partitions: Sequence[Mapping[str, str]]) -> bool:
    """Say whether any row is left. The file may be a link into a worker's cache, so it is replaced and not edited."""
    with files.ParquetFile(path) as file:
        names = file.schema_arrow.names
        columns = list(dict.fromkeys(parquet.column_named(name, names) for each in partitions for name in each))
        count = compute.sum(rows_in(file.read(columns), partitions)).as_py() or 0
        if count:
            with files.ParquetWriter(f"{path}.new", file.schema_arrow) as writer:
                for batch in file.iter_batches(parquet.BATCH_ROWS, use_threads=False):
                    writer.write(batch.filter(compute.invert(rows_in(batch, partitions))))
            os.replace(f"{path}.new", path)
        return bool(count < file.metadata.num_rows)
