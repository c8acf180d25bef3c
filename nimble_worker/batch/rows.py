"""Rows and their cells. A cell keeps the type that its file gave it."""

import base64
import datetime
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Row:
    """`number` is where a person finds it: a line, a sheet's row, or a record's place, from 1.

    `error` says why the cells cannot be trusted. A JSON row may lack some of the table's columns.
    """

    number: int
    cells: dict[str, Any]
    error: str | None = None


class Reader:
    # Each heading as the file has it, with its column's name.
    headed: Sequence[tuple[object, str]] = ()
    # The rows left out there that are not blank. Complete once `rows` has been read to its end.
    above_header: Sequence[int] = ()
    # What may have been misread, in words. Complete then too.
    doubts: Sequence[str] = ()

    @property
    def columns(self) -> Sequence[str]:
        """Complete once `rows` has been read to its end. Empty if each row names its own."""
        return [column for _, column in self.headed]

    def rows(self) -> Iterable[Row]:
        """From the start, blank rows included. One pass at a time."""
        raise NotImplementedError

    def classes(self, path: tuple[str, ...]) -> tuple[str, ...]:
        """The names that the file gives to the numbers in a column."""
        return ()


class NoValue(str):
    """What a sheet holds in place of a value: an error such as #N/A, or a formula never calculated."""


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def at_path(cell: object, keys: Sequence[str]) -> object:
    """What nested objects hold under the keys, or None."""
    for key in keys:
        cell = cell.get(key) if isinstance(cell, dict) else None
    return cell


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "..."


def as_json(cell: object) -> Any:
    """The cell in JSON's own types. NaN is a missing value; what JSON lacks becomes text."""
    match cell:
        case str() | int() | None:
            return cell
        case float():
            return cell if math.isfinite(cell) else None if math.isnan(cell) else str(cell)
        case Mapping():
            return {as_text(key): as_json(value) for key, value in cell.items()}
        case list() | tuple():
            return [as_json(item) for item in cell]
        case datetime.date() | datetime.time():
            return cell.isoformat()
        case bytes():
            return base64.b64encode(cell).decode()
    return str(cell)


def as_text(cell: object) -> str:
    if cell is None or isinstance(cell, bool):
        return "" if cell is None else "true" if cell else "false"
    value = cell if isinstance(cell, str) else as_json(cell)
    if isinstance(value, (str, float)):
        return str(value)
    return "" if value is None else json.dumps(value, ensure_ascii=False)
