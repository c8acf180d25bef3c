"""Question sets: a JSON object of ids and questions, built in or in a file."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from nimble_worker.core.errors import InvalidJobError, SettingsError
from nimble_worker.core.job import Question, documents_of, is_wrapped, questions_from
from nimble_worker.core.job_schema import ChoiceQuestion, QuestionSet
from nimble_worker.core.logs import log
from nimble_worker.core.own_questions import named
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
        document = parse_json(read_text(path), ("questions",))
        questions = questions_from(document)
    except InvalidJobError as error:
        raise SettingsError(f"{path}: {error}") from error
    if ignored := _ignored_fields(document):
        is_multi = any("multi" in field.lower() for field in ignored)
        advice = "; a choice gives one label, so for several ask a noul per label" * is_multi
        log.warning(f"{path}: these fields are ignored: {named(ignored, len(ignored))}{advice}")
    return questions


def _ignored_fields(document: Any) -> list[str]:
    """Of a valid set. Other tools' settings would otherwise seem to take effect."""
    questions = document["questions"] if is_wrapped(document) else document
    beside = [] if questions is document else [key for key in document if key not in QuestionSet.model_fields]
    within = [key for body in questions.values() for key in body if key not in ChoiceQuestion.model_fields]
    return list(dict.fromkeys([*beside, *within]))


def questions_document(questions: Mapping[str, Any] | str | os.PathLike[str]) -> Mapping[str, Any]:
    """A job's `questions`: those given, or the set that they name."""
    if isinstance(questions, str | os.PathLike):
        found = load_questions(questions if isinstance(questions, str) else Path(questions))
    elif is_wrapped(questions):
        found = questions_from(plain_json(questions))
    else:
        return questions
    return documents_of(found)
