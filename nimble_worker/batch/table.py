"""Opens any input as a table."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from nimble_worker.batch.columns import TEXT_COLUMN, find_column, missing_column, repeated_headings
from nimble_worker.batch.fields import Field
from nimble_worker.batch.input_file import InputFile, ReadOptions, open_input
from nimble_worker.batch.readers import records
from nimble_worker.batch.readers.delimited import is_delimited, read_delimited
from nimble_worker.batch.readers.grid import Grid
from nimble_worker.batch.rows import Reader, Row, at_path, is_blank
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.logs import log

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

    Each row of the file is the header, or is counted: in `total`, or as skipped in `blank` or `above_header`.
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
        self._repeated, self.above_header = repeated_headings(reader.headed), len(reader.above_header)
        for doubt in reader.doubts:
            log.warning(doubt)
        if above := reader.above_header:
            rows = f"rows {above[0]} to {above[-1]}" if above[1:] else f"row {above[0]}"
            say = log.warning if options.header_row is None else log.info
            say(f"{self.name}: skipped {rows}, above the header; --header-row names another")

    @property
    def skipped(self) -> str:
        """In words, or empty."""
        counts = {"as blank": self.blank, "above the header": self.above_header}
        return " and ".join(f"{n:,} row{'s' * (n > 1)} skipped {why}" for why, n in counts.items() if n)

    def rows(self) -> Iterator[Row]:
        """From the start, without blank rows. One pass at a time."""
        for row in self.reader.rows():
            self.file.require_unchanged()
            if not is_skipped(row):
                yield row
        self.file.require_unchanged()

    def find(self, name: str) -> str | None:
        """The heading of that name, whatever its case and spacing."""
        return find_column([*self.columns, *self._repeated], name)

    def find_field(self, name: str) -> Field | None:
        """What is under that heading, or at a path such as `fields.description`."""
        if (heading := self.find(name)) is not None:
            return self._field((heading,))
        first, *keys = name.split(".")
        if keys and (heading := find_column(self.columns, first)) is not None:
            nested = self._field((heading, *keys))
            if any(at_path(row.cells, nested.path) is not None for row in self.rows()):
                return nested
        return None

    def field(self, name: str, flag: str) -> Field:
        """As `find_field`, but a missing column is an error that names `flag` and lists those found."""
        if (found := self.find_field(name)) is not None:
            return found
        if not self.columns:
            cause = next((f" (row {row.number} {row.error})" for row in self.rows() if row.error), "")
            raise SettingsError(f"{self.name} has no rows that can be read{cause}")
        row = self.reader.header.number if isinstance(self.reader, Grid) else 0
        header = f" (from row {row}; --header-row names another)" if row else ""
        if row and self.format != "xlsx" and len(self.columns) == 1:
            header += "; if each line is a text, give --format lines"
        if self.format in ("json", "jsonl") and self.options.records is None:
            header = "; if the rows are in an array within, name it with --records"
        raise SettingsError(f"{flag}: {self.name} {missing_column(self.columns, name)}{header}")

    def _field(self, path: tuple[str, ...]) -> Field:
        return Field(path, self._repeated.get(path[0], path[:1]), self.reader.classes(path))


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
        ("--records", options.records is not None, ("json", "jsonl")),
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
        case "json" | "jsonl" if format == "json" or options.records is not None:
            rows = records.read_json(file, wanted, options.records)
            return records.Records(lambda: rows)
        case "jsonl":
            return records.Records(lambda: records.read_json_lines(file))
        case "lines":
            return records.Records(lambda: records.read_lines(file, wanted[0]), wanted[:1])
    return read_delimited(file, options, wanted)
