"""JSON, JSON Lines and plain lines."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nimble_worker.batch.columns import TEXT_COLUMN, folded, listed, quoted
from nimble_worker.batch.input_file import InputFile
from nimble_worker.batch.rows import Row
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.strict_json import MAX_DEPTH

_SPACE = re.compile(r"\s*")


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


class Records:
    def __init__(self, rows: Callable[[], Iterable[Row]], columns: Sequence[str] = ()) -> None:
        self.rows, self.columns = rows, columns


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


def read_json(file: InputFile, wanted: Sequence[str]) -> list[Row]:
    """An array of rows, perhaps within objects; or objects one after another."""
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
    records = _records_in(values[0], wanted, file.name) if len(values) == 1 else values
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


def _records_in(document: object, wanted: Sequence[str], file_name: str) -> list[object]:
    if isinstance(document, list):
        return document
    # The second is a labelled job, whose state may hold arrays of its own.
    if not isinstance(document, dict) or {"state", "labels"} <= document.keys():
        return [document]
    keys = {folded(part) for name in wanted for part in (name, name.partition(".")[0])}
    tables = list(_tables_in(document))
    matching = [
        rows for rows in tables if any(keys & set(map(folded, row)) for row in rows if isinstance(row, dict))
    ]
    if any(folded(key) in keys for key, value in document.items() if isinstance(value, str)):
        matching.append([document])
    if len(candidates := matching or tables) == 1:
        return candidates[0]
    values = list(document.values())
    if len(values) == 1 and isinstance(values[0], list):
        return values[0]
    if candidates or (values and all(isinstance(value, dict | list) for value in values)):
        raise SettingsError(
            f"{file_name} is an object with the keys {listed(list(document))}, and its rows are "
            "not in one plain place; save them as one array of objects, or as JSON Lines"
        )
    return [document]


def _lines(file: InputFile) -> Iterator[tuple[int, str]]:
    with file.text(newline=None) as text:
        for number, line in enumerate(text, start=1):
            # Files joined end to end have a byte order mark at each start; old programs end with Ctrl-Z.
            yield number, line.removeprefix("\ufeff").removesuffix("\x1a").removesuffix("\n")


def _tables_in(value: object, depth: int = 0) -> Iterator[list[object]]:
    """The arrays of objects that lie in no other array."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        yield value
    elif isinstance(value, dict) and depth < MAX_DEPTH:
        for member in value.values():
            yield from _tables_in(member, depth + 1)


def _is_too_deep(value: object, depth: int = 0) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth >= MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)


def _detail(error: Exception, place: str) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f" at {place.format(error)}: {error.msg.removesuffix(' at')}"
    return ": it is nested too deeply, or holds an integer of too many digits"
