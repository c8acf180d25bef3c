"""One sheet of an Excel workbook, with each cell as its author saw it."""

import datetime
import re
import warnings
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from openpyxl.styles.numbers import is_datetime

from nimble_worker.batch.columns import folded, listed, quoted
from nimble_worker.batch.input_file import InputFile, ReadOptions
from nimble_worker.batch.readers.grid import Grid
from nimble_worker.batch.readers.header import Header, Record, find_header, sample_of
from nimble_worker.batch.readers.workbook_package import merged_ranges, open_workbook
from nimble_worker.batch.rows import NoValue, is_blank
from nimble_worker.core.errors import NimbleError, SettingsError

# Formats such as 000, 00000-0000 or "INV-"0000, which make a number into an id.
_PADDED = re.compile(r'(?:0|[- ]|\\.|"[^"]*")+')
_FORMAT_PIECE = re.compile(r'"([^"]*)"|\\(.)|(.)')
# How a workbook spells a control character, which XML cannot hold.
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff]|[Ff]{3}[EeFf])_")

# Its warnings are of styles and extensions that it would drop on saving.
warnings.filterwarnings("ignore", module=r"openpyxl\.")


def read_excel(file: InputFile, options: ReadOptions, wanted: Sequence[str]) -> Grid:
    book = _Workbook(file)
    headers = {}
    for sheet in book.sheets(options.sheet):
        with closing(book.records(sheet)) as first:
            if header := find_header(sample_of(first, options.header_row), options.header_row, wanted):
                headers[sheet] = header
    if not headers:
        if options.header_row:
            raise SettingsError(f"--header-row: row {options.header_row} of {file.name} is empty")
        return Grid(file.name, list, Header(0, [], 0), options)
    most = max(header.found for header in headers.values())
    matching = [sheet for sheet, header in headers.items() if header.found == most]
    if len(matching) > 1:
        raise SettingsError(f"{file.name} has the sheets {listed(matching)}; choose one with --sheet")
    header = headers[matching[0]].confirmed(file.name)
    records = partial(book.filled_records, matching[0], book.merged_below(matching[0], header.number))
    return Grid(file.name, records, header, options)


class _Workbook:
    def __init__(self, file: InputFile) -> None:
        self._file = file
        with self._reading():
            self._formulas = self._open(values=False)
        self._values: Any = None

    def sheets(self, chosen: str | None) -> list[str]:
        """The chosen one, or all that are visible."""
        sheets = self._formulas.worksheets
        if chosen is None:
            return [sheet.title for sheet in sheets if sheet.sheet_state == "visible"]
        titles = [sheet.title for sheet in sheets]
        found = [chosen] if chosen in titles else [name for name in titles if folded(name) == folded(chosen)]
        if not found:
            raise SettingsError(
                f"--sheet: {self._file.name} has no sheet {quoted(chosen)}; its sheets are {listed(titles)}"
            )
        return found

    def records(self, sheet: str) -> Generator[Record]:
        # openpyxl gives formulas or their values, and only both tell an empty result from none at all.
        calculated: Iterator[tuple[int, Any]] | None = None
        with self._reading():
            for number, cells in _rows(self._formulas[sheet]):
                values = cells
                if any(cell.data_type == "f" for cell in cells):
                    self._values = self._values or self._open(values=True)
                    calculated = calculated or _rows(self._values[sheet])
                    values = next(row for at, row in calculated if at == number)
                yield number, [_value(cell, value) for cell, value in zip(cells, values, strict=True)]

    def merged_below(self, sheet: str, header_row: int) -> dict[int, list[tuple[int, int]]]:
        """By its first row, the index of each merged range's first column, and its last row."""
        merged = defaultdict(list)
        with self._reading():
            for cells in merged_ranges(self._formulas[sheet]):
                if header_row < cells.min_row < cells.max_row:
                    merged[cells.min_row].append((cells.min_col - 1, cells.max_row))
        return merged

    def filled_records(self, sheet: str, merged: Mapping[int, list[tuple[int, int]]]) -> Iterator[Record]:
        """A merged cell's value is in each row that it spans, unless the row has nothing of its own."""
        spanning: dict[int, tuple[object, int]] = {}
        for number, cells in self.records(sheet):
            spanning = {at: span for at, span in spanning.items() if number <= span[1]}
            filled = list(cells)
            if spanning and not all(map(is_blank, cells)):
                filled += [None] * (max(spanning) + 1 - len(cells))
                for at, (value, _) in spanning.items():
                    filled[at] = value
            spanning |= {at: (cells[at], last) for at, last in merged.get(number, ()) if at < len(cells)}
            yield number, filled

    def _open(self, *, values: bool) -> Any:
        return open_workbook(self._file.stream, values=values)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except NimbleError:
            raise
        except Exception as error:  # A damaged workbook surfaces as almost any class.
            raise SettingsError(
                f"{self._file.name} is damaged, or is not an .xlsx workbook ({type(error).__name__}); "
                "save it as .xlsx or CSV, or unpack it if it is an archive"
            ) from error


def _rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    # Some programs record a size that leaves rows out.
    sheet.reset_dimensions()
    return enumerate(sheet.iter_rows(), start=1)


def _value(written: Any, cell: Any) -> object:
    value = cell.value
    if written.data_type == "f" and value is None and cell.data_type == "n":
        return NoValue(getattr(written.value, "text", written.value))
    if cell.data_type == "e":
        return NoValue(value or "")
    if isinstance(value, str):
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
    if isinstance(value, datetime.datetime):
        is_date = value.time() == datetime.time() and is_datetime(_format_of(cell).lower()) == "date"
        return value.date() if is_date else value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if type(value) is int and value >= 0 and "00" in (pattern := _format_of(cell)):
        return _padded(value, pattern) if _PADDED.fullmatch(pattern) else value
    return value


def _format_of(cell: Any) -> str:
    try:
        return str(cell.number_format)
    except IndexError:
        # Its style is not in the workbook.
        return "General"


def _padded(number: int, pattern: str) -> str:
    pieces = _FORMAT_PIECE.findall(pattern)
    places = sum(plain == "0" for _, _, plain in pieces)
    if not places:
        return str(number)
    digits = str(number).zfill(places)
    # The first place takes the digits that the others have no room for.
    groups = iter([digits[: len(digits) - places + 1], *digits[len(digits) - places + 1 :]])
    return "".join(next(groups) if piece[2] == "0" else "".join(piece) for piece in pieces)
