"""Hashes and small JSON files of a model."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from nimble_worker.decisions.errors import CorruptModelError, ModelAccessError
from nimble_worker.decisions.scorer import Progress

OnProgress = Callable[[Progress], None]
Record = TypeVar("Record", bound=BaseModel)

_CHUNK = 2**22


def ignore_progress(_: Progress) -> None:
    pass


def sha256_of(path: Path, on_progress: OnProgress = ignore_progress) -> str:
    digest, size = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
            on_progress(Progress("verify", path.name, file.tell(), size))
    return digest.hexdigest()


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelAccessError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CorruptModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise CorruptModelError(f"{path} must hold a JSON object")
    return document


def read_validated(shape: type[Record], path: Path) -> Record:
    try:
        return shape.model_validate(read_json_object(path))
    except ValidationError as error:
        fault = error.errors()[0]
        raise CorruptModelError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
