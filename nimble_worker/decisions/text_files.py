"""Reads the small text files that people write by hand, however their editor saved them."""

import codecs
import os
from pathlib import Path

from nimble_worker.decisions.errors import SettingsError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def user_path(given: str | Path) -> Path:
    return Path(os.path.expanduser(given))  # noqa: PTH111 (Path's own raises on an unknown user)


def read_text(path: Path) -> str:
    try:
        return decode_text(user_path(path).read_bytes(), str(path))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, or UTF-16 or UTF-32 by its mark. Other encodings cannot be told apart, so are refused."""
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{source} is not UTF-8 (line {line}); save it as UTF-8") from None
    if "\0" in text:
        raise SettingsError(f"{source} holds NUL bytes: it is binary, or unmarked UTF-16; save it as UTF-8")
    return text
