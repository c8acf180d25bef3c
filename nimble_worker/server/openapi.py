"""The OpenAPI document, and the shapes of the replies in it."""

from importlib.metadata import version
from typing import Any, Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from nimble_worker.core.images import MAX_IMAGES
from nimble_worker.core.job_schema import Job
from nimble_worker.core.many_jobs import ManyJobs
from nimble_worker.core.own_questions import OwnQuestions
from nimble_worker.core.result import Fingerprint, Result
from nimble_worker.peers import openai, tei, vllm
from nimble_worker.server.chat_schema import ChatRequest
from nimble_worker.server.errors import STATUSES, RequestError, dialect_of
from nimble_worker.server.jobs import FINGERPRINT_HEADER, FINGERPRINT_PATTERN

_COMPONENT = "#/components/schemas/{model}"


class ChatReply(BaseModel):
    role: Literal["assistant"]
    content: str = Field(description="JSON that fits the schema, a guided choice, or else the result.")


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
    questions: OwnQuestions = ()
    fingerprint: Fingerprint
    default: bool = Field(description="Whether it answers a job that names no model.")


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
    type: str | None = Field(None, description="On OpenAI's routes, as is param.")
    param: str | None = None


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Refusal(BaseModel):
    error: Error
    detail: list[Fault] | None = Field(None, description="On a 422, as TypeSafe's API has it.")


class Results(BaseModel):
    results: list[Result | Refusal]


def refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {
        status: {
            "model": Refusal,
            "description": ", ".join(code for code, its in STATUSES.items() if its == status),
        }
        for status in statuses
    }


KEYED: dict[str, Any] = {"security": [{"key": []}, {}]}
_FILE = {"type": "string", "format": "binary"}
_JOB_WITH_FILES = {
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


def _taking(body: type[BaseModel], other_forms: dict[str, Any] | None = None) -> dict[str, Any]:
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


_PREDICT = tei.PredictRequest, list[tei.Prediction] | list[list[tei.Prediction]], tei.PredictError
# For each route that takes jobs: its request, its reply and its errors.
_SHAPES: dict[str, tuple[type[BaseModel], Any, type[BaseModel]]] = {
    "/v1/systemone": (Job, Result, Refusal),
    "/v1/systemone/batch": (ManyJobs, Results, Refusal),
    "/v1/chat/completions": (ChatRequest, ChatCompletion, Refusal),
    "/v1/decisions": (openai.DecisionRequest, openai.DecisionReply, Refusal),
    "/predict": _PREDICT,
    "/tasks/{task}/predict": _PREDICT,
    "/classify": (vllm.ClassifyRequest, vllm.ClassifyReply, vllm.ClassifyError),
}


def operation(path: str) -> dict[str, Any]:
    """FastAPI's arguments for a route that takes jobs."""
    request, reply, fault = _SHAPES[path]
    codes: dict[int, list[str]] = {}
    for code, status in STATUSES.items():
        if status not in (404, 405):
            codes.setdefault(dialect_of(path)(RequestError(code, ""), status)[0], []).append(code)
    responses: dict[int | str, Any] = {
        status: {"model": fault, "description": ", ".join(its)} for status, its in sorted(codes.items())
    }
    if request is ChatRequest:
        responses[200] = {"content": {"text/event-stream": {}}}
    taken = _taking(request, _JOB_WITH_FILES if request is Job else None)
    return {"response_model": reply, "responses": responses, "openapi_extra": taken}


def document_of(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title="nimble-worker",
        version=version("nimble-worker"),
        summary="Typed decisions with calibrated probabilities.",
        routes=app.routes,
    )
    _, bodies = models_json_schema(
        [(request, "validation") for request, _, _ in _SHAPES.values()], ref_template=_COMPONENT
    )
    document["components"]["schemas"] |= bodies["$defs"]
    # FastAPI lists a 422 of its own wherever there is a parameter, though any text passes as one.
    del document["paths"]["/classify"]["post"]["responses"]["422"]
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document
