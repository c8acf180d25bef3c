"""Several tasks on one worker: which of them a job means, and one id for them all."""

import hashlib
import json
from collections.abc import Collection, Sequence

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.job import Question
from nimble_worker.core.own_questions import named
from nimble_worker.core.scorer import ModelInfo

# The name that TypeSafe's clients send unless told otherwise: it asks for no model in particular.
ANY_MODEL = "jev-latest"
_MOST_NAMED = 64


def task_named(name: str | None, names: Collection[str], default: str | None) -> str:
    if name in names:
        return str(name)
    is_unnamed = name in (None, ANY_MODEL)
    if is_unnamed and (default or len(names) == 1):
        return default or next(iter(names))
    fault = "is missing, and no task is the default" if is_unnamed else f"{named([name])} is not a task here"
    raise InvalidJobError(("model",), f"{fault}; name one of {named(sorted(names), _MOST_NAMED)}")


def own_questions_of(name: str | None, models: Sequence[ModelInfo]) -> tuple[Question, ...]:
    """Those of the model that would answer. In a rollout a name is there twice, and the last is newest."""
    found = [each for each in models if each.name == name] or [each for each in models if each.is_default]
    return found[-1].questions if found else ()


def fingerprint_id(tasks: Sequence[ModelInfo]) -> str:
    """A lone task keeps its own."""
    if len(tasks) == 1:
        return tasks[0].fingerprint.id
    parts = sorted((task.name, task.fingerprint.id, task.is_default) for task in tasks)
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]
