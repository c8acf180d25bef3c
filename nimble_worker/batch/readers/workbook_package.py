"""Opens the workbooks that Excel opens and openpyxl alone does not, and finds their merged cells."""

import io
import re
from collections.abc import Iterator
from typing import IO, Any
from zipfile import ZipFile, ZipInfo

from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet.cell_range import CellRange

# Strict Open XML has other names for the same things.
_STRICT = re.compile(
    rb"""(\s(?:xmlns(?::\w+)?|Type)=["'])http://purl\.oclc\.org/ooxml/(spreadsheetml|officeDocument)/"""
)
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_BLOCK_BYTES = 2**20


def open_workbook(stream: IO[bytes], *, values: bool) -> Any:
    reader: Any = ExcelReader(stream, read_only=True, data_only=values, keep_links=False)
    reader.archive = reader.valid_files = _Package(stream)
    reader.read()
    return reader.wb


def merged_ranges(sheet: Any) -> Iterator[CellRange]:
    """They follow the last row, and a search is far quicker than parsing every cell to get there."""
    with sheet._get_source() as source:
        rest = b""
        while block := source.read(_BLOCK_BYTES):
            tags, end, rest = (rest + block).rpartition(b">")
            if b"mergeCell" in tags:
                yield from (CellRange(found.decode()) for found in _MERGED.findall(tags + end))


class _Package(ZipFile):
    """The standard says that the case of a part's name does not matter."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self._parts = {_key(part.filename): part for part in self.infolist()}

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._parts

    def getinfo(self, name: str) -> ZipInfo:
        return self._parts[_key(name)]

    def open(self, name: str | ZipInfo, *arguments: Any, **options: Any) -> IO[bytes]:
        return io.BufferedReader(_Transitional(super().open(name, *arguments, **options)))


class _Transitional(io.RawIOBase):
    """A part with the usual namespaces, which it declares at its start."""

    def __init__(self, part: IO[bytes]) -> None:
        start = _STRICT.sub(rb"\1http://schemas.openxmlformats.org/\2/2006/", part.read(_BLOCK_BYTES))
        self._start, self._rest = io.BytesIO(start), part

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._start.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(block)] = block
        return len(block)


def _key(name: str) -> str:
    return name.replace("\\", "/").lower()
