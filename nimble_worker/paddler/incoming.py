"""Frames from the balancer.

Requests are read leniently, since a key that a later release adds must not cost a job its
reply. The desired state is read strictly, since half-understood settings are worse than none.
"""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from nimble_worker.core.job import MAX_JOB_SIZE, size_outside_images
from nimble_worker.paddler.desired_state import DesiredState
from nimble_worker.paddler.dialect import Dialect, ProtocolError
from nimble_worker.paddler.parameters import CommonParameters
from nimble_worker.paddler.wire import describe

# In bytes outside images: a job, and room for the request around it.
_LONGEST_FRAME = MAX_JOB_SIZE + 2**20
_REQUEST_ID = re.compile(rb'\{"Request":\{"id":("[ !#-\[\]-~]*")')


class _Payload(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore", frozen=True)


class Grammar(_Payload):
    type: str
    schema_text: str = Field(default="", alias="schema")


class RawPrompt(_Payload):
    """`ContinueFromRawPrompt`."""

    raw_prompt: str
    grammar: Grammar | None = None


class Conversation(_Payload):
    """`ContinueFromConversationHistory`."""

    # Read by the same conversion as OpenAI's messages.
    conversation_history: list[Any]
    grammar: Grammar | None = None
    tools: list[Any] | None = None


Prompt = RawPrompt | Conversation


@dataclass(frozen=True)
class EmbeddingBatch:
    """`GenerateEmbeddingBatch`, which is refused whatever it holds."""


@dataclass(frozen=True)
class GetModelMetadata:
    pass


@dataclass(frozen=True)
class GetChatTemplateOverride:
    pass


@dataclass(frozen=True)
class UnreadableRequest:
    reason: str


RequestBody = Prompt | EmbeddingBatch | GetModelMetadata | GetChatTemplateOverride | UnreadableRequest


@dataclass(frozen=True)
class Request:
    id: str
    body: RequestBody


@dataclass(frozen=True)
class StopRespondingTo:
    request_id: str


@dataclass(frozen=True)
class SetState:
    desired_state: DesiredState[CommonParameters]


@dataclass(frozen=True)
class UnreadableState:
    reason: str


Incoming = Request | StopRespondingTo | SetState | UnreadableState


def read_version(frame: str | bytes) -> str:
    """The release named by the first frame of a connection."""
    match _json_or_none(frame):
        case {"Notification": {"Version": {"version": str(version)}}}:
            return version
    raise ProtocolError("the first frame is not Paddler's Version notification")


def read_frame(frame: str | bytes, dialect: Dialect) -> Incoming | None:
    """Decode any later frame; `None` if it is nothing that an agent could act on or answer."""
    if isinstance(frame, bytes) and (refused := _oversized(frame)):
        return refused
    match _json_or_none(frame):
        case {"Request": {"id": str(request_id)} as request}:
            return Request(request_id, _read_request(request.get("request")))
        case {"Notification": {"StopRespondingTo": str(request_id)}}:
            return StopRespondingTo(request_id)
        case {"Notification": {"SetState": {"desired_state": state}}}:
            shape = DesiredState[dialect.parameters]  # type: ignore[name-defined]
            try:
                return SetState(shape.model_validate(state))
            except ValidationError as error:
                return UnreadableState(describe(error))
    return None


def _oversized(frame: bytes) -> Request | None:
    """Unparsed, as running out of memory here would cost every open job."""
    if len(frame) <= _LONGEST_FRAME or not (head := _REQUEST_ID.match(frame)):
        return None
    # The frame escapes the job's JSON once more, which at most doubles it.
    size = size_outside_images(frame)
    if max(size - frame.count(b"\\"), size // 2) <= _LONGEST_FRAME:
        return None
    reason = f"is longer than the limit of {MAX_JOB_SIZE} bytes, not counting images"
    return Request(from_json(head[1]), UnreadableRequest(reason))


def _read_request(request: object) -> RequestBody:
    try:
        match request:
            case {"ContinueFromRawPrompt": payload}:
                return RawPrompt.model_validate(payload)
            case {"ContinueFromConversationHistory": payload}:
                return Conversation.model_validate(payload)
            case {"GenerateEmbeddingBatch": _}:
                return EmbeddingBatch()
            case "GetModelMetadata":
                return GetModelMetadata()
            case "GetChatTemplateOverride":
                return GetChatTemplateOverride()
    except ValidationError as error:
        return UnreadableRequest(describe(error))
    return UnreadableRequest("this agent does not know that kind of request")


def _json_or_none(frame: str | bytes) -> Any:
    try:
        # The string cache would keep pieces of users' text alive.
        return from_json(frame, cache_strings="keys")
    except ValueError:
        return None
