"""Reads a small CSV for the playground, and writes it back with its answers, both as `batch` would.

The page sends each row as an ordinary job in between, so the server keeps nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import Base64Bytes, BaseModel, Field

from nimble_worker.batch.columns import TEXT_COLUMN
from nimble_worker.batch.row_jobs import RowJobs
from nimble_worker.batch.row_results import RowResult, flat_columns
from nimble_worker.batch.table import ReadOptions, Table, open_table
from nimble_worker.batch.writers.lines import Delimited
from nimble_worker.core.errors import NimbleError, SettingsError
from nimble_worker.core.job import NO_AND_YES, Question
from nimble_worker.server.playground import MAX_FILE_BYTES, Route

MAX_ROWS = 1000
# A short row is filled up to the header's width, so a small file can still be a vast table.
_MAX_CELLS = 10**7
_DELIMITERS = b",;\t|"
# Gzip, Excel and Parquet expand far beyond their size.
_COMPRESSED = (b"\x1f\x8b", b"PK\x03\x04", b"PAR1")
_USE_BATCH = "`nimble-worker batch` takes any size and format"


class _Upload(BaseModel):
    file: Base64Bytes
    column: str | None = None
    encoding: str | None = None
    delimiter: Literal[",", ";", "\t", "|"] | None = None
    header_row: int | None = Field(None, ge=0)
    no_quotes: bool = False
    keep_short_rows: bool = False


class _Answered(_Upload):
    column: str
    results: list[RowResult] = Field(fail_fast=True)


def read_rows(body: bytes) -> dict[str, Any]:
    """Each row has a `state` or an `error`. Without a column of texts there are only the columns."""
    upload = _Upload.model_validate_json(body)
    with _opened(upload) as table:
        column = None
        with suppress(SettingsError):  # several fit, so the user chooses
            column = table.find(upload.column or TEXT_COLUMN)
        return {
            # A repeated heading names all its columns together.
            "columns": table.columns + [column] * (column not in (None, *table.columns)),
            "column": column,
            "encoding": table.file.encoding,
            "total": table.total,
            "skipped": table.skipped,
            "doubts": [doubt.replace(table.name, "the file") for doubt in table.reader.doubts],
            "rows": [] if column is None else list(_states(RowJobs(table, (), [column]))),
        }


def write_answers(body: bytes) -> dict[str, Any]:
    upload = _Answered.model_validate_json(body)
    with _opened(upload) as table:
        if len(upload.results) != table.total:
            raise SettingsError(f"results: has {len(upload.results)}, and the file has {table.total} rows")
        answers = next((result.answers for result in upload.results if result.answers), {})
        questions = [
            Question(name, answer.type, None, NO_AND_YES, None if answer.review is None else 0)
            for name, answer in answers.items()
        ]
        added = flat_columns(questions, is_trained=any(a.unfamiliar is not None for a in answers.values()))
        lines = Delimited(table.columns, added, (), ",", with_bom=True)
        records = [
            lines.prefix(row) + lines.suffix(result, result.flat())
            for row, result in zip(table.rows(), upload.results, strict=True)
        ]
        return {"csv": b"".join([lines.header, *records]).decode()}


ROUTES: dict[str, Route] = {"rows": read_rows, "answers": write_answers}


def _states(jobs: RowJobs) -> Iterator[dict[str, Any]]:
    for row, job in jobs:
        if isinstance(job, NimbleError):
            yield {"number": row.number, **RowResult.of(row.number, job).model_dump()}
        else:
            yield {"number": row.number, "state": job.state}


@contextmanager
def _opened(upload: _Upload) -> Iterator[Table]:
    _check_size(upload.file)
    options = ReadOptions(
        encoding=upload.encoding,
        delimiter=upload.delimiter,
        header_row=upload.header_row,
        no_quotes=upload.no_quotes,
        keep_short_rows=upload.keep_short_rows,
    )
    with TemporaryDirectory() as folder:
        path = Path(folder, "upload.csv")
        path.write_bytes(upload.file)
        try:
            with open_table(path, options, [upload.column or TEXT_COLUMN]) as table:
                if not table.total:
                    raise SettingsError("the file has no rows under a header")
                if table.total > MAX_ROWS:
                    raise SettingsError(
                        f"the file has {table.total:,} rows, and the limit is {MAX_ROWS:,}; {_USE_BATCH}"
                    )
                yield table
        except SettingsError as error:
            raise SettingsError(str(error).replace(str(path), "the file")) from None


def _check_size(data: bytes) -> None:
    if len(data) > MAX_FILE_BYTES:
        raise SettingsError(f"the file is larger than the limit of {MAX_FILE_BYTES:,} bytes; {_USE_BATCH}")
    if data.startswith(_COMPRESSED):
        raise SettingsError(f"the file is a workbook or is compressed, so save it as CSV; {_USE_BATCH}")
    lines = data.splitlines()
    widest = max((len(line) - len(line.translate(None, _DELIMITERS)) for line in lines), default=0)
    if len(lines) * widest > _MAX_CELLS:
        raise SettingsError(f"the file has more than the limit of {_MAX_CELLS:,} cells; {_USE_BATCH}")
