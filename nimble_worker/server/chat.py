"""OpenAI's chat completions, around the conversion that Paddler's routes use too."""

import json
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from nimble_worker.chat.conversations import ChatJob, chat_job_from
from nimble_worker.chat.schemas import SchemaQuestions, schema_questions
from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.image_fields import IMAGE_FIELDS
from nimble_worker.core.job import Question, with_threshold
from nimble_worker.core.result import Result
from nimble_worker.core.strict_json import parse_json
from nimble_worker.core.thresholds import threshold_in
from nimble_worker.server.bodies import Body
from nimble_worker.server.errors import RequestError
from nimble_worker.server.jobs import Call


def chat_call(body: Body, questions: Sequence[Question] | None) -> Call:
    if body.is_multipart:
        raise RequestError("unsupported_media_type", "this route takes JSON, with images as data URIs")
    request = parse_json(body.data)
    if not isinstance(request, dict):
        raise InvalidJobError((), "must be an object with messages")
    _refuse_what_needs_generation(request)
    if stray := [key for key in IMAGE_FIELDS if request.get(key)]:
        raise InvalidJobError(
            stray[:1], "is not read here; put each image in a message, as an image_url part"
        )
    model, stream = request.get("model"), request.get("stream")
    if not isinstance(model, str | None):
        raise InvalidJobError(("model",), "must be a string")
    if not isinstance(stream, bool | None):
        raise InvalidJobError(("stream",), "must be true or false")
    form = _form(request.get("response_format"))
    exchange = chat_job_from(request.get("messages"), form=form, questions=questions)
    asked = with_threshold(exchange.job.questions, threshold_in(request))
    job = replace(exchange.job, questions=asked, model=exchange.job.model or model)
    if not stream:
        return Call(job, lambda result: _whole(exchange, result))
    options = request.get("stream_options")
    with_usage = isinstance(options, dict) and options.get("include_usage") is True
    return Call(job, lambda result: _streamed(exchange, result, with_usage))


def _refuse_what_needs_generation(request: dict[str, Any]) -> None:
    """Sampling settings change nothing here and pass. These ask for a reply of another shape."""
    for key in ("tools", "functions"):
        if request.get(key):
            raise InvalidJobError((key,), "are not supported; give the schema as response_format")
    if request.get("n") not in (None, 1):
        raise InvalidJobError(("n",), "must be 1, as the same request always gets the same answer")
    if request.get("logprobs"):
        raise InvalidJobError(("logprobs",), "are not supported; the reply's nimble field has probabilities")


def _form(response_format: object) -> SchemaQuestions | None:
    match response_format:
        case None | {"type": "text" | "json_object"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema_questions(schema, ("response_format",))
    raise InvalidJobError(
        ("response_format",),
        'must be of type "text", "json_object", or "json_schema" with json_schema.schema',
    )


def _whole(exchange: ChatJob, result: Result) -> Response:
    message = {"role": "assistant", "content": exchange.reply(result), "refusal": None}
    completion = _heading("chat.completion", result) | {
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}],
        "usage": _usage(result),
        "nimble": exchange.with_warnings(result).model_dump(mode="json"),
    }
    return Response(json.dumps(completion), media_type="application/json")


def _streamed(exchange: ChatJob, result: Result, with_usage: bool) -> Response:
    """The answer comes all at once, so an error still has its own status."""
    delta = {"role": "assistant", "content": exchange.reply(result)}
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {
            "choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}],
            "nimble": exchange.with_warnings(result).model_dump(mode="json"),
        },
    ]
    if with_usage:
        chunks.append({"choices": [], "usage": _usage(result)})
    heading = _heading("chat.completion.chunk", result)
    events = [*(json.dumps(heading | chunk) for chunk in chunks), "[DONE]"]
    return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")


def _heading(kind: str, result: Result) -> dict[str, Any]:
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
