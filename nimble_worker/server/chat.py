"""OpenAI's chat completions, around the conversion that Paddler's routes use too."""

import json
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.responses import Response

from nimble_worker.chat.conversations import ChatJob, chat_job_from
from nimble_worker.chat.schemas import SchemaQuestions, choice_question, schema_questions
from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.job import Question
from nimble_worker.core.result import Result
from nimble_worker.core.strict_json import parse_json
from nimble_worker.server.bodies import Body
from nimble_worker.server.calls import json_of
from nimble_worker.server.chat_schema import ChatRequest
from nimble_worker.server.jobs import Call


def chat_call(body: Body, questions: Sequence[Question] | None) -> Call:
    request = ChatRequest.checked(parse_json(json_of(body)))
    call = _call(request, questions, ())
    is_choice = request.guided_choice is not None or "choice" in (request.structured_outputs or ())
    return replace(call, named=partial(_call, request, questions)) if is_choice else call


def _call(request: ChatRequest, questions: Sequence[Question] | None, own: Sequence[Question]) -> Call:
    chat = chat_job_from(request.messages, schema=_constraint(request, own), questions=questions)
    job = replace(chat.job.with_threshold(request.threshold), model=chat.job.model or request.model)
    if not request.stream:
        return Call(job, lambda result: _whole(chat, result), chat.explain)
    options = request.stream_options
    with_usage = isinstance(options, dict) and options.get("include_usage") is True
    return Call(job, lambda result: _streamed(chat, result, with_usage), chat.explain)


def _constraint(request: ChatRequest, own: Sequence[Question]) -> SchemaQuestions | None:
    """`response_format`, or one of vLLM's ways to say the same."""
    schema = _schema(request.response_format)
    given: dict[Location, object] = {
        ("guided_choice",): request.guided_choice,
        ("guided_json",): request.guided_json,
        **{("structured_outputs", key): value for key, value in (request.structured_outputs or {}).items()},
    }
    for at, value in given.items():
        if value is None:
            continue
        if schema is not None:
            raise InvalidJobError(at, "is a second shape for the reply; give only one")
        if at[-1] in ("guided_choice", "choice"):
            schema = choice_question(value, at, own)
        elif at[-1] in ("guided_json", "json"):
            schema = schema_questions(parse_json(value, at) if isinstance(value, str) else value, at)
        else:
            raise InvalidJobError(at, "is not supported; give a choice, or a schema as json")
    return schema


def _schema(response_format: object) -> SchemaQuestions | None:
    match response_format:
        case None | {"type": "text" | "json_object"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema_questions(schema, ("response_format",))
    raise InvalidJobError(
        ("response_format",),
        'must be of type "text", "json_object", or "json_schema" with json_schema.schema',
    )


def _whole(chat: ChatJob, result: Result) -> Response:
    message = {"role": "assistant", "content": chat.reply(result), "refusal": None}
    completion = _common_fields("chat.completion", result) | {
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}],
        "usage": _usage(result),
        "nimble": chat.notes.added_to(result).model_dump(mode="json"),
    }
    return Response(json.dumps(completion), media_type="application/json")


def _streamed(chat: ChatJob, result: Result, with_usage: bool) -> Response:
    """The answer comes all at once, so an error still has its own status."""
    delta = {"role": "assistant", "content": chat.reply(result)}
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {
            "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}],
            "nimble": chat.notes.added_to(result).model_dump(mode="json"),
        },
    ]
    if with_usage:
        chunks.append({"choices": [], "usage": _usage(result)})
    common = _common_fields("chat.completion.chunk", result)
    events = [*(json.dumps(common | chunk) for chunk in chunks), "[DONE]"]
    return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")


def _common_fields(kind: str, result: Result) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": result.model,
        "system_fingerprint": result.fingerprint.id,
    }


def _usage(result: Result) -> dict[str, int]:
    tokens = result.usage.input_tokens
    return {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
