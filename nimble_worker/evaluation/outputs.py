"""A command's one output file: checked before the long run, and written whole after it."""

import os
from collections.abc import Iterable
from pathlib import Path

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.text_files import user_path


def check_output(path: Path, flag: str, inputs: Iterable[str | None]) -> bytes:
    """The first bytes of the file that writing would replace."""
    if path.is_dir():
        raise SettingsError(f"{flag}: {path} is a folder; name a file")
    if not path.exists() or path.is_file():
        folder = path.resolve().parent
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise SettingsError(f"{flag}: the folder {folder} does not exist, or cannot be written to")
    if not path.is_file():
        return b""
    for given in filter(None, inputs):
        if _is_same(given, path):
            raise SettingsError(f"{flag}: {path} is also an input; name another file")
    with path.open("rb") as file:
        return file.read(1024)


def write_output(path: Path, text: str) -> None:
    """A worker that starts meanwhile reads the old file or the new, never a part."""
    data = text.encode("utf-8", "backslashreplace")
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # a pipe or a device
        return
    path = path.resolve()
    partial = path.with_name(f".{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_same(given: str, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(0) if given == "-" else user_path(given).stat(), path.stat())
    except OSError:
        return False
