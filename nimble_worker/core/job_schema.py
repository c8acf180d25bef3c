"""A job's JSON, stated once: these models check it, and describe it in the OpenAPI document."""

from operator import not_
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    StrictBool,
    StrictInt,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)
from pydantic.json_schema import SkipJsonSchema

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.images import MAX_IMAGES, from_base64
from nimble_worker.core.validation import Document, must_be, rule

MAX_OPTIONS = 255
MAX_QUESTIONS = 1024
_LONGEST_PLACEHOLDER = 1024
NO_SUCH_PART = "names no part of a multipart/form-data request"

EXAMPLE_TEXT = "I was charged twice. Please send the money back."
EXAMPLE_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


def _has_text(value: object) -> bool:
    return not isinstance(value, str) or bool(value.strip())


def _counted(items: str, owner: str, most: int) -> BeforeValidator:
    return rule(
        lambda found: 1 <= len(found) <= most,
        lambda found: f"has {len(found)} {items}; a {owner} takes 1 to {most}",
    )


def checked_threshold(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("must be a number from 0 to 1, such as 0.8, without quotes")
    if not 0 <= value <= 1:
        hint = f"; for {value:g}%, write {value / 100:g}" if 1 < value <= 100 else ""
        raise ValueError(f"must be a number from 0 to 1{hint}")
    return value


_IS_CONTENT = must_be(str | dict | list, "a string, an object or an array")
_Content = Annotated[str | dict[str, Any] | list[Any], _IS_CONTENT]
_NonEmpty = Annotated[str, Field(min_length=1)]
_Wording = Annotated[_NonEmpty | dict[str, Any] | list[Any], _IS_CONTENT, rule(_has_text, "is blank")]
_Threshold = Annotated[float, Field(ge=0, le=1), BeforeValidator(checked_threshold)]
SharedThreshold = Annotated[
    _Threshold | None, Field(description="For the questions that have none of their own.")
]
# Pydantic would otherwise collect an error for each of a collection's thousands of items.
_FAIL_FAST = Field(fail_fast=True)
_OPTION_COUNT = Field(min_length=1, max_length=MAX_OPTIONS)
_IS_SIDE = rule(("false", "true").__contains__, 'is not a side of a noul; those are "true" and "false"')
_Sides = Annotated[dict[Annotated[Literal["false", "true"], _IS_SIDE], _Content | None], _FAIL_FAST]
_Labels = Annotated[dict[Annotated[str, rule(_has_text, "is a blank label")], _Content | None], _OPTION_COUNT]
_LabelList = Annotated[list[str], Field(min_length=1)]
_LABEL_LIST: TypeAdapter[list[str]] = TypeAdapter(Annotated[list[str], _FAIL_FAST])
_WORDING: TypeAdapter[Any] = TypeAdapter(_Wording)


class _Question(Document):
    expected = "an object with a type"

    type: Literal["noul", "choice", "score"]
    instructions: _Wording | None = None
    threshold: _Threshold | None = Field(
        None, description="An answer with a lower confidence is marked for review."
    )


class NoulQuestion(_Question):
    """Yes or no."""

    type: Literal["noul"]
    criteria: Annotated[_Sides, must_be(dict, 'an object with the keys "true" and "false"')] | None = None

    def options(self) -> dict[str, Any]:
        return {side: (self.criteria or {}).get(side) for side in ("false", "true")}


class ChoiceQuestion(_Question):
    """One of several labels, each with a description or null."""

    type: Literal["choice"]
    criteria: Annotated[
        _Labels,
        _counted("options", "choice", MAX_OPTIONS),
        must_be(dict, "an object of labels and descriptions, or a list of labels"),
    ]

    @field_validator("criteria", mode="before", json_schema_input_type=_Labels | _LabelList)
    @classmethod
    def _listed(cls, labels: object) -> object:
        if not isinstance(labels, list):
            return labels
        listed: dict[str, None] = {}
        for index, label in enumerate(_LABEL_LIST.validate_python(labels)):
            if label in listed:
                raise InvalidJobError((index,), f"repeats the label {label[:48]!r}")
            listed[label] = None
        return listed

    def options(self) -> dict[str, Any]:
        return self.criteria


class ScoreQuestion(_Question):
    """A level on a scale, lowest first."""

    type: Literal["score"]
    criteria: Annotated[
        list[_Content],
        _OPTION_COUNT,
        _counted("options", "score", MAX_OPTIONS),
        must_be(list, "a list of levels, lowest first"),
    ]

    def options(self) -> dict[str, Any]:
        return {str(index): level for index, level in enumerate(self.criteria)}


_AnyQuestion = NoulQuestion | ChoiceQuestion | ScoreQuestion
_BY_TYPE: dict[str, type[_Question]] = {
    "noul": NoulQuestion,
    "choice": ChoiceQuestion,
    "score": ScoreQuestion,
}


def _question(body: object) -> _Question:
    """Pydantic's tagged union would put the tag in an error's path. The base refuses an unknown type."""
    kind = str(body.get("type")) if isinstance(body, dict) else ""
    return _BY_TYPE.get(kind, _Question).model_validate(body)


def _no_threshold_among(questions: dict[str, object]) -> object:
    if isinstance(questions.get("threshold"), int | float):
        raise InvalidJobError(
            ("threshold",), 'is not a question; write {"threshold": 0.8, "questions": {...}}'
        )
    return questions


Questions = Annotated[
    dict[
        Annotated[str, rule(_has_text, "has a blank id")],
        Annotated[_AnyQuestion, PlainValidator(_question, json_schema_input_type=_AnyQuestion)],
    ],
    Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True),
    BeforeValidator(_no_threshold_among),
    _counted("questions", "job", MAX_QUESTIONS),
    must_be(dict, "an object that maps ids to questions"),
]


class QuestionSet(Document):
    expected = "an object with questions"

    questions: Questions
    threshold: SharedThreshold = None


_File = Annotated[bytes, PlainValidator(from_base64, json_schema_input_type=str)]
_NotImages = SkipJsonSchema[
    Annotated[Any, rule(not_, "is not a field of a job; did you mean images, a list?")]
]


class Asset(Document):
    """An image, for which its key stands in the state or the questions. Its own bytes tell its format."""

    expected = 'an object such as {"type": "image", "data_base64": "..."}'

    type: Literal["image"] | None = None
    data_base64: _File | None = None
    part: Annotated[str | None, rule(lambda part: isinstance(part, str | None), NO_SUCH_PART)] = Field(
        None, description="In a multipart request, the part that holds the file."
    )


class Truncation(Document):
    """Cuts a state that is too long, where the job would be refused. The result then has a warning."""

    expected = 'an object such as {"side": "right"}'

    side: Literal["left", "right"] = Field("right", description="The end that is cut.")
    tokens: Annotated[StrictInt, Field(ge=1)] | None = Field(
        None, description="The most in a prompt, if that is less than the model's limit."
    )


_IS_SHORT = rule(
    lambda key: len(key) <= _LONGEST_PLACEHOLDER,
    lambda key: f"is a placeholder of {len(key)} characters; the limit is {_LONGEST_PLACEHOLDER}",
)
_Placeholder = Annotated[str, _IS_SHORT, rule(_has_text, "has a blank placeholder")]
# So that thousands are not checked one by one. With fewer, the error names the first that is too many.
_FEW = rule(
    lambda found: len(found) <= 64 * MAX_IMAGES, f"has too many images; the limit is {MAX_IMAGES} a job"
)
_Assets = Annotated[dict[_Placeholder, Asset], _FAIL_FAST, _FEW]
_STATE_OR_IMAGES: list[Any] = [
    {"required": ["state"], "properties": {"state": {"type": ["string", "object", "array"], "minLength": 1}}},
    {"required": ["images"], "properties": {"images": {"type": "array", "minItems": 1}}},
    {"required": ["assets"], "properties": {"assets": {"type": "object", "minProperties": 1}}},
]
_EXAMPLE: Any = {
    "state": EXAMPLE_TEXT,
    "questions": {"refund": {"type": "noul", "instructions": "Is a refund asked for?"}},
}


class Job(Document, json_schema_extra={"anyOf": _STATE_OR_IMAGES, "examples": [_EXAMPLE]}):
    expected = "an object with state and questions"

    image: _NotImages = None
    image_url: _NotImages = None
    asset: _NotImages = None
    images: Annotated[list[_File], _FAIL_FAST, must_be(list, "a list of base64 strings")] | None = Field(
        None,
        description="Files, each in base64 or a base64 data URI.",
        examples=[[EXAMPLE_PNG]],
        json_schema_extra={"maxItems": MAX_IMAGES},
    )
    assets: Annotated[_Assets, must_be(dict, "an object that maps placeholders to images")] | None = Field(
        None,
        examples=[{"<photo>": {"type": "image", "data_base64": EXAMPLE_PNG}}],
        json_schema_extra={"maxProperties": MAX_IMAGES},
    )
    model: str | None = Field(
        None,
        description="The task, where several are served. Of a single model, another name adds a warning.",
    )
    logits: StrictBool | None = Field(None, description="Add each option's raw logit to the answers.")
    state: Any = Field(
        None, validate_default=True, description="Needed, and not blank, unless there is an image."
    )
    questions: Questions | None = Field(
        None, description="Needed, unless the model has its own, which /v1/models then lists."
    )
    threshold: SharedThreshold = None
    truncation: Truncation | None = None

    @field_validator("state", mode="plain", json_schema_input_type=_Content | None)
    @classmethod
    def _needed_without_images(cls, state: object, info: ValidationInfo[Any]) -> object:
        """The context holds the images that came beside the JSON."""
        has_images = info.context or info.data.get("images") or info.data.get("assets")
        is_blank = state is None or not _has_text(state)
        return "" if has_images and is_blank else _WORDING.validate_python(state)
