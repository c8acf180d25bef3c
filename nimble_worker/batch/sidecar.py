"""What a run's output depends on. Written once, before the first row, and never changed."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from nimble_worker.batch.row_jobs import RowJobs
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import documents_of
from nimble_worker.core.own_questions import OwnQuestions
from nimble_worker.core.result import Fingerprint
from nimble_worker.core.scorer import ModelInfo

START_AGAIN = "give --overwrite to start again, or another --output"


class Work(BaseModel):
    """All that is known before a model is."""

    input_sha256: str
    questions_sha256: str
    reading: dict[str, Any]
    output_format: str
    logits: bool

    @classmethod
    def of(cls, jobs: RowJobs, output_format: str) -> "Work":
        table = jobs.table
        questions = json.dumps(documents_of(jobs.questions) or {"threshold": jobs.threshold})
        columns = {"text_column": list(jobs.text_columns), "image_column": jobs.image_columns}
        return cls(
            input_sha256=table.file.digest,
            questions_sha256=hashlib.sha256(questions.encode()).hexdigest(),
            reading=asdict(table.options) | {"format": table.format} | columns,
            output_format=output_format,
            logits=jobs.logits,
        )

    def change_from(self, earlier: "Work") -> str | None:
        changes = {
            "the input has changed": self.input_sha256 != earlier.input_sha256,
            "the questions have changed": self.questions_sha256 != earlier.questions_sha256,
            f"it was begun as {earlier.output_format}": self.output_format != earlier.output_format,
            f"it was begun {'with' if earlier.logits else 'without'} --logits": self.logits != earlier.logits,
        }
        for key, value in self.reading.items():
            was = earlier.reading.get(key)
            changes[f"--{key.replace('_', '-')} was {json.dumps(was) if was else 'not given'}"] = value != was
        return next((change for change, differs in changes.items() if differs), None)


class Sidecar(BaseModel):
    version: Literal[1] = 1
    work: Work
    model: str
    fingerprint: Fingerprint
    # They decide the columns, which a resumed run reads before it has a model.
    own_questions: OwnQuestions = ()

    @classmethod
    def of(cls, work: Work, model: ModelInfo) -> "Sidecar":
        return cls(work=work, model=model.name, fingerprint=model.fingerprint, own_questions=model.questions)

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(self.model, self.fingerprint, questions=self.own_questions)

    @classmethod
    def read(cls, path: Path) -> "Sidecar":
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            cause = "is missing"
        except ValidationError as error:
            is_newer = any(found["loc"] == ("version",) for found in error.errors())
            cause = "is of another version than 1" if is_newer else "is damaged"
        raise SettingsError(f"cannot resume: {path}, which describes the run, {cause}; {START_AGAIN}")

    def write(self, path: Path) -> None:
        with path.open("w", encoding="ascii") as file:
            file.write(json.dumps(self.model_dump(), indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def require_model(self, model: ModelInfo) -> None:
        fingerprint = model.fingerprint
        parts = [name for name, value in fingerprint if value != getattr(self.fingerprint, name)]
        parts += ["own questions"] * (documents_of(model.questions) != documents_of(self.own_questions))
        if parts:
            raise SettingsError(
                f"cannot resume: the model has changed, in its {', '.join(parts)}: the run began with "
                f"{self.model} ({self.fingerprint.id}), and this is {model.name} ({fingerprint.id}); "
                f"{START_AGAIN}"
            )
