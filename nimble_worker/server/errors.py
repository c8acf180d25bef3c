"""The errors that only HTTP has, and the one place where any error becomes a status and a body."""

import json
from collections.abc import Callable
from typing import Any

from starlette.responses import Response

from nimble_worker.core.errors import InvalidJobError, NimbleError, drop_frames
from nimble_worker.peers import openai, tei, vllm

# From an error and its status here, to the status and the body that a route's clients expect.
Dialect = Callable[[NimbleError, int], tuple[int, object]]

_LONGEST_KEY = 128
STATUSES = {
    "invalid_json": 400,
    "invalid_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "fingerprint_mismatch": 412,
    "body_too_large": 413,
    "unsupported_media_type": 415,
    "invalid_job": 422,
    "prompt_too_long": 422,
    "job_quarantined": 422,
    "internal_error": 500,
    "scoring_failed": 500,
    "overloaded": 503,
    "unavailable": 503,
    "deadline_exceeded": 504,
}


class RequestError(NimbleError):
    """A refusal of the request, as opposed to the job in it."""

    def __init__(self, code: str, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        self.code, self.retryable = code, retryable


def status_of(error: NimbleError) -> int:
    """Clients send a request again after any 5xx, so a fault of the request never gets one."""
    if error.code in STATUSES:
        return STATUSES[error.code]
    if isinstance(error, InvalidJobError):
        return 422
    return 503 if error.retryable else 500


def error_response(error: NimbleError, path: str = "") -> Response:
    """In the shape that the clients of the route at `path` read."""
    drop_frames(error)
    status, document = dialect_of(path)(error, status_of(error))
    headers = {}
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    if error.retryable:
        headers["retry-after"] = "1"
    return Response(json.dumps(document), status, headers, "application/json")


def dialect_of(path: str) -> Dialect:
    if path == "/" or path.endswith("/predict"):
        return tei.refusal
    return _DIALECTS.get(path, _own_refusal)


def _own_refusal(error: NimbleError, status: int) -> tuple[int, dict[str, Any]]:
    """A 422 also has the `detail` list that TypeSafe's own has."""
    document = error.to_document()
    if isinstance(error, InvalidJobError) and status == 422:
        steps = [step[:_LONGEST_KEY] if isinstance(step, str) else step for step in error.location]
        document["detail"] = [{"loc": ["body", *steps], "msg": error.reason, "type": error.code}]
    return status, document


def _chat_refusal(error: NimbleError, status: int) -> tuple[int, dict[str, Any]]:
    _, document = _own_refusal(error, status)
    return status, document | {"error": document["error"] | openai.error_fields(error, status)}


_DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": _chat_refusal,
    "/v1/models": _chat_refusal,
    "/v1/decisions": openai.refusal,
    "/classify": vllm.refusal,
}
