"""The formats that grow a row at a time.

A record is a prefix, which follows from the input's row alone, and a suffix, which holds its
result. So an output can be checked against its input, and is its own account of what is done.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import IO

from nimble_worker.batch.row_results import Flat, RowResult, output_names
from nimble_worker.batch.rows import Row, as_json, as_text
from nimble_worker.core.job import Question

# JSON lets these pass, but some line readers split on them, and some terminals obey them.
_UNSAFE_IN_A_LINE = re.compile("[\x7f-\x9f\u2028\u2029]")
# Spreadsheets skip white space and NUL, and some read full-width signs as the plain ones.
_FORMULA = re.compile(r"[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)


class JsonLines:
    header = b""

    def __init__(self, names: Mapping[str, str]) -> None:
        """`names` has each input column's name in the output."""
        self.names = names

    def prefix(self, row: Row) -> bytes:
        cells = {self.names[column]: as_json(cell) for column, cell in row.cells.items()}
        text = json.dumps(cells, ensure_ascii=False, separators=(",", ":"))
        return _json_bytes(text)[:-1] + (b"," if cells else b"")

    def suffix(self, result: RowResult, flat: Flat) -> bytes:
        return _json_bytes(result.model_dump_json())[1:] + b"\n"

    def read_suffix(self, stream: IO[bytes]) -> Flat | None:
        """None if the file ends first. Raises ValueError for what `suffix` did not write."""
        line = stream.readline()
        return RowResult.model_validate_json(b"{" + line).flat() if line.endswith(b"\n") else None


class Journal(JsonLines):
    """Only the rows' numbers: their cells are read from the input again at the end, with their types."""

    def prefix(self, row: Row) -> bytes:
        return b'{"row":%d,' % row.number

    @staticmethod
    def read_record(line: bytes) -> Flat:
        return RowResult.model_validate_json(b"{" + line.partition(b",")[2]).flat()


class Delimited:
    def __init__(
        self,
        columns: Sequence[str],
        added: Mapping[str, type],
        questions: Sequence[Question],
        delimiter: str,
        *,
        with_bom: bool,
    ) -> None:
        """`with_bom` starts the file with a byte order mark, without which Excel misreads UTF-8."""
        self._added, self._delimiter = added, delimiter
        self._labels = {
            escape_formula(option.key): option.key for asked in questions for option in asked.options
        }
        # `writerow` returns what `write` does, which here is the line.
        self._writer = csv.writer(SimpleNamespace(write=str), delimiter=delimiter)
        self.names = output_names(columns, self._added)
        self.header = "\ufeff".encode() * with_bom + self._line([*self.names.values(), *self._added])

    def prefix(self, row: Row) -> bytes:
        return self._line([*map(row.cells.get, self.names), None]).removesuffix(b"\r\n")

    def suffix(self, result: RowResult, flat: Flat) -> bytes:
        return self._line(map(flat.get, self._added))

    def read_suffix(self, stream: IO[bytes]) -> Flat | None:
        suffix = b""
        while not suffix.endswith(b"\n") or suffix.count(b'"') % 2:
            if not (line := stream.readline()):
                return None
            suffix += line
        try:
            (cells,) = csv.reader(io.StringIO(suffix.decode(), newline=""), delimiter=self._delimiter)
        except csv.Error as error:
            raise ValueError(error) from error
        return {
            name: cell == "true" if kind is bool else self._labels.get(cell, cell)
            for (name, kind), cell in zip(self._added.items(), cells, strict=True)
        }

    def _line(self, cells: Iterable[object]) -> bytes:
        line: str = self._writer.writerow([escape_formula(as_text(cell)) for cell in cells])
        return line.encode(errors="backslashreplace")


def escape_formula(text: str) -> str:
    """With an apostrophe in front, if a spreadsheet would run it. A number stays a number."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _json_bytes(text: str) -> bytes:
    if text.isascii() and "\x7f" not in text:
        return text.encode()
    escaped = _UNSAFE_IN_A_LINE.sub(lambda sign: f"\\u{ord(sign[0]):04x}", text)
    # A lone surrogate's replacement is also its escape in JSON.
    return escaped.encode(errors="backslashreplace")
