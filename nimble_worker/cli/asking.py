"""What a command asks when it is given no `--questions`, and its `--threshold`."""

from typing import TYPE_CHECKING

from nimble_worker.core.errors import SettingsError

if TYPE_CHECKING:
    from nimble_worker.core.job import Question
    from nimble_worker.core.settings import Settings


def local_questions(settings: "Settings") -> tuple["Question", ...]:
    """The model's own. The default model has none, which takes no download to say."""
    if settings.model is None:
        return ()
    from nimble_worker.store.own_questions import own_questions

    return own_questions(settings)


def questions_needed() -> SettingsError:
    from nimble_worker.core.question_sets import BUILT_IN

    return SettingsError(
        f"--questions is needed, as this model has none of its own: {', '.join(BUILT_IN)}, or a file"
    )


def check_threshold(threshold: float | None) -> None:
    from nimble_worker.core.job_schema import checked_threshold

    try:
        checked_threshold(threshold or 0)
    except ValueError as error:
        raise SettingsError(f"--threshold: {error}") from None
