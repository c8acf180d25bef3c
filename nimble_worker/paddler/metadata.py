"""What a worker says of itself in Paddler's route for a model's metadata, which carries only strings."""

import hashlib
import json
from collections.abc import Sequence

from nimble_worker.core.scorer import ModelInfo
from nimble_worker.paddler.model_choice import ModelChoice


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
    listed = {
        each.name: {
            "fingerprint": each.fingerprint.model_dump(),
            "canary": each.canary_answer,
            "default": each.is_default,
        }
        for each in tasks
    }
    metadata["tasks"] = text = json.dumps(listed)
    if len(tasks) > 1:
        # So that a reader which knows of one model only still sees whether workers agree.
        answers = json.dumps({each.name: each.canary_answer for each in tasks})
        whole = {"canary.answer": _digest(answers), "fingerprint.id": _digest(text)}
        return metadata | {"general.name": f"{len(tasks)} tasks", **whole}
    (only,) = tasks
    metadata |= {"general.name": only.name, "canary.answer": only.canary_answer}
    return metadata | {f"fingerprint.{key}": value for key, value in only.fingerprint.model_dump().items()}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
