"""A Parquet file of the input's columns and the flat ones. A Parquet input keeps its exact types."""

import datetime
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from nimble_worker.batch.readers.parquet import Parquet
from nimble_worker.batch.row_results import Flat
from nimble_worker.batch.rows import as_text
from nimble_worker.batch.table import Table, is_skipped

_BATCH_ROWS = 1024
_GROUP_BYTES = 2**21
_EXACT_IN_A_FLOAT = 2**53


class _LargeInt:
    """Stands for integers that fit 64 bits, but that a float would round."""


# The first that holds all of a column's kinds of cell.
_TYPES: list[tuple[set[type], Any]] = [
    ({bool}, pa.bool_()),
    ({int, _LargeInt}, pa.int64()),
    ({int, float}, pa.float64()),
    ({datetime.date}, pa.date32()),
    ({datetime.datetime}, pa.timestamp("us")),
    ({datetime.time}, pa.time64("us")),
    ({datetime.timedelta}, pa.duration("us")),
]


def write(
    file: IO[bytes], table: Table, names: Mapping[str, str], added: Mapping[str, type], flats: Iterator[Flat]
) -> None:
    reader, metadata = table.reader, None
    if isinstance(reader, Parquet):
        fields, batches = reader.schema, _original_batches(reader)
        if fields.names == list(names.values()):
            # They tell of an index, of types that Arrow lacks, and of the names of classes.
            kept = (b"pandas", b"huggingface")
            metadata = {key: value for key, value in (fields.metadata or {}).items() if key in kept}
    else:
        fields = _infer_fields(table)
        batches = _converted_batches(table, fields)
    renamed = [field.with_name(name) for field, name in zip(fields, names.values(), strict=True)]
    new = [pa.field(name, _arrow_type({kind})) for name, kind in added.items()]
    schema = pa.schema([*renamed, *new], metadata)
    with pq.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for columns in batches:
            results = list(islice(flats, len(columns[0])))
            answers = [pa.array([flat.get(field.name) for flat in results], field.type) for field in new]
            group.append(pa.record_batch([*columns, *answers], schema=schema))
            if (size := size + group[-1].nbytes) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))
    table.file.require_unchanged()


def _original_batches(reader: Parquet) -> Iterator[list[Any]]:
    for batch, rows in reader.batches():
        # Slices, since Arrow cannot filter every type.
        start = 0
        for end in [*(index for index, row in enumerate(rows) if is_skipped(row)), len(rows)]:
            if end > start:
                yield batch.slice(start, end - start).columns
            start = end + 1


def _converted_batches(table: Table, fields: list[Any]) -> Iterator[list[Any]]:
    rows = table.rows()
    while batch := list(islice(rows, _BATCH_ROWS)):
        columns = zip(table.columns, fields, strict=True)
        yield [_array([row.cells.get(name) for row in batch], field.type) for name, field in columns]


def _infer_fields(table: Table) -> list[Any]:
    """A column whose cells are not all of one type is text."""
    kinds: dict[str, set[type]] = {column: set() for column in table.columns}
    for row in table.rows():
        for column, cell in row.cells.items():
            kinds[column].add(_kind(cell))
    return [pa.field("", _arrow_type(found - {type(None)})) for found in kinds.values()]


def _kind(cell: object) -> type:
    if type(cell) is int and abs(cell) > _EXACT_IN_A_FLOAT:
        return _LargeInt if abs(cell) < 2**63 else str
    return type(cell)


def _arrow_type(kinds: set[type]) -> Any:
    return next((arrow for held, arrow in _TYPES if kinds and kinds <= held), pa.string())


def _array(cells: list[object], kind: Any) -> Any:
    if kind == pa.string():
        cells = [None if cell is None else as_text(cell).encode(errors="backslashreplace") for cell in cells]
    return pa.array(cells, kind)
