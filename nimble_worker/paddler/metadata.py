"""What a worker says of itself in Paddler's route for a model's metadata, which carries only strings."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter

from nimble_worker.core.calibration import set_digest
from nimble_worker.core.job import Question
from nimble_worker.core.scorer import ModelInfo
from nimble_worker.core.task_names import fingerprint_id
from nimble_worker.paddler.model_choice import ModelChoice


@dataclass(frozen=True)
class ServedTask:
    """A plain model is one too, but has no digests of `questions` and `thresholds`."""

    fingerprint: dict[str, str]
    canary: str = ""
    default: bool = True
    questions: str = ""
    thresholds: str = ""

    @property
    def is_task(self) -> bool:
        return bool(self.questions)

    @property
    def build(self) -> str | None:
        if not {"precision", "device"} <= self.fingerprint.keys():
            return None
        return f"{self.fingerprint['precision']} on {self.fingerprint['device'].partition(':')[0]}"


_TASKS, _WARNINGS = TypeAdapter(dict[str, ServedTask]), TypeAdapter(list[str])


def question_digests(questions: Sequence[Question]) -> dict[str, Any]:
    """The two things that a fingerprint's `task` covers as one."""
    thresholds = {each.id: float(each.threshold) for each in questions if each.threshold is not None}
    return {"questions": set_digest(questions), "thresholds": _digest(json.dumps(thresholds))}


def metadata_of(
    configured: ModelChoice, tasks: Sequence[ModelInfo], warnings: Sequence[str]
) -> dict[str, str]:
    """Never empty, which tells it from a stock agent's.

    A canary's answer is also that of its latest run, since a model that gives another is dropped.
    """
    metadata = {"agent": "nimble-worker", "configured": str(configured)}
    if warnings:
        metadata["warnings"] = json.dumps(list(warnings))
    if not tasks:
        return metadata
    metadata["tasks"] = json.dumps({each.name: asdict(_served(each)) for each in tasks})
    if len(tasks) > 1:
        # So that a reader which knows of one model only still sees whether workers agree.
        answers = json.dumps({each.name: each.canary_answer for each in tasks})
        whole = {"canary.answer": _digest(answers), "fingerprint.id": fingerprint_id(tasks)}
        return metadata | {"general.name": f"{len(tasks)} tasks", **whole}
    (only,) = tasks
    metadata |= {"general.name": only.name, "canary.answer": only.canary_answer}
    return metadata | {f"fingerprint.{key}": value for key, value in only.fingerprint.model_dump().items()}


def fingerprint_in(metadata: Mapping[str, str]) -> dict[str, str]:
    """Of several tasks, only an `id` for them all."""
    prefix = "fingerprint."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def tasks_in(metadata: Mapping[str, str]) -> dict[str, ServedTask]:
    """Raises ValueError. The first release tells of its one model in other keys."""
    if "tasks" in metadata:
        return _TASKS.validate_json(metadata["tasks"])
    if not (canary := metadata.get("canary.answer")):
        return {}
    return {metadata.get("general.name", "model"): ServedTask(fingerprint_in(metadata), canary)}


def warnings_in(metadata: Mapping[str, str]) -> list[str]:
    """Raises ValueError."""
    return _WARNINGS.validate_json(metadata.get("warnings", "[]"))


def _served(model: ModelInfo) -> ServedTask:
    digests = question_digests(model.questions) if model.is_task else {}
    return ServedTask(model.fingerprint.model_dump(), model.canary_answer, model.is_default, **digests)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
