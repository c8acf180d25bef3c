"""CSV and TSV, with whichever delimiter the file has."""

import csv
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain

from nimble_worker.batch.columns import quoted
from nimble_worker.batch.input_file import InputFile, ReadOptions
from nimble_worker.batch.readers.grid import Grid
from nimble_worker.batch.readers.header import Header, Record, find_header, is_spaced, sample_of
from nimble_worker.batch.rows import as_text, is_blank
from nimble_worker.core.errors import SettingsError

_DELIMITERS = (",", ";", "\t", "|")
_NAMED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
# A lone surrogate, which decoded text never holds: a single column has no delimiter to find.
_NO_DELIMITER = "\udfff"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
# Above a job's own limit, yet it keeps an unclosed quote from drawing a whole file into memory.
_MAX_CELL_LENGTH = 2**26
_SAMPLE_CHARACTERS = 2**22


@dataclass(frozen=True)
class _Dialect:
    """The start of the file, as one delimiter splits it."""

    delimiter: str
    header: Header
    body: Sequence[Record]
    # Whether a space follows each of the header's delimiters, as people type them.
    is_spaced: bool

    @property
    def width(self) -> int:
        return len(self.header.cells)

    @property
    def consistency(self) -> float:
        return sum(len(cells) == self.width for _, cells in self.body) / len(self.body) if self.body else 1

    @property
    def may_be_prose(self) -> bool:
        split = [cells for _, cells in self.body if len(cells) > 1]
        return self.is_spaced if self.header.number else bool(split) and all(map(is_spaced, split))

    @property
    def score(self) -> tuple[int, bool, float, int, bool]:
        consistency = self.consistency if self.width > 1 else 0.5
        return (
            self.header.found,
            not self.may_be_prose,
            consistency,
            self.width,
            bool(self.header.alternative),
        )

    def error_of(self, cells: Sequence[str]) -> str | None:
        if extra := cells[self.width :]:
            # A blank last cell may be all that was pushed out, by a comma and its space in the text.
            is_shifted = any(cell.startswith(" ") for cell in cells[1 : self.width]) and self.consistency
            if is_shifted or not all(map(is_blank, extra)):
                cause = f"is a {quoted(self.delimiter)} in a cell without quotes round it?"
                return f"has {len(cells)} cells, and the header {self.width}; {cause}"
        if self.delimiter == "\t" and self.width > 1:
            # Many programs write tabs without quoting, so two stray quotes enclose whole rows.
            lines = "\t".join(cells).split("\n")
            if lines[1:] and all(line.count("\t") == self.width - 1 for line in lines):
                return f"is {len(lines)} rows joined by quotes; give --no-quotes if quotes are plain text"
        return None


def read_delimited(file: InputFile, options: ReadOptions, wanted: Sequence[str]) -> Grid:
    dialects = _dialects(file, options, wanted)
    if not dialects:
        if options.header_row:
            raise SettingsError(f"--header-row: no row begins on line {options.header_row} of {file.name}")
        return Grid(list, Header(0, [], 0))
    best, *others = dialects
    if others and best.width > 1 and others[0].score == best.score:
        either = f"{quoted(best.delimiter)} or by {quoted(others[0].delimiter)}"
        raise SettingsError(f"{file.name} could be cut by {either}; say which with --delimiter")
    delimiter = best.delimiter if best.width > 1 or not others else _NO_DELIMITER
    records = partial(_records, file, delimiter, options.no_quotes, spaced=best.is_spaced)
    return Grid(records, best.header.confirmed(file.name, options.header_row), "", best.error_of)


def is_delimited(file: InputFile, options: ReadOptions, wanted: Sequence[str]) -> bool:
    """For a file whose name does not say: whether it is a table, or lines of text."""
    for dialect in _dialects(file, options, wanted)[:1]:
        header, is_split = dialect.header, dialect.width > 1 and bool(dialect.body)
        if dialect.is_spaced:
            is_table = header.number == 1 and is_split and dialect.consistency == 1
        else:
            is_table = header.number == 1 or (dialect.width > 1 and dialect.consistency > 0)
        if header.found and is_table:
            return True
        # In prose, a space follows a comma.
        is_prose = dialect.is_spaced or any(as_text(cell).startswith(" ") for cell in header.cells)
        if is_split and dialect.consistency >= 0.5 and (header.found or not is_prose):
            raise SettingsError(
                f"{file.name} could be a table or lines of text; give --format csv or --format lines"
            )
    return False


def _dialects(file: InputFile, options: ReadOptions, wanted: Sequence[str]) -> list[_Dialect]:
    """Best first."""
    dialects = (_dialect(file, options, wanted, delimiter) for delimiter in _candidates(file, options))
    return sorted(filter(None, dialects), key=lambda dialect: dialect.score, reverse=True)


def _dialect(
    file: InputFile, options: ReadOptions, wanted: Sequence[str], delimiter: str, *, spaced: bool = False
) -> _Dialect | None:
    with closing(_records(file, delimiter, options.no_quotes, spaced=spaced, sampling=True)) as records:
        sample = sample_of(records, options.header_row)
    if (header := find_header(sample, options.header_row, wanted)) is None:
        return None
    if not spaced and is_spaced(header.cells):
        return _dialect(file, options, wanted, delimiter, spaced=True)
    return _Dialect(delimiter, header, [record for record in sample if record[0] > header.number], spaced)


def _candidates(file: InputFile, options: ReadOptions) -> Sequence[str]:
    if options.delimiter is not None:
        delimiter = _NAMED.get(options.delimiter.lower(), options.delimiter)
        if len(delimiter) != 1 or delimiter in '"\r\n':
            raise SettingsError("--delimiter: expected one character, such as ';', or the word tab")
        return [delimiter]
    if options.format == "tsv":
        return ["\t"]
    with file.text(newline=None) as text:
        declared = _SEP_LINE.fullmatch(text.readline(1000))
    return [declared[1]] if declared and declared[1] != '"' else _DELIMITERS


def _records(
    file: InputFile, delimiter: str, no_quotes: bool, *, spaced: bool = False, sampling: bool = False
) -> Generator[Record]:
    """Each with the line on which it begins. A sample forgives bad quoting, as its delimiter may be wrong."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    with file.text(newline="") as text:
        first = text.readline()
        rest = _first_lines(text) if sampling else text
        reader = csv.reader(
            chain(["\n" if _SEP_LINE.fullmatch(first) else first], rest),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if no_quotes else csv.QUOTE_MINIMAL,
            skipinitialspace=spaced,
            strict=not sampling,
        )
        line = 1
        try:
            for cells in reader:
                # Old programs end a file with Ctrl-Z.
                yield line, [] if cells == ["\x1a"] else cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise SettingsError(
                f"{file.name}, line {line}: {_quoting_error(error, line, reader.line_num)}"
            ) from None


def _first_lines(lines: Iterator[str]) -> Iterator[str]:
    left = _SAMPLE_CHARACTERS
    while left > 0 and (line := next(lines, "")):
        left -= len(line)
        yield line


def _quoting_error(error: csv.Error, first_line: int, last_line: int) -> str:
    if "field limit" in str(error):
        cause = f"a cell is over {_MAX_CELL_LENGTH} characters long, or its quote is never closed"
    elif "end of data" in str(error):
        cause = "a cell opens with a quote that is never closed"
    else:
        where = "" if last_line == first_line else f" on line {last_line}"
        cause = f"a cell opens with a quote, and text follows the quote that closes it{where}"
    return f"{cause}; mend it, or give --no-quotes if quotes in this file are plain text"
