"""JSON, JSON Lines and plain lines."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nimble_worker.batch.columns import TEXT_COLUMN, quoted
from nimble_worker.batch.input_file import InputFile
from nimble_worker.batch.readers.json_rows import rows_in
from nimble_worker.batch.rows import Reader, Row
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.strict_json import MAX_DEPTH

# Files joined end to end have a byte order mark at each start.
_SPACE = re.compile(r"[\s\ufeff]*")


class _WithDuplicate(dict[str, Any]):
    """An object in which the key `duplicate` came twice."""

    duplicate = ""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        members = _WithDuplicate(members)
        members.duplicate = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return members


# Not strict, so that a tab typed inside a string is read as a tab.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


class Records(Reader):
    def __init__(self, rows: Callable[[], Iterable[Row]], columns: Sequence[str] = ()) -> None:
        self._rows, self.headed = rows, [(column, column) for column in columns]

    def rows(self) -> Iterable[Row]:
        return self._rows()


def read_lines(file: InputFile, column: str) -> Iterator[Row]:
    return (Row(number, {column: line}) for number, line in _lines(file))


def read_json_lines(file: InputFile) -> Iterator[Row]:
    """A line that is not JSON is that row's error alone."""
    for number, line in _lines(file):
        if not line.strip():
            continue
        try:
            record = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            yield Row(number, {}, f"is not valid JSON{_detail(error, 'column {0.colno}')}")
        else:
            yield _row(number, record, may_be_deep=line.count("{") + line.count("[") > MAX_DEPTH)


def read_json(file: InputFile, wanted: Sequence[str], path: str | None) -> list[Row]:
    with file.text(newline=None) as stream:
        text = stream.read().rstrip().removesuffix("\x1a")
    values, at = [], 0
    try:
        while (space := _SPACE.match(text, at)) and space.end() < len(text):
            value, at = _DECODER.raw_decode(text, space.end())
            values.append(value)
    except (ValueError, RecursionError) as error:
        detail = _detail(error, "line {0.lineno}, column {0.colno}")
        raise SettingsError(
            f"{file.name} is not valid JSON{detail}; if it is another format, give --format"
        ) from None
    records = rows_in(values, wanted, path, file.name)
    return [_row(number, record) for number, record in enumerate(records, start=1)]


def has_a_record_a_line(file: InputFile) -> bool:
    """Whether the first line is a whole object or string, and more follows."""
    lines = (line for _, line in _lines(file) if line.strip())
    first, second = next(lines, ""), next(lines, None)
    try:
        return second is not None and isinstance(_DECODER.decode(first), dict | str)
    except (ValueError, RecursionError):
        return False


def _row(number: int, record: object, *, may_be_deep: bool = True) -> Row:
    if record is None or isinstance(record, str):
        record = {} if record is None else {TEXT_COLUMN: record}
    if not isinstance(record, dict):
        return Row(number, {}, "is neither an object nor a string")
    if may_be_deep and _is_too_deep(record):
        return Row(number, {}, f"is nested deeper than the limit of {MAX_DEPTH} levels")
    error = f"has the key {quoted(record.duplicate)} twice" if isinstance(record, _WithDuplicate) else None
    return Row(number, record, error)


def _lines(file: InputFile) -> Iterator[tuple[int, str]]:
    with file.text(newline=None) as text:
        for number, line in enumerate(text, start=1):
            # Files joined end to end have a byte order mark at each start; old programs end with Ctrl-Z.
            yield number, line.removeprefix("\ufeff").removesuffix("\x1a").removesuffix("\n")


def _is_too_deep(value: object, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth >= MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)


def _detail(error: Exception, place: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f" at {place.format(error)}: {error.msg.removesuffix(' at')}"
    return ": it is nested too deeply, or holds an integer of too many digits"
