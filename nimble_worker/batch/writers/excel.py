"""An Excel workbook of the input's columns and the flat ones. Text stays text, and none is cut."""

import datetime
import decimal
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.writer.excel import ExcelWriter

from nimble_worker.batch.columns import quoted, unused
from nimble_worker.batch.row_results import Flat
from nimble_worker.batch.rows import as_text
from nimble_worker.batch.table import Table
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.logs import log

_MAX_ROWS, _MAX_COLUMNS, _MAX_CELL_LENGTH = 1_048_576, 16_384, 32_767
_MAX_DIGITS = 15
_INSTEAD = "write CSV, JSON Lines or Parquet"
# What XML cannot hold or would turn into a line feed, and text that looks like the escape for it.
_ESCAPED = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ESCAPE_LENGTH = len("_x0000_")


def check_fits(table: Table, added: int) -> None:
    """Before any row is scored."""
    if table.total >= _MAX_ROWS:
        raise SettingsError(
            f"a sheet holds {_MAX_ROWS - 1} rows, and the input has {table.total}; {_INSTEAD}"
        )
    if (columns := sum(_widths(table).values()) + added) > _MAX_COLUMNS:
        raise SettingsError(f"a sheet holds {_MAX_COLUMNS} columns, and this needs {columns}; {_INSTEAD}")


def write(
    file: IO[bytes], table: Table, names: Mapping[str, str], added: Mapping[str, type], flats: Iterator[Flat]
) -> None:
    widths, book = _widths(table), openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("answers")
    sheet.freeze_panes = "A2"
    try:
        sheet.append([cell_of(sheet, name, Font(bold=True)) for name in [*_headings(names, widths), *added]])
        for row, flat in zip(table.rows(), flats, strict=True):
            values = []
            for column, width in widths.items():
                pieces = _pieces(row.cells.get(column))
                values += [*pieces, *[None] * (width - len(pieces))]
            sheet.append([cell_of(sheet, value) for value in [*values, *map(flat.get, added)]])
        with ZipFile(file, "w", ZIP_DEFLATED) as archive:
            ExcelWriter(book, archive).save()
    finally:
        # What openpyxl leaves open after a failure prints a traceback when it is collected.
        with suppress(Exception):
            sheet.close()


def _headings(names: Mapping[str, str], widths: Mapping[str, int]) -> Iterator[str]:
    for column, name in names.items():
        yield name
        if widths[column] > 1:
            log.warning("text too long for a cell goes on in the next columns", column=quoted(name))
        for part in range(2, widths[column] + 1):
            yield unused(f"{name} (part {part})", names.values())


def _widths(table: Table) -> dict[str, int]:
    """How many cells each column's longest text takes."""
    widths = dict.fromkeys(table.columns, 1)
    for row in table.rows():
        for column, cell in row.cells.items():
            widths[column] = max(widths[column], len(_pieces(cell)))
    return widths


def _pieces(cell: object) -> list[Any]:
    if _is_native(cell):
        return [cell]
    text = as_text(cell).encode(errors="backslashreplace").decode()
    if len(text) * _ESCAPE_LENGTH <= _MAX_CELL_LENGTH:
        return [text or None]
    pieces = []
    while text:
        size = _MAX_CELL_LENGTH
        while (excess := _stored_length(text[:size]) - _MAX_CELL_LENGTH) > 0:
            size -= math.ceil(excess / _ESCAPE_LENGTH)
        pieces.append(text[:size])
        text = text[size:]
    return pieces


def _is_native(cell: object) -> bool:
    """Whether Excel holds the value as it is. What it would round or shift is written as text."""
    match cell:
        case int():
            return len(str(abs(cell))) <= _MAX_DIGITS
        case float():
            return math.isfinite(cell)
        case decimal.Decimal():
            return bool(cell.is_finite() and len(cell.as_tuple().digits) <= _MAX_DIGITS)
        case datetime.date() | datetime.time():
            return bool(
                getattr(cell, "tzinfo", None) is None
                and getattr(cell, "year", 1901) > 1900
                and getattr(cell, "microsecond", 0) % 1000 == 0
            )
    return cell is None or isinstance(cell, datetime.timedelta)


def _escaped(text: str) -> str:
    return _ESCAPED.sub(lambda sign: f"_x{ord(sign[0]):04X}_", text)


def _stored_length(text: str) -> int:
    """Excel counts UTF-16 units, and openpyxl cuts what is too long once escaped."""
    return len(_escaped(text).encode("utf-16-le")) // 2


def cell_of(sheet: Any, value: object, font: Font | None = None) -> object:
    if not isinstance(value, str):
        return value
    text = value.encode(errors="backslashreplace").decode()
    if _stored_length(text) > _MAX_CELL_LENGTH:
        raise SettingsError(f"{quoted(text)} is too long for a cell; {_INSTEAD}")
    cell = WriteOnlyCell(sheet, _escaped(text))
    cell.data_type = "s"
    if text.startswith(("=", "+", "-", "@")):
        # So that it stays text even when someone edits the cell.
        cell.quotePrefix = True
    if font:
        cell.font = font
    return cell
