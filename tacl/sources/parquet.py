"""Arrow tables and Parquet files, as every kind of source needs them. Importing this needs pyarrow."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, parquet

from tacl.errors import TaclError
from tacl.sources import times
from tacl.tables import column_key

BATCH_ROWS = 65_536


def column_named(name: str, names: Sequence[str]) -> str:
    """The table's own spelling of a column's name. An exact match wins over one that ignores case and punctuation."""
    found = [each for each in names if each == name] or [each for each in names if column_key(each) == column_key(name)]
    if not found:
        raise TaclError(f'there is no column "{name}"; the columns are {", ".join(names[:20])}')
    return found[0]


def times_s(table: Any, name: str) -> NDArray[np.float64]:
    """A column of an Arrow table or batch as Unix times. An empty cell is infinity."""
    column = table.column(column_named(name, table.schema.names))
    if not (pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
        return np.array(times.seconds(column.to_pylist(), name))
    micros = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False).cast(pa.int64())
    return np.asarray(compute.divide(compute.fill_null(micros.cast(pa.float64(), safe=False), np.inf), 1e6))


def write_parts(tables: Iterable[Any], folder: Path) -> list[str]:
    """Write a Parquet file for each table that has rows, or else one empty file. All get the same column types."""
    folder.mkdir(parents=True, exist_ok=True)
    schemas, empty = dict[str, Any](), None
    for table in tables:
        if table.num_rows:
            parquet.write_table(table, path := str(folder / f"part-{len(schemas):06}.parquet"))
            schemas[path] = table.schema
        else:
            empty = table
    if not schemas and empty is not None:
        parquet.write_table(empty, path := str(folder / "part-000000.parquet"))
        return [path]
    try:
        common = pa.unify_schemas(list(schemas.values()), promote_options="permissive") if schemas else None
    except pa.ArrowException as error:
        raise TaclError(f"a column has values of several types: {error}") from None
    for path, schema in schemas.items():
        if schema != common:
            parquet.write_table(parquet.read_table(path, partitioning=None).cast(common), path)
    return list(schemas)
