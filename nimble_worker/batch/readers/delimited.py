"""CSV and TSV, with whichever delimiter the file has."""

import csv
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any

from nimble_worker.batch.columns import quoted
from nimble_worker.batch.input_file import InputFile, ReadOptions
from nimble_worker.batch.readers.grid import Grid, Warn
from nimble_worker.batch.readers.header import Header, Record, find_header, headings, is_spaced, sample_of
from nimble_worker.batch.readers.short_rows import Checked, with_splits_marked
from nimble_worker.batch.rows import as_text, is_blank
from nimble_worker.core.errors import SettingsError

_DELIMITERS = (",", ";", "\t", "|")
_NAMED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
# A lone surrogate, which decoded text never holds: a single column has no delimiter to find.
_NO_DELIMITER = "\udfff"
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
# A backslash that escapes neither a quote nor a backslash is text, as in a path.
_BACKSLASH = re.compile(r'(\\["\\])|\\')
# Above a job's own limit, yet it keeps an unclosed quote from drawing a whole file into memory.
_MAX_CELL_LENGTH = 2**26
_SAMPLE_CHARACTERS = 2**22
_SHORT = (
    "has fewer cells than the header, and each such row is read as ending in blanks; "
    "is it a footer, or a line break in a cell without quotes round it? If not, give --keep-short-rows"
)


@dataclass(frozen=True)
class _Dialect:
    """The start of the file, as one delimiter splits it."""

    delimiter: str
    header: Header
    body: Sequence[Record]
    # Whether a space follows each of the header's delimiters, as people type them.
    is_spaced: bool
    # Whether the header is the first record, so that none is left out.
    is_at_the_top: bool

    @cached_property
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
    def score(self) -> tuple[int, bool, bool, float, int, bool]:
        consistency = self.consistency if self.width > 1 else 0.5
        if self.is_at_the_top:
            # A first line that splits is no lone heading, however many short rows follow.
            consistency = max(consistency, 0.5)
        return (
            self.header.found,
            not self.may_be_prose,
            self.is_at_the_top and bool(self.header.found and self.body) and consistency > 0.5,
            consistency,
            self.width,
            bool(self.header.alternative),
        )


def _checked(
    dialect: _Dialect, options: ReadOptions, rows: Iterable[Checked], warn: Warn
) -> Iterator[Checked]:
    """Gives an error to a record that is cut in the wrong places, and warns of one that may be."""
    width = dialect.width
    if not options.keep_short_rows:
        header = headings(dialect.header.cells)
        rows = with_splits_marked(
            rows, width, [cells for _, cells in dialect.body if headings(cells) != header]
        )
    for row in rows:
        number, cells, error = row
        if error is None:
            if len(cells) > width:
                error = _overflow(dialect, cells)
            elif len(cells) < width and not options.keep_short_rows and not all(map(is_blank, cells)):
                warn(number, _SHORT)
            error = error or _joined_rows(dialect, number, cells, warn)
        yield row if error is None else row._replace(error=error)


def _overflow(dialect: _Dialect, cells: Sequence[Any]) -> str | None:
    width = dialect.width
    # A blank last cell may be all that was pushed out, by a comma and its space in the text.
    is_shifted = any(cell.startswith(" ") for cell in cells[1:width]) and dialect.consistency
    if is_shifted or not all(map(is_blank, cells[width:])):
        cause = f"is a {quoted(dialect.delimiter)} in a cell without quotes round it?"
        return f"has {len(cells)} cells, and the header {width}; {cause}"
    return None


def _joined_rows(dialect: _Dialect, number: int, cells: Sequence[Any], warn: Warn) -> str | None:
    """Many programs write tabs without quoting, so two stray quotes enclose whole rows."""
    text = dialect.delimiter.join(cells)
    if "\n" not in text and "\r" not in text:
        return None
    width, delimiter, lines = dialect.width, dialect.delimiter, re.split("[\r\n]+", text)
    are_whole = width == 1 or all(line.count(delimiter) == width - 1 for line in lines)
    has_tabs = delimiter == "\t" and text.count("\t") >= len(cells)
    remedy = "give --no-quotes if quotes are plain text"
    if are_whole and has_tabs and width > 1:
        return f"is {len(lines)} rows joined by quotes; {remedy}"
    if are_whole or has_tabs:
        warn(number, f"has quotes that join lines which could be rows of their own; {remedy}")
    return None


def read_delimited(file: InputFile, options: ReadOptions, wanted: Sequence[str]) -> Grid:
    dialects = _dialects(file, options, wanted)
    if not dialects:
        if options.header_row:
            raise SettingsError(f"--header-row: no row begins on line {options.header_row} of {file.name}")
        return Grid(file.name, list, Header(0, [], 0), options)
    best, *others = dialects
    if others and best.width > 1 and others[0].score == best.score:
        either = f"{quoted(best.delimiter)} or by {quoted(others[0].delimiter)}"
        raise SettingsError(f"{file.name} could be cut by {either}; say which with --delimiter")
    delimiter = best.delimiter if best.width > 1 or not others else _NO_DELIMITER
    records = partial(_records, file, delimiter, options.no_quotes, spaced=best.is_spaced)
    if is_escaped := not options.no_quotes and _has_escaped_quotes(file, records):
        records = partial(records, escaped=True)
        best = _dialect(file, options, wanted, best.delimiter, escaped=True) or best
    grid = Grid(
        file.name, records, best.header.confirmed(file.name), options, partial(_checked, best, options)
    )
    if is_escaped:
        grid.doubts = [f'{file.name} is read with \\" as a quote, since its quotes fit no other way']
    return grid


def _has_escaped_quotes(file: InputFile, records: Callable[..., Iterable[Record]]) -> bool:
    """Only if the file is not valid without, as a cell may well end in a backslash."""

    def is_valid(*, escaped: bool) -> bool:
        try:
            deque(records(escaped=escaped), maxlen=0)
        except SettingsError:
            return False
        return True

    with file.text(newline="") as text:
        has_any = any('\\"' in line for line in text)
    return has_any and not is_valid(escaped=False) and is_valid(escaped=True)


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
    file: InputFile,
    options: ReadOptions,
    wanted: Sequence[str],
    delimiter: str,
    *,
    spaced: bool = False,
    escaped: bool = False,
) -> _Dialect | None:
    start = _records(file, delimiter, options.no_quotes, spaced=spaced, escaped=escaped, sampling=True)
    with closing(start) as records:
        sample = sample_of(records, options.header_row)
    if (header := find_header(sample, options.header_row, wanted)) is None:
        return None
    if not spaced and is_spaced(header.cells):
        return _dialect(file, options, wanted, delimiter, spaced=True, escaped=escaped)
    body = [record for record in sample if record[0] > header.number]
    return _Dialect(delimiter, header, body, spaced, len(sample) - len(body) == 1)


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
    file: InputFile,
    delimiter: str,
    no_quotes: bool,
    *,
    spaced: bool = False,
    escaped: bool = False,
    sampling: bool = False,
) -> Generator[Record]:
    """Each with the line on which it begins. A sample forgives bad quoting, as its delimiter may be wrong."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    with file.text(newline="") as text:
        first = text.readline()
        rest = _first_lines(text) if sampling else text
        lines = chain(["\n" if _SEP_LINE.fullmatch(first) else first], rest)
        reader = csv.reader(
            map(partial(_BACKSLASH.sub, lambda found: found[1] or "\\\\"), lines) if escaped else lines,
            escapechar="\\" if escaped else None,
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
