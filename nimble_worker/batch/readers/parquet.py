"""Parquet, a batch of rows at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nimble_worker.batch.columns import column_names
from nimble_worker.batch.input_file import InputFile
from nimble_worker.batch.rows import Reader, Row
from nimble_worker.core.errors import SettingsError

_BATCH_ROWS = 1024


class Parquet(Reader):
    def __init__(self, file: InputFile) -> None:
        self._file = file
        with self._reading():
            self._parquet = self._open("ns")
            if self._overflows_nanoseconds():
                self._parquet = self._open("us")
            self.schema = self._parquet.schema_arrow
        self.headed = list(zip(self.schema.names, column_names(self.schema.names), strict=True))

    def classes(self, path: tuple[str, ...]) -> tuple[str, ...]:
        """The names that Hugging Face's `datasets` stores for a column of class numbers."""
        try:
            feature = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"]
            for key in path:
                feature = feature[key]
            # A list of classes is written in either of two ways.
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return tuple(map(str, feature["names"])) if feature["_type"] == "ClassLabel" else ()
        except (LookupError, TypeError, ValueError, AttributeError):
            return ()

    def rows(self) -> Iterator[Row]:
        for _, rows in self.batches():
            yield from rows

    def batches(self) -> Iterator[tuple[Any, list[Row]]]:
        """Arrow's own batches, for a writer that keeps their types, each with its rows."""
        first, names = 1, self.columns
        with self._reading():
            for batch in self._parquet.iter_batches(_BATCH_ROWS, use_threads=False):
                records = enumerate(zip(*map(_cells, batch.columns), strict=True), start=first)
                yield batch, [Row(at, dict(zip(names, cells, strict=True))) for at, cells in records]
                first += batch.num_rows

    def _open(self, int96_unit: str) -> Any:
        return pq.ParquetFile(
            self._file.stream, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit
        )

    def _overflows_nanoseconds(self) -> bool:
        """Spark's and Hive's times reach past the years 1677 to 2262, where Arrow's would wrap round."""
        paths = [column.path for column in self._parquet.schema if column.physical_type == "INT96"]
        if not paths:
            return False
        fine, coarse = (
            self._open(unit).iter_batches(_BATCH_ROWS, columns=paths, use_threads=False)
            for unit in ("ns", "us")
        )
        pairs = zip(fine, coarse, strict=True)
        return not all(one.cast(other.schema, safe=False).equals(other) for one, other in pairs)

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
