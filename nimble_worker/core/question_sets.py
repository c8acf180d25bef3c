"""Question sets: a JSON object of ids and questions, built in or in a file."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nimble_worker.core.errors import InvalidJobError, SettingsError
from nimble_worker.core.job import Question, documents_of, is_wrapped, questions_from
from nimble_worker.core.strict_json import parse_json, plain_json
from nimble_worker.core.text_files import read_text, user_path

BUILT_IN = ("triage", "moderation", "sentiment")


def load_questions(name_or_path: str | Path) -> tuple[Question, ...]:
    path = user_path(name_or_path)
    if name_or_path in BUILT_IN:
        path = Path(__file__).with_name("presets") / f"{name_or_path}.json"
    elif not name_or_path or not os.path.exists(path):  # noqa: PTH110 (Path's own raises on a long name)
        given = str(name_or_path)[:200]
        hint = "".join(f"; did you mean {name}?" for name in get_close_matches(given, BUILT_IN, n=1))
        raise SettingsError(
            f"questions: {given!r} is neither a readable file nor one of {', '.join(BUILT_IN)}{hint}"
        )
    try:
        return questions_from(parse_json(read_text(path), ("questions",)))
    except InvalidJobError as error:
        raise SettingsError(f"{path}: {error}") from error


def questions_document(questions: Mapping[str, Any] | str | os.PathLike[str]) -> Mapping[str, Any]:
    """A job's `questions`: those given, or the set that they name."""
    if isinstance(questions, str | os.PathLike):
        found = load_questions(questions if isinstance(questions, str) else Path(questions))
    elif is_wrapped(questions):
        found = questions_from(plain_json(questions))
    else:
        return questions
    return documents_of(found)
