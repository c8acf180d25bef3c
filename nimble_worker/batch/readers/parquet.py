"""Parquet, a batch of rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nimble_worker.batch.columns import column_names
from nimble_worker.batch.input_file import InputFile
from nimble_worker.batch.rows import Row
from nimble_worker.core.errors import SettingsError

_BATCH_ROWS = 1024


class Parquet:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        with self._reading():
            self._parquet = pq.ParquetFile(file.stream, buffer_size=2**20, pre_buffer=False)
            self.schema = self._parquet.schema_arrow
        self.columns = column_names(self.schema.names)

    def rows(self) -> Iterator[Row]:
        for _, rows in self.batches():
            yield from rows

    def batches(self) -> Iterator[tuple[Any, list[Row]]]:
        """Arrow's own batches, for a writer that keeps their types, each with its rows."""
        first = 1
        with self._reading():
            for batch in self._parquet.iter_batches(_BATCH_ROWS, use_threads=False):
                records = enumerate(zip(*map(_cells, batch.columns), strict=True), start=first)
                yield batch, [Row(at, dict(zip(self.columns, cells, strict=True))) for at, cells in records]
                first += batch.num_rows

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError) as error:
            raise SettingsError(f"{self._file.name} cannot be read as Parquet: {error}") from error


def _cells(column: Any) -> list[object]:
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        # Python's times hold neither nanoseconds nor years past 9999.
        return list(column.cast(_times_as_text(column.type)).to_pylist())


def _times_as_text(kind: Any) -> Any:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) else kind
