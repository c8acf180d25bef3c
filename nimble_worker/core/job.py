"""A job: a state and its typed questions, checked once, here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.image_fields import encoded_size, fields_of, images_in
from nimble_worker.core.images import MAX_JOB_IMAGE_BYTES, Image, within_limits
from nimble_worker.core.strict_json import parse_json, plain_json
from nimble_worker.core.thresholds import threshold_in
from nimble_worker.core.typos import refuse_slip

MAX_OPTIONS = 255
MAX_QUESTIONS = 1024
# A job's JSON without its images, and with them in base64.
MAX_JOB_SIZE = 8 * 2**20
MAX_DOCUMENT_SIZE = MAX_JOB_SIZE + MAX_JOB_IMAGE_BYTES * 4 // 3

_OTHER_NAMES = {
    "instructions": ("question", "description", "prompt", "text"),
    "criteria": ("options", "choices", "levels"),
}

Content = str | Mapping[str, Any] | Sequence[Any]
Kind = Literal["noul", "choice", "score"]


@dataclass(frozen=True, slots=True)
class Option:
    """`key` names it in an answer: "false" or "true", a label, or a level's index."""

    key: str
    description: Content | None


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    kind: Kind
    instructions: Content | None
    options: tuple[Option, ...]
    # An answer whose confidence is below it is marked for review. The model never sees it.
    threshold: float | None = None

    @property
    def wording(self) -> Content:
        """What the model is asked: without instructions, the id has to speak for itself."""
        return self.id if self.instructions is None else self.instructions

    def to_document(self) -> dict[str, Any]:
        criteria: object = {option.key: option.description for option in self.options}
        if self.kind == "score":
            criteria = [option.description for option in self.options]
        document = {"type": self.kind, "instructions": self.instructions, "criteria": criteria}
        return document if self.threshold is None else {**document, "threshold": self.threshold}


@dataclass(frozen=True, slots=True)
class Job:
    state: Content
    questions: tuple[Question, ...]
    model: str | None = None
    logits: bool = False
    images: tuple[Image, ...] = ()
    max_image_side: int | None = None

    def to_document(self) -> dict[str, Any]:
        questions = {question.id: question.to_document() for question in self.questions}
        document = {"model": self.model, "state": self.state, "questions": questions, "logits": self.logits}
        return document | fields_of(self.images)


def parse_job(
    text: str | bytes, images: Sequence[Image] = (), parts: Mapping[str, bytes] | None = None
) -> Job:
    """The job in a JSON text. Raises InvalidJobError, naming the field at fault.

    `images` came beside the text, and go before its own. `parts` are the files that its assets name.
    """
    unit = "bytes" if isinstance(text, bytes) else "characters"
    if len(text) > MAX_DOCUMENT_SIZE:
        limits = f"the limit is {MAX_JOB_SIZE}, or {MAX_DOCUMENT_SIZE} with images"
        raise InvalidJobError((), f"is {len(text)} {unit} long; {limits}")
    document = parse_json(text)
    job = _job(document, images, parts)
    check_size(len(text) - encoded_size(document), (), unit)
    return job


def job_from(document: Mapping[str, Any], images: Sequence[Image] = ()) -> Job:
    """The job in a document of Python values, held to the same rules as JSON."""
    return _job(plain_json(document), images, None)


def check_size(size: int, at: Location, unit: str = "characters") -> None:
    if size > MAX_JOB_SIZE:
        raise InvalidJobError(at, f"is {size} {unit} long, not counting images; the limit is {MAX_JOB_SIZE}")


def with_threshold(questions: Sequence[Question], default: float | None) -> tuple[Question, ...]:
    """`default` is for the questions that have no threshold of their own."""
    if default is None:
        return tuple(questions)
    return tuple(replace(each, threshold=default) if each.threshold is None else each for each in questions)


def questions_from(document: object) -> tuple[Question, ...]:
    """The questions in a value that `parse_json` or `plain_json` returned."""
    at = ("questions",)
    if not isinstance(document, dict):
        raise InvalidJobError(at, _must_be("an object that maps ids to questions", document))
    if not 1 <= len(document) <= MAX_QUESTIONS:
        raise InvalidJobError(at, f"has {len(document)} questions; a job takes 1 to {MAX_QUESTIONS}")
    return tuple(_question(name, body) for name, body in document.items())


def _job(document: object, beside: Sequence[Image], parts: Mapping[str, bytes] | None) -> Job:
    if not isinstance(document, dict):
        raise InvalidJobError((), _must_be("an object with state and questions", document))
    images = within_limits(chain(beside, images_in(document, parts)))
    model, logits = document.get("model"), document.get("logits")
    if not isinstance(model, str | None):
        raise InvalidJobError(("model",), _must_be("a string", model))
    if not isinstance(logits, bool | None):
        raise InvalidJobError(("logits",), _must_be("true or false", logits))
    state = document.get("state")
    is_blank = state is None or (isinstance(state, str) and not state.strip())
    state = "" if images and is_blank else _worded(state, ("state",))
    questions = with_threshold(questions_from(document.get("questions")), threshold_in(document))
    return Job(state, questions, model, bool(logits), images)


def _question(name: str, body: object) -> Question:
    at = ("questions", name)
    if not name.strip():
        raise InvalidJobError(at, "has a blank id")
    if name == "threshold" and isinstance(body, int | float):
        raise InvalidJobError(at, 'is not a question; write {"threshold": 0.8, "questions": {...}}')
    if not isinstance(body, dict):
        raise InvalidJobError(at, _must_be("an object with a type", body))
    kind, instructions = body.get("type"), body.get("instructions")
    if kind not in ("noul", "choice", "score"):
        raise InvalidJobError((*at, "type"), 'must be "noul", "choice" or "score"')
    for field, other_names in _OTHER_NAMES.items():
        refuse_slip(body, field, other_names, at)
    if instructions is not None:
        _worded(instructions, (*at, "instructions"))
    at_criteria = (*at, "criteria")
    options = {"noul": _sides, "choice": _labels, "score": _levels}[kind](body.get("criteria"), at_criteria)
    if not 1 <= len(options) <= MAX_OPTIONS:
        raise InvalidJobError(at_criteria, f"has {len(options)} options; a {kind} takes 1 to {MAX_OPTIONS}")
    return Question(name, kind, instructions, tuple(options), threshold_in(body, at))


def _sides(criteria: object, at: Location) -> list[Option]:
    sides = {} if criteria is None else criteria
    if not isinstance(sides, dict):
        raise InvalidJobError(at, _must_be('an object with the keys "true" and "false"', sides))
    for key in sides:
        if key not in ("false", "true"):
            raise InvalidJobError((*at, key), 'is not a side of a noul; those are "true" and "false"')
    return [_described(key, sides.get(key), at) for key in ("false", "true")]


def _labels(criteria: object, at: Location) -> list[Option]:
    if isinstance(criteria, list):
        for index, label in enumerate(criteria):
            if not isinstance(label, str):
                raise InvalidJobError((*at, index), _must_be("a string", label))
        criteria = dict.fromkeys(criteria)
    if not isinstance(criteria, dict):
        raise InvalidJobError(
            at, _must_be("an object of labels and descriptions, or a list of labels", criteria)
        )
    for label in criteria:
        if not label.strip():
            raise InvalidJobError((*at, label), "is a blank label")
    return [_described(label, description, at) for label, description in criteria.items()]


def _levels(criteria: object, at: Location) -> list[Option]:
    if not isinstance(criteria, list):
        raise InvalidJobError(at, _must_be("a list of levels, lowest first", criteria))
    return [Option(str(index), _content(level, (*at, index))) for index, level in enumerate(criteria)]


def _described(key: str, description: object, at: Location) -> Option:
    return Option(key, None if description is None else _content(description, (*at, key)))


def _content(value: object, at: Location) -> Content:
    if not isinstance(value, str | dict | list):
        raise InvalidJobError(at, _must_be("a string, an object or an array", value))
    return value


def _worded(value: object, at: Location) -> Content:
    if isinstance(value, str) and not value.strip():
        raise InvalidJobError(at, "is blank")
    return _content(value, at)


def _must_be(expected: str, value: object) -> str:
    if value is None:
        return f"is missing or null; it must be {expected}"
    found = {bool: "a boolean", dict: "an object", list: "an array", int: "a number", float: "a number"}
    return f"must be {expected}, not {found.get(type(value), 'a string')}"
