"""What is noted of a file's rows while they are counted: their hashes, or the span of their times."""

import math
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from tacl.config.data import SourceConfig
from tacl.errors import TaclError
from tacl.sources.files.content import Content
from tacl.sources.files.rows import Layout
from tacl.sources.files.sketches import RowHashes
from tacl.sources.pieces import Piece
from tacl.system import extras

# A Parquet file's rows are told apart by at most this many of its columns.
HASHED_COLUMNS = 32
# Stands for the time of a row that has none, since JSON has no infinity.
ALWAYS_S = 1e18


class RowSummary:
    def __init__(self, config: SourceConfig) -> None:
        self._time = config.time if config.window_s else None
        self.hashes = None if config.gives_all else RowHashes()
        self.rows, self._first_s, self._last_s = 0, math.inf, -math.inf

    def add_lines(self, rows: list[bytes], layout: Layout) -> None:
        if self.hashes:
            self.hashes.add(rows, b"," if layout.kind == "json" else layout.delimiter)
        if self._time and rows and layout.kind != "text":
            self._add_times(layout.times_s(rows, self._time))

    def add_parquet(self, opened: Content) -> bool:
        """Add all of a Parquet file's rows. Return False if it has no footer yet, which a writer adds last."""
        file = opened.file
        size = file.seek(0, 2)
        file.seek(max(size - 4, 0))
        if size < 12 or file.read(4) != b"PAR1":
            return False
        try:
            import pyarrow
        except ImportError:
            raise TaclError(extras.missing("counting its rows", "parquet")) from None
        from pyarrow import parquet

        try:
            self._add_row_groups(parquet.ParquetFile(file, pre_buffer=False))
        except pyarrow.ArrowException as error:
            raise TaclError(str(error)) from None
        return True

    def described(self, piece: Piece, before: Piece | None) -> Piece:
        """The piece with its sketch or its span of time. `before` has those of the rows before the ones added here."""
        if self.hashes:
            return replace(piece, sketch=self.hashes.sketch(before.sketch if before else ""))
        if before and before.first_s is not None and before.last_s is not None:
            self._add_times([before.first_s, before.last_s])
        if self._time is None or self._first_s > self._last_s:
            return piece
        return replace(piece, time=self._time, first_s=min(self._first_s, ALWAYS_S), last_s=min(self._last_s, ALWAYS_S))

    def _add_row_groups(self, file: Any) -> None:
        import pyarrow as pa
        from pyarrow import compute

        from tacl.sources import parquet

        # Some writers leave the footer's own count at 0.
        self.rows = sum(file.metadata.row_group(at).num_rows for at in range(file.num_row_groups))
        if self._time:
            column = parquet.column_named(self._time, file.schema_arrow.names)
            for batch in file.iter_batches(parquet.BATCH_ROWS, columns=[column], use_threads=False):
                found_s = parquet.times_s(batch, column)
                self._add_times([float(found_s.min()), float(found_s.max())])
        flat = [field for field in file.schema_arrow if not field.type.num_fields and "binary" not in str(field.type)]
        columns = [field.name for field in flat if not isinstance(field.type, pa.BaseExtensionType)][:HASHED_COLUMNS]
        if self.hashes and columns:
            for batch in file.iter_batches(parquet.BATCH_ROWS, columns=columns, use_threads=False):
                cells = (column.cast(pa.string()) for column in batch.columns)
                lines = compute.binary_join_element_wise(*cells, ",", null_handling="replace")
                self.hashes.add(lines.cast(pa.binary()).to_pylist(), b",")

    def _add_times(self, times_s: Iterable[float]) -> None:
        self._first_s, self._last_s = min(self._first_s, *times_s), max(self._last_s, *times_s)
