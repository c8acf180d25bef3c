"""An input that can be read more than once, and the flags that say how to read it."""

import codecs
import gzip
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import IO, TextIO

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.text_files import check_decodes, detect_encoding, user_path

_BLOCK_BYTES = 2**13
_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class ReadOptions:
    """Each is found from the file when None. `header_row` 0 means that there is no header.

    All enter a batch's sidecar, where one that an earlier release lacked counts as None.
    """

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    no_quotes: bool = False
    records: str | None = None
    keep_short_rows: bool | None = None
    no_text: bool | None = None


class InputFile:
    """`path` is None for standard input."""

    def __init__(self, path: Path | None, stream: FileIO, encoding: str | None) -> None:
        self.path, self.stream = path, stream
        self._given_encoding = None if encoding is None else _codec_name(encoding)
        self.name = "standard input" if path is None else str(path)
        self._stamp = self._current_stamp()

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix if self.path else ""

    @cached_property
    def head(self) -> bytes:
        return next(self._blocks(), b"")

    @cached_property
    def digest(self) -> str:
        self.stream.seek(0)
        return hashlib.file_digest(self.stream, "sha256").hexdigest()

    @cached_property
    def encoding(self) -> str:
        remedy = "mend it, or name its encoding with --encoding"
        name = self._given_encoding or detect_encoding(self._blocks(), self.name, remedy)
        check_decodes(self._blocks(), name, self.name, remedy)
        return "utf-8-sig" if name == "utf-8" and self.head.startswith(codecs.BOM_UTF8) else name

    def text(self, newline: str | None) -> TextIO:
        """From the start. It shares its position with every other view of this file."""
        encoding = self.encoding
        self.stream.seek(0)
        return open(self.stream.fileno(), encoding=encoding, newline=newline, closefd=False)

    def require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise SettingsError(f"{self.name} was written to while it was being read")

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def _blocks(self) -> Iterator[bytes]:
        self.stream.seek(0)
        while block := self.stream.read(_BLOCK_BYTES):
            yield block


@contextmanager
def open_input(source: str | Path, encoding: str | None) -> Iterator[InputFile]:
    """A pipe, or a gzipped file, is first copied to a temporary file that has no name."""
    path = None if source == "-" else user_path(source)
    with ExitStack() as stack:
        if path is None:
            if sys.stdin is None:
                raise SettingsError("standard input is closed")
            stream = _copy(sys.stdin.buffer, stack)
        else:
            try:
                stream = stack.enter_context(path.open("rb", buffering=0))
            except OSError as error:
                raise SettingsError(f"cannot read {source}: {error.strerror}") from error
            if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                stream = _copy(stream, stack)
        if stream.read(len(_GZIP)) == _GZIP:
            stream.seek(0)
            try:
                stream = _copy(gzip.GzipFile(fileobj=stream), stack)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise SettingsError(f"{source} is a damaged gzip file: {error}") from error
        yield InputFile(path, stream, encoding)


def _codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # refuses the codecs that are not for text, such as hex
        return codecs.lookup(encoding).name
    except (LookupError, ValueError):
        raise SettingsError(f"--encoding: {encoding!r} is unknown; try utf-8, cp1250 or shift_jis") from None


def _copy(stream: IO[bytes] | gzip.GzipFile, stack: ExitStack) -> FileIO:
    copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    # Buffered, since a raw write may be a short one.
    with open(copy.fileno(), "wb", closefd=False) as whole:
        shutil.copyfileobj(stream, whole)
    copy.seek(0)
    return copy
