"""Hashes and small JSON files of a model."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from nimble_worker.core.errors import CorruptModelError, FilesChangedError, ModelAccessError, ModelError
from nimble_worker.core.scorer import Progress

OnProgress = Callable[[Progress], None]
Record = TypeVar("Record", bound=BaseModel)

# What any write to a file changes, and any replacement of it. Empty for a file that is missing.
Stamp = tuple[int, ...]

_CHUNK = 2**22
# A file's times move in steps, of at most this on Linux.
_CLOCK_STEP_SECONDS = 0.01

_is_loading_next = ContextVar("is_loading_next", default=False)
_HANDED_ON_SECONDS = 60
# For each file: what identified its contents when it was hashed, the hash, and when that expires.
_handed_on: dict[Path, tuple[Stamp, str, float]] = {}


def ignore_progress(_: Progress) -> None:
    pass


@contextmanager
def before_loading() -> Iterator[None]:
    """A hash taken inside also serves the next reader of its file, if the file is unchanged by then.

    Only that one, and only soon: a later load must find damage that left a file's times alone.
    """
    token = _is_loading_next.set(True)
    try:
        yield
    finally:
        _is_loading_next.reset(token)


def sha256_of(path: Path, on_progress: OnProgress = ignore_progress) -> str:
    status, stamp = path.stat(), _stamp(path)
    if _is_loading_next.get():
        digest = _hashed(path, status.st_size, on_progress)
        _handed_on[path] = stamp, digest, time.monotonic() + _HANDED_ON_SECONDS
        return digest
    earlier, digest, expiry = _handed_on.pop(path, (None, "", 0.0))
    if earlier == stamp and time.monotonic() < expiry:
        return digest
    return _hashed(path, status.st_size, on_progress)


def stamps_of(paths: Iterable[Path]) -> dict[Path, Stamp]:
    """To be taken before the files are hashed."""
    stamps = {path: _stamp(path) for path in paths}
    if any(abs(time.time() - stamp[-1] / 1e9) < _CLOCK_STEP_SECONDS for stamp in stamps.values() if stamp):
        # A second write within the same step would leave no trace.
        time.sleep(_CLOCK_STEP_SECONDS)
    return stamps


@contextmanager
def unchanged(stamps: Mapping[Path, Stamp]) -> Iterator[None]:
    """What is read inside is what was hashed, or else FilesChangedError is raised, also for another error."""

    def check() -> None:
        for path, stamp in stamps.items():
            if _stamp(path) != stamp:
                raise FilesChangedError(f"{path} changed while the model was being loaded; load it again")

    check()
    try:
        yield
    except Exception:
        check()
        raise
    check()


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _hashed(path: Path, size: int, on_progress: OnProgress) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
            on_progress(Progress("verify", path.name, file.tell(), size))
    return digest.hexdigest()


def read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ModelAccessError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CorruptModelError(f"{path} is not valid JSON: {error}") from error


def read_json_object(path: Path) -> dict[str, Any]:
    document = read_json(path)
    if not isinstance(document, dict):
        raise CorruptModelError(f"{path} must hold a JSON object")
    return document


def read_validated(shape: type[Record], path: Path) -> Record:
    return validated(shape, read_json_object(path), str(path))


def validated(
    shape: type[Record], document: object, at: str, failure: type[ModelError] = CorruptModelError
) -> Record:
    """`at` names the document in an error."""
    try:
        return shape.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        parts = [at, ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")]
        raise failure(": ".join(filter(None, parts))) from None
