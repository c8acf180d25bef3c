"""Reads the text files that people write and export, however their program saved them."""

import codecs
import json
import os
import re
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

from nimble_worker.core.errors import SettingsError

# Windows-1252 decodes nearly any bytes. Western text never has an unassigned byte, nor UTF-8's
# commonest sequences (a mixture).
_NEVER_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xc2\xc3][\x80-\xbf]|\xe2\x80|\xf0\x9f")
# It seldom has a word of only non-ASCII signs (another alphabet), UTF-8's other letters, or a sign
# or capital inside a word (the accents of Mac Roman and DOS).
_SELDOM_WESTERN = re.compile(
    rb"([\x80-\xff])(?!\1)[\x80-\xff]{3,}|[\xc4-\xc6\xce-\xd9][\x80-\xbf]"
    rb"|(?<=[a-z])[\x82\x83\x87-\x8a\x8c\x8e\x9f]"
)
_ASCII = bytes(range(128))

Blocks = Callable[[], Iterable[bytes]]


def user_path(given: str | Path) -> Path:
    return Path(os.path.expanduser(given))  # noqa: PTH111 (Path's own raises on an unknown user)


def read_text(path: Path) -> str:
    """With plain line ends."""
    try:
        return re.sub("\r\n?", "\n", decode_text(user_path(path).read_bytes(), str(path)))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error


def decode_text(data: bytes, source: str) -> str:
    text = data.decode(find_encoding(lambda: [data], source, "save it as UTF-8"))
    if "\0" in text:
        raise SettingsError(f"{source} holds NUL bytes, so is not text; save it as UTF-8")
    return text


def find_encoding(blocks: Blocks, source: str, remedy: str) -> str:
    """The Unicode encoding, or else Windows-1252, in which all of `blocks()` can be read."""
    # Despite its home, it knows only byte order marks and where NUL bytes fall.
    encoding = json.detect_encoding(next(iter(blocks()), b""))
    if (line := undecodable_line(blocks(), encoding)) is None:
        return encoding
    if encoding != "utf-8":
        name = encoding.removesuffix("-sig").upper()
        raise SettingsError(f"{source} begins as {name}, but line {line} is not; {remedy}")
    if not _is_western(blocks()):
        raise SettingsError(f"{source} is not UTF-8 (line {line}), nor Windows-1252; mend it, or {remedy}")
    return "cp1252"


def _is_western(blocks: Iterable[bytes]) -> bool:
    odd = high = 0
    for block in blocks:
        if _NEVER_WESTERN.search(block):
            return False
        odd += sum(len(found[0]) for found in _SELDOM_WESTERN.finditer(block))
        high += len(block.translate(None, _ASCII))
    return 4 * odd < high


def undecodable_line(blocks: Iterable[bytes], encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for block in chain(blocks, [b""]):
        try:
            line += decoder.decode(block, final=not block).count("\n")
        except UnicodeError as error:
            return line + block.count(b"\n", 0, getattr(error, "start", 0))
    return None
