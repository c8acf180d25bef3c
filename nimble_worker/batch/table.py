"""Opens any input as a table."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from nimble_worker.batch.columns import TEXT_COLUMN, find_column, missing_column
from nimble_worker.batch.input_file import InputFile, ReadOptions, open_input
from nimble_worker.batch.readers import records
from nimble_worker.batch.readers.delimited import is_delimited, read_delimited
from nimble_worker.batch.readers.grid import Grid
from nimble_worker.batch.rows import Reader, Row, at_path, is_blank
from nimble_worker.core.errors import SettingsError

__all__ = ["ReadOptions", "Row", "Table", "open_table"]

FORMATS = ("csv", "tsv", "xlsx", "parquet", "json", "jsonl", "lines")
_BY_SUFFIX = {
    **{f".{name}": name for name in ("csv", "xlsx", "parquet", "json", "jsonl")},
    # The delimiter is found from the file, whatever its name says.
    **dict.fromkeys((".tsv", ".tab"), "csv"),
    ".ndjson": "jsonl",
}
# With the package's extra for each, and the library that it installs.
BINARY_FORMATS = {"xlsx": ("excel", "openpyxl"), "parquet": ("parquet", "pyarrow")}
_BY_MAGIC = {b"PK\x03\x04": "xlsx", b"PAR1": "parquet"}
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
# A NUL that ends a cell is only padding.
_BINARY = re.compile(r'^%PDF-|\0[^\0,;\t|"]')
# Some programs export these under the name .xls.
_MARKUP = re.compile(r"\s*(?:<\?xml|<!doctype html|<html|<table|\{\\rtf)", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(?:\{\s*["}]|\[\s*["{\]])')


class Table:
    """Read through once on opening, so that a file which cannot be read fails before any scoring.

    `total` counts the rows; `blank` those skipped because every cell is blank.
    """

    def __init__(self, file: InputFile, options: ReadOptions, format: str, reader: Reader) -> None:
        self.file, self.options, self.format, self.reader = file, options, format, reader
        self.name = file.name
        self.total = self.blank = 0
        keys: dict[str, object] = {}
        for row in reader.rows():
            keys |= row.cells
            if is_skipped(row):
                self.blank += 1
            else:
                self.total += 1
        self.columns = list(reader.columns or keys)

    def rows(self) -> Iterator[Row]:
        """From the start, without blank rows. One pass at a time."""
        for row in self.reader.rows():
            self.file.require_unchanged()
            if not is_skipped(row):
                yield row
        self.file.require_unchanged()

    def find(self, name: str) -> str | None:
        """The column of that name, whatever its case and spacing."""
        return find_column(self.columns, name)

    def field(self, name: str, flag: str) -> tuple[str, ...]:
        """As `column`, and then the keys within it if `name` is a path such as `fields.description`."""
        if self.find(name) is None:
            first, *keys = name.split(".")
            column = self.find(first)
            if column and any(at_path(row.cells, (column, *keys)) is not None for row in self.rows()):
                return column, *keys
        return (self.column(name, flag),)

    def column(self, name: str, flag: str) -> str:
        """As `find`, but a missing column is an error that names `flag` and lists those found."""
        if (found := self.find(name)) is not None:
            return found
        if not self.columns:
            cause = next((f" (row {row.number} {row.error})" for row in self.rows() if row.error), "")
            raise SettingsError(f"{self.name} has no rows that can be read{cause}")
        row = self.reader.header.number if isinstance(self.reader, Grid) else 0
        header = f" (from row {row}; --header-row names another)" if row else ""
        if row and self.format != "xlsx" and len(self.columns) == 1:
            header += "; if each line is a text, give --format lines"
        raise SettingsError(f"{flag}: {self.name} {missing_column(self.columns, name)}{header}")


def is_skipped(row: Row) -> bool:
    return row.error is None and all(map(is_blank, row.cells.values()))


@contextmanager
def open_table(
    source: str | Path, options: ReadOptions | None = None, wanted: Sequence[str] = ()
) -> Iterator[Table]:
    """`source` is a path, or "-" for standard input.

    `wanted` names the columns that the caller will look for. They need not be there, but they
    settle which sheet, delimiter and row hold the header. Raises SettingsError.
    """
    options, wanted = options or ReadOptions(), wanted or [TEXT_COLUMN]
    with open_input(source, options.encoding) as file:
        format = _detect_format(file, options, wanted)
        _refuse_unused_flags(options, format, file.name)
        require_library(format)
        yield Table(file, options, format, _reader(file, format, options, wanted))


def require_library(format: str) -> None:
    if format in BINARY_FORMATS:
        extra, library = BINARY_FORMATS[format]
        if find_spec(library) is None:
            raise SettingsError(f"{extra.title()} files need {library}: pip install 'nimble-worker[{extra}]'")


def _detect_format(file: InputFile, options: ReadOptions, wanted: Sequence[str]) -> str:
    if options.format is not None:
        if options.format not in FORMATS:
            raise SettingsError(f"--format: expected one of {', '.join(FORMATS)}")
        return options.format
    if file.head.startswith(_OLD_OFFICE):
        raise SettingsError(
            f"{file.name} is an old .xls workbook, or has a password; save it as .xlsx or CSV"
        )
    named = _BY_MAGIC.get(file.head[:4]) or _BY_SUFFIX.get(file.suffix)
    if named in BINARY_FORMATS:
        return named
    with file.text(newline=None) as text:
        start = text.read(4096)
    if _BINARY.search(start.partition("\n")[0]):
        raise SettingsError(f"{file.name} is not text, nor an .xlsx or Parquet file")
    if _MARKUP.match(start):
        raise SettingsError(
            f"{file.name} is HTML, XML or RTF; save it as .xlsx or CSV, "
            "or give --format lines if each line is a text"
        )
    if named == "jsonl" and not start.lstrip().startswith(("[", "{\n")):
        return named
    if named in ("json", "jsonl") or (named is None and _JSON_START.match(start)):
        return "jsonl" if records.has_a_record_a_line(file) else "json"
    has_table_flags = options.delimiter is not None or options.header_row is not None or options.no_quotes
    is_table = (
        named or has_table_flags or list(wanted) != [TEXT_COLUMN] or is_delimited(file, options, wanted)
    )
    return "csv" if is_table else "lines"


def _refuse_unused_flags(options: ReadOptions, format: str, name: str) -> None:
    for flag, is_given, formats in (
        ("--sheet", options.sheet is not None, ("xlsx",)),
        ("--delimiter", options.delimiter is not None, ("csv", "tsv")),
        ("--no-quotes", options.no_quotes, ("csv", "tsv")),
        ("--header-row", options.header_row is not None, ("csv", "tsv", "xlsx")),
    ):
        if is_given and format not in formats:
            raise SettingsError(f"{flag} is for {', '.join(formats)}, and {name} is read as {format}")


def _reader(file: InputFile, format: str, options: ReadOptions, wanted: Sequence[str]) -> Reader:
    match format:
        case "xlsx":
            from nimble_worker.batch.readers.excel import read_excel

            return read_excel(file, options, wanted)
        case "parquet":
            from nimble_worker.batch.readers.parquet import Parquet

            return Parquet(file)
        case "json":
            rows = records.read_json(file, wanted)
            return records.Records(lambda: rows)
        case "jsonl":
            return records.Records(lambda: records.read_json_lines(file))
        case "lines":
            return records.Records(lambda: records.read_lines(file, wanted[0]), wanted[:1])
    return read_delimited(file, options, wanted)
