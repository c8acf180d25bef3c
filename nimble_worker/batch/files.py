"""Writing a file safely: never over an input, and never in part."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.text_files import user_path


def is_same_file(source: str | Path, path: Path) -> bool:
    """Under any name. A `source` of "-" is standard input, which may be redirected from `path`."""
    try:
        status = os.fstat(0) if source == "-" else user_path(source).stat()
        return os.path.samestat(status, path.stat())
    except OSError:
        return False


def check_output(path: Path, flag: str, inputs: Iterable[str | None]) -> bytes:
    """Before a long run. Returns the first bytes of the file that writing would replace."""
    if path.is_dir():
        raise SettingsError(f"{flag}: {path} is a folder; name a file")
    if _is_stream(path):
        return b""
    folder = path.resolve().parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise SettingsError(f"{flag}: the folder {folder} does not exist, or cannot be written to")
    if not path.exists():
        return b""
    if any(is_same_file(source, path) for source in inputs if source):
        raise SettingsError(f"{flag}: {path} is also an input; name another file")
    with path.open("rb") as file:
        return file.read(1024)


def write_output(path: Path, text: str) -> None:
    draft = path.resolve().with_name(f".{os.getpid()}.partial")
    with path.open("wb") if _is_stream(path) else atomic_write(path.resolve(), draft) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextmanager
def atomic_write(path: Path, draft: Path) -> Iterator[IO[bytes]]:
    """Whoever reads `path` meanwhile, or after a kill, finds the old file or the new."""
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        discard(draft)


def discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _is_stream(path: Path) -> bool:
    """A pipe or a device."""
    return path.exists() and not path.is_file()
