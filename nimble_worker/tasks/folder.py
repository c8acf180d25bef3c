"""A task's folder: which model it runs on, its questions, and the head that answers them.

The head's file is named by its hash and the task's file is written last, by one rename. So a
reader finds the old task or the new, also in a folder that is a mount point or holds other files.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Self

import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, model_validator

from nimble_worker.checkpoints.files import read_json_object, validated
from nimble_worker.core.calibration import set_digest
from nimble_worker.core.errors import CorruptModelError, InvalidJobError, ModelError, SettingsError
from nimble_worker.core.job import documents_of, questions_from
from nimble_worker.core.settings import Precision
from nimble_worker.graph.builder import Device
from nimble_worker.tasks.head import FittedHead

TASK_FILE = "nimble-task.json"
FORMAT: Final = 1

_HEAD_FILES, _DRAFT = "head-*.safetensors", ".task.partial"
_Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Strict(BaseModel):
    """A field from a later release may change the answers, so it is refused and not ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class TaskModel(_Strict):
    """`folder` is read in place of the repository, and is relative to the task's.

    `sha256` is the checkpoint's, alike in all its builds. The head was fitted on `device`, in `precision`.
    """

    repository: str | None = None
    revision: str | None = None
    folder: str | None = None
    sha256: _Sha256
    layout: str
    layout_version: str
    device: Device
    precision: Precision

    @model_validator(mode="after")
    def _is_somewhere(self) -> Self:
        if not (self.folder or (self.repository and self.revision)):
            raise ValueError("needs a folder, or a repository and a revision")
        return self


class _StoredHead(_Strict):
    """`question_set` ties it to the questions' words and order. Their thresholds may be edited.

    `fitted_texts` are short hashes of a few of its texts, by which `eval` knows them again.
    """

    sha256: _Sha256
    question_set: str
    fitted_texts: Sequence[str]

    @property
    def file_name(self) -> str:
        return _HEAD_FILES.replace("*", self.sha256[:12])


class Task(_Strict):
    format: int = FORMAT
    model: TaskModel
    head: _StoredHead
    questions: Mapping[str, Any]


def read_task(folder: Path) -> Task:
    path = folder / TASK_FILE
    document = read_json_object(path)
    if document.get("format") != FORMAT:
        raise ModelError(f"{path} has the format {document.get('format')!a}, and this release reads {FORMAT}")
    return validated(Task, document, str(path))


def read_head(folder: Path, task: Task) -> FittedHead:
    path = folder / task.head.file_name
    if not path.is_file() or hashlib.sha256(data := path.read_bytes()).hexdigest() != task.head.sha256:
        raise CorruptModelError(f"{path} is missing or has changed since it was trained; copy it again")
    try:
        questions = questions_from({"questions": task.questions})
        if set_digest(questions) != task.head.question_set:
            raise ValueError("the questions are not those that were trained; only a threshold may be edited")
        return FittedHead(questions, safetensors.numpy.load(data))
    except (InvalidJobError, ValueError, safetensors.SafetensorError) as error:
        raise CorruptModelError(f"{folder / TASK_FILE}: {error}") from error


def check_destination(folder: Path, overwrite: bool) -> None:
    """Before a long run."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise SettingsError(f"--output: {existing} is not a folder, or cannot be written to")
    if (folder / TASK_FILE).exists():
        if not overwrite:
            raise SettingsError(f"--output: {folder} holds a trained model; --overwrite replaces it")
    elif existing == folder and not all(p.match(_HEAD_FILES) or p.name == _DRAFT for p in folder.iterdir()):
        raise SettingsError(f"--output: {folder} holds other files; name a new or empty folder")


def write_task(folder: Path, model: TaskModel, head: FittedHead, fitted_texts: Sequence[str]) -> None:
    data = safetensors.numpy.save(head.arrays)
    digest = hashlib.sha256(data).hexdigest()
    stored = _StoredHead(sha256=digest, question_set=set_digest(head.questions), fitted_texts=fitted_texts)
    task = Task(model=model, head=stored, questions=documents_of(head.questions))
    folder.mkdir(parents=True, exist_ok=True)
    _replace(folder / stored.file_name, data)
    _replace(folder / TASK_FILE, f"{task.model_dump_json(indent=2, exclude_none=True)}\n".encode())
    for old in set(folder.glob(_HEAD_FILES)) - {folder / stored.file_name}:
        old.unlink()


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(_DRAFT)
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
