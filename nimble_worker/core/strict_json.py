"""JSON that has one meaning: no repeated keys, no NaN, no lone surrogates, bounded depth and size."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from nimble_worker.core.errors import InvalidJobError, InvalidJsonError, Location

MAX_DEPTH = 64
MAX_VALUES = 200_000
# Long numbers are slow to read. No job is larger, without its images.
MAX_BYTES_OUTSIDE_STRINGS = 8 * 2**20

_STEP_BYTES = 2**18
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"


class _RepeatedKey(str):
    """Stands for an object until `plain_json` can say where it is; the parser's hook cannot."""


def parse_json(text: str | bytes, location: Location = ()) -> Any:
    """Parse `text`, or raise InvalidJobError. `location` is where the value belongs in a job."""
    value = parse_unchecked(text, location)
    return value if _is_plain(value, len(location)) else plain_json(value, location)


def parse_unchecked(text: str | bytes, location: Location = ()) -> Any:
    """Each part of the value must still pass `plain_json`."""
    if len(text) > MAX_VALUES:
        _check_amount(text if isinstance(text, bytes) else text.encode(errors="replace"), location)
    try:
        if isinstance(text, bytes):
            text = text.decode()
        value = json.loads(text.removeprefix("\ufeff"), object_pairs_hook=_object)
    except UnicodeDecodeError as error:
        raise InvalidJsonError(location, f"is not UTF-8 at byte {error.start}") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InvalidJsonError(location, f"is not valid JSON at {place}: {error.msg}") from None
    except RecursionError:
        raise InvalidJobError(location, _TOO_DEEP) from None
    except ValueError:
        raise InvalidJobError(location, "holds an integer of too many digits to read") from None
    return value


def plain_json(value: object, location: Location = ()) -> Any:
    """A checked copy of `value` made of JSON's own types, which its owner can no longer change."""
    if isinstance(value, _RepeatedKey):
        raise InvalidJobError((*location, str(value)), "is a duplicate key")
    if isinstance(value, str):
        return _checked_text(value, location)
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidJobError(location, "is NaN or infinite; a number must be finite")
    if value is None or isinstance(value, int | float):
        return value
    if len(location) >= MAX_DEPTH:
        raise InvalidJobError(location[:3], _TOO_DEEP)
    if isinstance(value, Mapping):
        return {
            _checked_key(key, location): plain_json(item, (*location, key)) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain_json(item, (*location, index)) for index, item in enumerate(value)]
    raise InvalidJobError(location, f"is of type {type(value).__name__}, which JSON cannot hold")


def _check_amount(data: bytes, location: Location) -> None:
    """Before it is parsed, as a few compressed kilobytes can spell millions of values."""
    strings = values = size = 0
    in_string, escape = False, b""
    for start in range(0, len(data), _STEP_BYTES):
        if b"\\" in (step := escape + data[start : start + _STEP_BYTES]):
            step = step.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if step.endswith(b"\\") else b""
        pieces = step.split(b'"')
        outside = b"".join(pieces[in_string::2]).translate(None, b" \t\r\n")
        in_string ^= len(pieces) % 2 == 0
        strings, size = strings + len(pieces) // 2, size + len(outside)
        # Every value but the outermost follows one of these, and has at most a key beside it.
        values += sum(map(outside.count, b",[{"))
        if values > MAX_VALUES or strings > 3 * MAX_VALUES:
            raise InvalidJobError(location, f"holds more than the limit of {MAX_VALUES} JSON values")
        if size > MAX_BYTES_OUTSIDE_STRINGS:
            raise InvalidJobError(
                location, f"has more than the limit of {MAX_BYTES_OUTSIDE_STRINGS} bytes outside its strings"
            )


def _is_plain(parsed: object, depth: int) -> bool:
    """Whether `plain_json` would find no fault. Several times faster, as it keeps no copy or location."""
    level: list[Any] = [parsed]
    for _ in range(depth, MAX_DEPTH):
        inner: list[Any] = []
        for value in level:
            if (kind := type(value)) is str:
                if not value.isascii() and _SURROGATE.search(value):
                    return False
            elif kind is list or kind is dict:
                inner += value
                inner += value.values() if kind is dict else ()
            elif kind is _RepeatedKey or (kind is float and not math.isfinite(value)):
                return False
        if not (level := inner):
            return True
    return False


def _object(pairs: list[tuple[str, Any]]) -> object:
    members = dict(pairs)
    if len(members) == len(pairs):
        return members
    return _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])


def _checked_key(key: object, location: Location) -> str:
    if not isinstance(key, str):
        raise InvalidJobError(location, f"has a key of type {type(key).__name__}; keys must be strings")
    return _checked_text(key, location, "has a key that holds")


def _checked_text(text: str, location: Location, subject: str = "holds") -> str:
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise InvalidJobError(
            location, f"{subject} a lone surrogate at character {found.start()}, which is not valid Unicode"
        )
    return text
