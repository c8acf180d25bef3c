"""Which of several tasks a job means."""

from collections.abc import Collection

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.own_questions import named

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
