"""Checks JSON against a pydantic model, and words the first fault as an InvalidJobError."""

from collections.abc import Callable
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from types import UnionType
from typing import Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator
from pydantic_core import ErrorDetails

from nimble_worker.core.errors import InvalidJobError

# Unknown keys are ignored, but ignoring a typo for one of these fields would change the answer unseen.
_OTHER_NAMES = {
    "questions": (),
    "instructions": ("question", "description", "prompt", "text"),
    "criteria": ("options", "choices", "levels"),
    "threshold": ("confidence_threshold", "review_threshold", "min_confidence"),
}
_MOST_KEYS_COMPARED = 16
_LONGEST_KEY_COMPARED = 20
_EXPECTED = {"string_type": "a string", "bool_type": "true or false"}
_FOUND = {bool: "a boolean", dict: "an object", list: "an array", int: "a number", float: "a number"}


class Document(BaseModel):
    # What the whole must be, as an error says it.
    expected: ClassVar[str]

    @classmethod
    def checked(cls, value: object, context: object = None) -> Self:
        """`value` is one that `parse_json` or `plain_json` returned."""
        try:
            return cls.model_validate(value, context=context)
        except ValidationError as error:
            raise _job_error(error.errors(include_url=False)[0]) from None

    @model_validator(mode="before")
    @classmethod
    def _without_typos(cls, body: object) -> object:
        if not isinstance(body, dict):
            raise ValueError(wrong_type(cls.expected, body))
        guarded, required = _fields(cls)
        for field in guarded:
            for key in () if field in body else islice(body, _MOST_KEYS_COMPARED):
                if _resembles(key[:_LONGEST_KEY_COMPARED], field):
                    raise InvalidJobError((key,), f"is not a known field; did you mean {field}?")
        # A missing field is checked as null, so that its error says what belongs there.
        return required | body


def rule(holds: Callable[[Any], object], reason: str | Callable[[Any], str]) -> BeforeValidator:
    """In an `Annotated`, the last rule is checked first, and all of them before the type."""

    def check(value: object) -> object:
        if not holds(value):
            raise ValueError(reason if isinstance(reason, str) else reason(value))
        return value

    return BeforeValidator(check)


def must_be(kind: type | UnionType, expected: str) -> BeforeValidator:
    """One error in plain words, where pydantic would give one for each member of a union."""
    return rule(lambda value: isinstance(value, kind), lambda value: wrong_type(expected, value))


def wrong_type(expected: str, value: object) -> str:
    if value is None:
        return f"is missing or null; it must be {expected}"
    return f"must be {expected}, not {_FOUND.get(type(value), 'a string')}"


def _job_error(fault: ErrorDetails) -> InvalidJobError:
    location, cause = fault["loc"], fault.get("ctx", {}).get("error")
    if location[-2:] == (fault["input"], "[key]"):
        location = location[:-1]
    if isinstance(cause, InvalidJobError):
        return InvalidJobError((*location, *cause.location), cause.reason)
    if fault["type"] in _EXPECTED:
        return InvalidJobError(location, wrong_type(_EXPECTED[fault["type"]], fault["input"]))
    reason = cause or fault["msg"].replace("Input should", "must").replace("'", '"')
    return InvalidJobError(location, str(reason))


@lru_cache
def _fields(model: type[BaseModel]) -> tuple[list[str], dict[str, None]]:
    required = (name for name, field in model.model_fields.items() if field.is_required())
    return [name for name in _OTHER_NAMES if name in model.model_fields], dict.fromkeys(required)


# Nearly every job has the same few keys, and comparing them costs more than the rest of its check.
@lru_cache(maxsize=256)
def _resembles(key: str, field: str) -> bool:
    return bool(get_close_matches(key.strip().lower(), (field, *_OTHER_NAMES[field]), n=1, cutoff=0.8))
