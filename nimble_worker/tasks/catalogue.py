"""A catalogue: a folder of task folders, each named by its own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from nimble_worker.checkpoints.files import read_validated
from nimble_worker.core.errors import ModelError
from nimble_worker.core.own_questions import named
from nimble_worker.tasks.folder import TASK_FILE

CATALOGUE_FILE = "nimble-catalogue.json"


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    default: str | None = None


@dataclass(frozen=True)
class Catalogue:
    folder: Path
    names: tuple[str, ...]
    default: str | None


def is_catalogue(folder: Path) -> bool:
    if not folder.is_dir() or (folder / TASK_FILE).is_file():
        return False
    return (folder / CATALOGUE_FILE).is_file() or any(
        (each / TASK_FILE).is_file() for each in _entries(folder)
    )


def read_catalogue(folder: Path) -> Catalogue:
    """A folder that is no task is refused, since that is how one looks that was half copied."""
    entries, path = _entries(folder), folder / CATALOGUE_FILE
    if odd := next((each for each in entries if not (each / TASK_FILE).is_file()), None):
        raise ModelError(
            f"task {odd.name}: {odd} has no {TASK_FILE}; copy it again, or put a _ before its name"
        )
    if not (names := tuple(each.name for each in entries)):
        raise ModelError(f"the catalogue {folder} holds no task")
    default = read_validated(_File, path).default if path.is_file() else None
    if default not in (None, *names):
        raise ModelError(f"{path}: the default, {named([default])}, is not one of its tasks: {named(names)}")
    return Catalogue(folder, names, default)


def _entries(folder: Path) -> list[Path]:
    """A volume's own folders are left out. A link to nowhere is not."""
    listed = (each for each in folder.iterdir() if each.name[0] not in "._" and each.name != "lost+found")
    return sorted(each for each in listed if not each.is_file())
