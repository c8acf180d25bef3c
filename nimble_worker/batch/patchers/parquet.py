from collections.abc import Collection, Iterator, Mapping
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from nimble_worker.batch.row_results import Flat


def read(source: IO[bytes], added: Collection[str]) -> Iterator[Flat]:
    """Raises ValueError or KeyError for what is no such output."""
    for batch in pq.ParquetFile(source).iter_batches(columns=list(added)):
        yield from batch.select(list(added)).to_pylist()


def patch(source: IO[bytes], file: IO[bytes], added: Collection[str], flats: Mapping[int, Flat]) -> None:
    """`flats` are by the rows' places, from 0."""
    old, start = pq.ParquetFile(source), 0
    with pq.ParquetWriter(file, old.schema_arrow) as writer:
        for group in map(old.read_row_group, range(old.num_row_groups)):
            columns = dict(zip(group.column_names, group.columns, strict=True))
            for name in added:
                cells = enumerate(columns[name].to_pylist(), start)
                values = [flats[place].get(name) if place in flats else cell for place, cell in cells]
                columns[name] = pa.array(values, columns[name].type)
            writer.write_table(pa.table(columns, schema=group.schema))
            start += len(group)
