"""Which models a balancer may ask for: the patterns of `--allow-model`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from nimble_worker.paddler.model_choice import ModelChoice, Refusal


def refusal_of(choice: ModelChoice, patterns: Sequence[str]) -> Refusal | None:
    """Without patterns, any model is allowed."""
    if not patterns or (
        not _has_dot_steps(choice) and any(_matches(choice, pattern) for pattern in patterns)
    ):
        return None
    return Refusal(str(choice), f"{choice} is not allowed by this worker's --allow-model")


def split_pattern(pattern: str) -> ModelChoice:
    """A folder has no revision, so an @ in its path is only a character."""
    name, _, revision = pattern.partition("@")
    if not re.fullmatch(r"[^/~.][^/:]*(/[^/]+)?", name):
        return ModelChoice(pattern)
    return ModelChoice(name, None if revision in ("", "main") else revision)


def _matches(choice: ModelChoice, pattern: str) -> bool:
    allowed = split_pattern(pattern)
    # Anyone can add a revision to a public repository, by opening a pull request.
    if not fnmatchcase(choice.revision or "main", allowed.revision or "main"):
        return False
    steps, wanted = _steps(choice.name), _steps(allowed.name)
    # An absolute path starts with an empty step, which a wildcard must not stand for.
    return len(steps) == len(wanted) and all(
        fnmatchcase(step, glob) if step else not glob for step, glob in zip(steps, wanted, strict=True)
    )


def _has_dot_steps(choice: ModelChoice) -> bool:
    return any(step in (".", "..") for step in _steps(choice.name) + _steps(choice.revision or ""))


def _steps(name: str) -> list[str]:
    return re.split(r"[/\\]", name.rstrip("/"))
