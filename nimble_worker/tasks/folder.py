"""A task's folder: which model it runs on, its questions and thresholds, and any calibration and head.

The head's file is named by its hash and the task's file is written last, by one rename. So a
reader finds the old task or the new, also in a folder that is a mount point or holds other files.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Final, Self

import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, TypeAdapter, model_validator

from nimble_worker.checkpoints.files import read_json_object, validated
from nimble_worker.core.calibration import Calibration, set_digest
from nimble_worker.core.errors import CorruptModelError, InvalidJobError, ModelError, SettingsError
from nimble_worker.core.job import MAX_OPTIONS, Question, documents_of, questions_from
from nimble_worker.core.own_questions import own_questions_from
from nimble_worker.graph.builder import Device
from nimble_worker.tasks.head import FittedHead

TASK_FILE = "nimble-task.json"
FORMAT: Final = 1

_HEAD_FILES, _DRAFT = "head-*.safetensors", ".task.partial"
_Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
_CALIBRATION = TypeAdapter(Calibration)


class _Strict(BaseModel):
    """A field from a later release may change the answers, so it is refused and not ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TaskModel(_Strict):
    """`folder` is read in place of the repository, and is relative to the task's.

    The task was made on `device`, in `precision`. `sha256` is that build's weights', or for a head's
    encoder the checkpoint's, alike in all its builds. `built_in` is a card's name, where the
    repository does not imply it.
    """

    built_in: str | None = None
    repository: str | None = None
    revision: str | None = None
    folder: str | None = None
    sha256: _Sha256
    layout: str
    layout_version: str
    device: Device
    precision: str

    @model_validator(mode="after")
    def _is_somewhere(self) -> Self:
        if not (self.folder or (self.repository and self.revision)):
            raise ValueError("needs a folder, or a repository and a revision")
        return self


class _Fitted(_Strict):
    """`question_set` ties it to the questions' words and order. Their thresholds may be edited.

    `fitted_texts` are short hashes of a few of its texts, by which `eval` knows them again.
    """

    question_set: str
    fitted_texts: Sequence[str]


class _StoredHead(_Fitted):
    sha256: _Sha256

    @property
    def file_name(self) -> str:
        return _HEAD_FILES.replace("*", self.sha256[:12])


class _StoredAdjustment(_Strict):
    temperature: PositiveFloat
    offsets: Mapping[str, float]


class _StoredCalibration(_Fitted):
    temperatures: Mapping[str, PositiveFloat]
    question_sets: Mapping[str, Mapping[str, _StoredAdjustment]]


class _File(_Strict):
    format: int = FORMAT
    model: TaskModel
    head: _StoredHead | None = None
    calibration: _StoredCalibration | None = None
    questions: Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Task:
    """Of the texts that its head and its calibration were fitted on, it remembers a few by their hashes."""

    model: TaskModel
    questions: tuple[Question, ...]
    head: FittedHead | None = None
    head_texts: Sequence[str] = ()
    calibration: Calibration | None = None
    calibration_texts: Sequence[str] = ()


def questions_digest(questions: Sequence[Question]) -> str:
    """Covers their thresholds too."""
    return hashlib.sha256(json.dumps(documents_of(questions)).encode()).hexdigest()


def read_task(folder: Path) -> Task:
    path = folder / TASK_FILE
    document = read_json_object(path)
    if document.get("format") != FORMAT:
        raise ModelError(f"{path} has the format {document.get('format')!a}, and this release reads {FORMAT}")
    stored = validated(_File, document, str(path))
    try:
        task = Task(stored.model, _questions(stored))
        if head := stored.head:
            arrays = safetensors.numpy.load(_head_bytes(folder, head))
            task = replace(task, head=FittedHead(task.questions, arrays), head_texts=head.fitted_texts)
    except (InvalidJobError, ValueError, safetensors.SafetensorError) as error:
        raise CorruptModelError(f"{path}: {error}") from error
    if fit := stored.calibration:
        calibration = _CALIBRATION.validate_python(fit.model_dump())
        task = replace(task, calibration=calibration, calibration_texts=fit.fitted_texts)
    return task


def _questions(stored: _File) -> tuple[Question, ...]:
    # A classifier may have more classes than a job can list.
    is_large = any(_options(each) > MAX_OPTIONS for each in stored.questions.values())
    documents = {name: dict(each) for name, each in stored.questions.items()}
    questions = own_questions_from(documents) if is_large else questions_from({"questions": documents})
    for done, fit in (("trained", stored.head), ("calibrated", stored.calibration)):
        if fit and fit.question_set != set_digest(questions):
            raise ValueError(f"the questions are not those that were {done}; only a threshold may be edited")
    return questions


def _options(question: Mapping[str, Any]) -> int:
    return len(criteria) if isinstance(criteria := question.get("criteria"), dict) else 0


def _head_bytes(folder: Path, head: _StoredHead) -> bytes:
    path = folder / head.file_name
    if not path.is_file() or hashlib.sha256(data := path.read_bytes()).hexdigest() != head.sha256:
        raise CorruptModelError(f"{path} is missing or has changed since it was trained; copy it again")
    return data


def check_destination(folder: Path, overwrite: bool) -> None:
    """Before a long run."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise SettingsError(f"--output: {existing} is not a folder, or cannot be written to")
    if (folder / TASK_FILE).exists():
        if not overwrite:
            raise SettingsError(f"--output: {folder} holds a task; --overwrite replaces it")
    elif existing == folder and not all(p.match(_HEAD_FILES) or p.name == _DRAFT for p in folder.iterdir()):
        raise SettingsError(f"--output: {folder} holds other files; name a new or empty folder")


def write_task(folder: Path, task: Task) -> None:
    question_set, head, calibration = set_digest(task.questions), None, None
    folder.mkdir(parents=True, exist_ok=True)
    if task.head:
        data = safetensors.numpy.save(task.head.arrays)
        digest = hashlib.sha256(data).hexdigest()
        head = _StoredHead(sha256=digest, question_set=question_set, fitted_texts=task.head_texts)
        _replace(folder / head.file_name, data)
    if task.calibration:
        fit = _CALIBRATION.dump_python(task.calibration, include={"temperatures", "question_sets"})
        calibration = _StoredCalibration(
            question_set=question_set, fitted_texts=task.calibration_texts, **fit
        )
    stored = _File(
        model=task.model, head=head, calibration=calibration, questions=documents_of(task.questions)
    )
    _replace(folder / TASK_FILE, f"{stored.model_dump_json(indent=2, exclude_none=True)}\n".encode())
    for old in folder.glob(_HEAD_FILES):
        if not head or old.name != head.file_name:
            old.unlink()


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(_DRAFT)
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
