from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from typing import IO, Any
from zipfile import BadZipFile

import openpyxl
from openpyxl.utils.escape import unescape

from nimble_worker.batch.row_results import Flat
from nimble_worker.batch.writers.excel import cell_of

_SHEET = "answers"


def read(source: IO[bytes], added: Collection[str]) -> Iterator[Flat]:
    """Raises ValueError or KeyError for what is no such output."""
    try:
        with closing(openpyxl.load_workbook(source, read_only=True)) as book:
            rows = book[_SHEET].iter_rows(values_only=True)
            places = _places(next(rows, ()), added)
            for row in rows:
                yield {name: _value(row[at]) for name, at in places.items() if at < len(row)}
    except BadZipFile as error:
        raise ValueError(error) from error


def patch(source: IO[bytes], file: IO[bytes], added: Collection[str], flats: Mapping[int, Flat]) -> None:
    """`flats` are by the rows' places, from 0."""
    book = openpyxl.load_workbook(source)
    sheet = book[_SHEET]
    for name, at in _places(next(sheet.iter_rows(values_only=True)), added).items():
        for place, flat in flats.items():
            cell, value = sheet.cell(place + 2, at + 1), flat.get(name)
            made: Any = cell_of(sheet, value)
            if isinstance(value, str):
                cell.value, cell.data_type, cell.quotePrefix = made.value, made.data_type, made.quotePrefix
            else:
                cell.value = value
    book.save(file)


def _places(header: tuple[object, ...], added: Collection[str]) -> dict[str, int]:
    return {name: [*map(_value, header)].index(name) for name in added}


def _value(cell: object) -> object:
    return unescape(cell) if isinstance(cell, str) else cell
