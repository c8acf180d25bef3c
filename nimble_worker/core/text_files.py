"""Reads the text files that people write and export, however their program saved them."""

import codecs
import os
import re
from collections.abc import Iterable
from itertools import chain, dropwhile, islice
from pathlib import Path

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.logs import log

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# What Windows and Excel for Mac save in. Each further candidate is one more that a short Western file can be
# taken for, as French is for Hebrew's cp1255.
_SINGLE_BYTE = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1256", "mac-roman")
_CODE_PAGES = (*_SINGLE_BYTE, "cp932", "cp949", "gb18030", "big5hkscs")
_PLAIN_ASCII = re.compile(rb"[\x01-\x7f]*")
_SAMPLE_BLOCKS = 4


def user_path(given: str | Path) -> Path:
    return Path(os.path.expanduser(given))  # noqa: PTH111 (Path's own raises on an unknown user)


def read_text(path: Path) -> str:
    """With plain line ends."""
    try:
        return re.sub("\r\n?", "\n", decode_text(user_path(path).read_bytes(), str(path)))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from error


def decode_text(data: bytes, source: str) -> str:
    encoding = detect_encoding([data], source, "save it as UTF-8")
    check_decodes([data], encoding, source, "save it as UTF-8")
    if "\0" in (text := data.decode(encoding)):
        raise SettingsError(f"{source} holds NUL bytes, so is not text; save it as UTF-8")
    return text


def detect_encoding(blocks: Iterable[bytes], source: str, remedy: str) -> str:
    import chardet

    # Plain ASCII reads the same in every candidate, so the sample starts where it ends.
    sample = b"".join(islice(dropwhile(_PLAIN_ASCII.fullmatch, blocks), _SAMPLE_BLOCKS))
    encoding = chardet.detect(
        sample,
        include_encodings=["ascii", *_UNICODE, *_CODE_PAGES],
        max_bytes=len(sample) + 1,
        compat_names=False,
        no_match_encoding=None,
    )["encoding"]
    if encoding is None:
        raise SettingsError(f"{source} is not text: not UTF-8, nor in another usual encoding; {remedy}")
    if encoding in _CODE_PAGES:
        log.warning(f"{source} is not UTF-8, and is read as {encoding}; if that is wrong, {remedy}")
    # Of a sample, "ascii" says nothing of what follows it.
    return "utf-8" if encoding == "ascii" else encoding


def check_decodes(blocks: Iterable[bytes], encoding: str, source: str, remedy: str) -> None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for block in chain(blocks, [b""]):
        try:
            line += decoder.decode(block, final=not block).count("\n")
        except UnicodeError as error:
            line += block.count(b"\n", 0, getattr(error, "start", 0))
            name = encoding.removesuffix("-sig").upper()
            raise SettingsError(f"{source} is not {name} (line {line}); {remedy}") from None
