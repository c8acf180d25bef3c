"""The shapes in the OpenAPI document.

Request bodies are only described here. `decisions` checks them, by the same rules on every way in.
"""

from importlib.metadata import version
from typing import Annotated, Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import models_json_schema

from nimble_worker.core.images import MAX_IMAGES
from nimble_worker.core.job import MAX_OPTIONS, MAX_QUESTIONS
from nimble_worker.core.result import Result
from nimble_worker.server.errors import STATUSES
from nimble_worker.server.jobs import FINGERPRINT_HEADER, FINGERPRINT_PATTERN

_COMPONENT = "#/components/schemas/{model}"
_EXAMPLE_TEXT = "I was charged twice. Please send the money back."
_EXAMPLE_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="

Content = str | dict[str, Any] | list[Any]
Worded = Annotated[str, Field(min_length=1)] | dict[str, Any] | list[Any]
_Options = Field(min_length=1, max_length=MAX_OPTIONS)
_Share = Annotated[float, Field(ge=0, le=1)]
Threshold = Annotated[
    _Share | None, Field(description="An answer with a lower confidence is marked for review.")
]
SharedThreshold = Annotated[
    _Share | None, Field(description="For the questions that have none of their own.")
]


class NoulCriteria(BaseModel, extra="forbid"):
    true: Content | None = None
    false: Content | None = None


class NoulQuestion(BaseModel):
    """Yes or no."""

    type: Literal["noul"]
    instructions: Worded | None = None
    criteria: NoulCriteria | None = None
    threshold: Threshold = None


class ChoiceQuestion(BaseModel):
    """One of several labels, each with a description or null."""

    type: Literal["choice"]
    instructions: Worded | None = None
    criteria: Annotated[dict[str, Content | None], _Options] | Annotated[list[str], Field(min_length=1)]
    threshold: Threshold = None


class ScoreQuestion(BaseModel):
    """A level on a scale, lowest first."""

    type: Literal["score"]
    instructions: Worded | None = None
    criteria: Annotated[list[Content], _Options]
    threshold: Threshold = None


class Asset(BaseModel):
    """An image, for which its key stands in the state or the questions."""

    type: Literal["image"] | None = None
    data_base64: str | None = None
    part: str | None = Field(None, description="In a multipart request, the part that holds the file.")


class Job(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={
            "anyOf": [
                {
                    "required": ["state"],
                    "properties": {"state": {"type": ["string", "object", "array"], "minLength": 1}},
                },
                {"required": ["images"], "properties": {"images": {"type": "array", "minItems": 1}}},
                {"required": ["assets"], "properties": {"assets": {"type": "object", "minProperties": 1}}},
            ],
            "examples": [
                {
                    "state": _EXAMPLE_TEXT,
                    "questions": {"refund": {"type": "noul", "instructions": "Is a refund asked for?"}},
                }
            ],
        }
    )

    state: Content | None = Field(None, description="Needed, and not blank, unless there is an image.")
    questions: dict[str, NoulQuestion | ChoiceQuestion | ScoreQuestion] = Field(
        min_length=1, max_length=MAX_QUESTIONS
    )
    images: list[str] | None = Field(
        None,
        max_length=MAX_IMAGES,
        description="Files, each in base64 or a base64 data URI.",
        examples=[[_EXAMPLE_PNG]],
    )
    assets: dict[str, Asset] | None = Field(
        None, max_length=MAX_IMAGES, examples=[{"<photo>": {"type": "image", "data_base64": _EXAMPLE_PNG}}]
    )
    threshold: SharedThreshold = None
    model: str | None = Field(None, description="Naming a model that is not loaded adds a warning.")
    logits: bool | None = Field(None, description="Add each option's raw logit to the answers.")


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(BaseModel):
    url: str = Field(
        description="A base64 data URI. No URL is fetched.",
        examples=[f"data:image/png;base64,{_EXAMPLE_PNG}"],
    )


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class ChatMessage(BaseModel):
    role: str = Field(examples=["user"])
    content: str | list[TextPart | ImagePart | RefusalPart] | None = None


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class SchemaFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class ResultFormat(BaseModel):
    type: Literal["text", "json_object"]


class ChatRequest(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "messages": [{"role": "user", "content": _EXAMPLE_TEXT}],
                    "response_format": {
                        "type": "json_schema",
                        "json_schema": {"schema": {"properties": {"wants_refund": {"type": "boolean"}}}},
                    },
                }
            ]
        }
    )

    messages: list[ChatMessage] = Field(min_length=1)
    model: str | None = None
    response_format: SchemaFormat | ResultFormat | None = None
    stream: bool | None = None
    threshold: SharedThreshold = None


class ChatReply(BaseModel):
    role: Literal["assistant"]
    content: str = Field(description="JSON: an object valid under the schema, or else the result.")


class ChatChoice(BaseModel):
    index: int
    message: ChatReply
    finish_reason: Literal["stop"]


class ChatUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChatChoice]
    usage: ChatUsage
    nimble: Result


class TypeSafeModel(BaseModel):
    name: str
    description: str
    release_date: str


class OpenAiModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str


class Models(BaseModel):
    """The same list twice: as TypeSafe's clients read it, and as OpenAI's do."""

    models: list[TypeSafeModel]
    object: Literal["list"] = "list"
    data: list[OpenAiModel]


class Status(BaseModel):
    status: Literal["ok"] = "ok"


class Error(BaseModel):
    code: str
    message: str
    retryable: bool
    field: str | None = Field(None, description="The path to the part of the request at fault.")


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Refusal(BaseModel):
    error: Error
    detail: list[Fault] | None = Field(None, description="On a 422, as TypeSafe's API has it.")


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {
        status: {
            "model": Refusal,
            "description": ", ".join(code for code, its in STATUSES.items() if its == status),
        }
        for status in statuses
    }


JOB_REFUSALS = refusals(*sorted(set(STATUSES.values()) - {404, 405}))
KEYED: dict[str, Any] = {"security": [{"key": []}, {}]}
_FILE = {"type": "string", "format": "binary"}
JOB_WITH_FILES = {
    "multipart/form-data": {
        "schema": {
            "type": "object",
            "description": "A further part is the file of the asset that names it.",
            "required": ["request"],
            "properties": {
                "request": {"$ref": _COMPONENT.format(model="Job")},
                "images": {"anyOf": [_FILE, {"type": "array", "items": _FILE, "maxItems": MAX_IMAGES}]},
            },
        },
        "encoding": {"request": {"contentType": "application/json"}},
    }
}


def taking(body: type[BaseModel], other_forms: dict[str, Any] | None = None) -> dict[str, Any]:
    schema = {"$ref": _COMPONENT.format(model=body.__name__)}
    pin = {
        "name": FINGERPRINT_HEADER,
        "in": "header",
        "description": "Accept an answer only from the fingerprint with this id.",
        "schema": {"type": "string", "pattern": FINGERPRINT_PATTERN},
    }
    return KEYED | {
        "parameters": [pin],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": schema}} | (other_forms or {}),
        },
    }


def document_of(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title="nimble-worker",
        version=version("nimble-worker"),
        summary="Typed decisions with calibrated probabilities.",
        routes=app.routes,
    )
    _, bodies = models_json_schema(
        [(Job, "validation"), (ChatRequest, "validation")], ref_template=_COMPONENT
    )
    document["components"]["schemas"] |= bodies["$defs"]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document
