"""Frames on a balancer's inference socket, in the shapes of Paddler 3 and 4 alike."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from itertools import count
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from nimble_worker.core import errors
from nimble_worker.core.errors import InvalidJobError, Location, NimbleError, UnavailableError
from nimble_worker.core.job import Job, check_size, encoded_size
from nimble_worker.core.result import Result
from nimble_worker.core.task_names import ANY_MODEL
from nimble_worker.fleet.failures import Cause, Failure
from nimble_worker.paddler.greeting import Greeting, is_greeting
from nimble_worker.paddler.prompts import PIN_KEY
from nimble_worker.paddler.terms import AvoidedError, Terms

_BEFORE_THE_JOB = len(b'{"ContinueFromRawPrompt":{"max_tokens":1,"raw_prompt":"')
_DECLINES = tuple(
    f'{{"error":{{"code":"{kind.code}"' for kind in (errors.FingerprintMismatchError, AvoidedError)
)
_WORKER_ID = re.compile("[0-9a-f]{16}")
# The first release's workers tell these from other failures only by their words.
_WAS_OVERDUE, _WAS_NAN = "the run was stopped after", "the model gave a NaN"


@dataclass(frozen=True)
class EncodedJob:
    """A job, encoded once for all its sendings."""

    request: bytes
    # Empty if it asks the model's own.
    question_ids: frozenset[str] = frozenset()
    pin: str | None = None
    # Of what the model reads, so that a job is known again whatever options come with it.
    digest: bytes = b""
    # From the field by which a worker will name an image, to where the caller gave it.
    image_locations: Mapping[str, Location] = field(default_factory=dict)
    reply: type[Result] = Result

    @classmethod
    def of(cls, job: Job) -> "EncodedJob":
        document = job.to_document() | ({PIN_KEY: job.pin} if job.pin else {})
        text = to_json(document)
        # Escaped once more and with its images, it then fits Paddler's 50 MiB.
        check_size(len(text) - encoded_size(document), (), "bytes")
        ids = frozenset(question.id for question in job.questions)
        reply = Greeting if is_greeting(job) else Result
        return cls(request_of(text), ids, job.pin, _digest(job), _image_locations(job), reply)

    def frame(self, request_id: str, terms: Terms | None = None) -> bytes:
        request = self.request
        if terms:
            opening = to_json(terms.opening)[1:-1]
            request = b"".join([request[:_BEFORE_THE_JOB], opening, request[_BEFORE_THE_JOB + 1 :]])
        return b'{"Request":{"id":"%b","request":%b}}' % (request_id.encode(), request)


def request_of(job: bytes) -> bytes:
    """`job` is compact JSON. As a str, one emoji would make each copy of it four times the size."""
    escaped = job.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    return b'{"ContinueFromRawPrompt":{"max_tokens":1,"raw_prompt":"%b"}}' % escaped


def _digest(job: Job) -> bytes:
    asked = {question.id: replace(question, threshold=None).to_document() for question in job.questions}
    shown = [(image.placeholder, hashlib.sha256(image.data).hexdigest()) for image in job.images]
    task, cut = None if job.model == ANY_MODEL else job.model, job.truncation and astuple(job.truncation)
    return hashlib.sha256(to_json([task, job.state, asked, shown, cut])).digest()


def _image_locations(job: Job) -> dict[str, Location]:
    locations, places = {}, count()
    for image in job.images:
        sent_at = ("images", next(places)) if image.placeholder is None else ("assets", image.placeholder)
        locations[InvalidJobError(sent_at, "").field] = image.location
    return locations


class Done:
    """The reply's tokens are complete."""


def read_frame(frame: str | bytes, request_id: str) -> str | Done | Failure | None:
    """A token, or the end of the reply. None for a frame that is not about this request."""
    match _json_or_none(frame):
        case {"Response": {"request_id": answered, "response": response}} if answered == request_id:
            return _read_response(response)
        case {"Error": {"request_id": answered, "error": {"code": int(code), "description": str(words)}}}:
            return _balancer_failure(code, words) if answered == request_id else None
        case {"Notification": _} | {"Response": _}:
            return None
    return _unusable("a frame is not one of Paddler's")


def read_reply(text: str, job: EncodedJob) -> Result | Failure:
    """What the joined tokens amount to. Only a whole answer to this very job is a result."""
    match document := _json_or_none(text):
        case {"error": {"code": str(code), "message": str(message)} as error}:
            return _worker_failure(code, message, error, job)
    try:
        result = job.reply.model_validate(document)
    except ValidationError:
        return _unusable("it is cut off, or is not a nimble-worker's" if text else "it is empty")
    if not result.answers or (job.question_ids and result.answers.keys() != job.question_ids):
        return _unusable("it does not answer the job's questions")
    if job.pin and job.pin != (found := result.fingerprint.id):
        return Failure(Cause.FAULT, errors.FingerprintMismatchError.between(job.pin, found))
    return result


def is_decline(token: str) -> bool:
    """A worker declines in one token, and then delays its `Done`."""
    return token.startswith(_DECLINES)


def _read_response(response: object) -> str | Done | Failure:
    match response:
        case {"GeneratedToken": {"Token": str(text)} | {"ContentToken": str(text)}}:
            return text
        case {"GeneratedToken": "Done" | {"Done": _}}:
            return Done()
        case {"GeneratedToken": {"TokenGenerationDisabled": _}}:
            reason = "the balancer takes no jobs while enable_embeddings is on in its desired state"
            return Failure(Cause.FAULT, UnavailableError(reason))
    return _unusable("it is not a nimble-worker's; classification needs a balancer of its own")


def _balancer_failure(code: int, words: str) -> Failure:
    if code == 502:
        return Failure(Cause.WORKER_LOST, UnavailableError("the worker was lost while it had the job"))
    if code == 503 and "overflow" in words:
        return Failure(Cause.QUEUE_FULL, errors.OverloadedError("the balancer's queue is full"))
    if code == 504 and "slot" in words:
        return Failure(
            Cause.UNSERVED, UnavailableError("no worker had a free slot: all are busy, or none runs")
        )
    cause = {503: Cause.BALANCER_LOST, 504: Cause.WORKER_SILENT}.get(code, Cause.UNSERVED)
    return Failure(cause, UnavailableError(f"the balancer reports {code}: {words[:200]}"))


def _worker_failure(code: str, message: str, document: dict[str, Any], job: EncodedJob) -> Failure:
    """The error that the worker raised, as the same class with the same words."""
    retryable = document.get("retryable") is True
    worker = named if _WORKER_ID.fullmatch(named := str(document.get("worker"))) else None
    error: NimbleError
    match code:
        case UnavailableError.code if document.get("in_hung_run") is True:
            return Failure(Cause.OVERDUE, errors.SharedHangError(message))
        case UnavailableError.code:
            return Failure(Cause.UNSERVED, UnavailableError(message))
        case errors.FingerprintMismatchError.code:
            return Failure(Cause.DECLINED, errors.FingerprintMismatchError(message))
        case AvoidedError.code:
            return Failure(Cause.AVOIDED, UnavailableError(message))
        case errors.DeadlineError.code:
            error = errors.DeadlineError(message)
        case errors.ScoringError.code if document.get("overdue") is True or message.startswith(_WAS_OVERDUE):
            return Failure(Cause.OVERDUE, errors.OverdueError(message), worker)
        case errors.ScoringError.code:
            error = errors.ScoringError(message, retryable=retryable or message.startswith(_WAS_NAN))
        case _:
            error = errors.error_from(document)
            if isinstance(error, InvalidJobError) and (at := job.image_locations.get(document["field"])):
                error = type(error)(at, error.reason)
    return Failure(Cause.FAULT if error.retryable else Cause.REFUSED, error, worker)


def _unusable(reason: str) -> Failure:
    return Failure(Cause.FAULT, UnavailableError(f"the fleet's reply is unusable: {reason}"))


def _json_or_none(text: str | bytes) -> Any:
    try:
        # The string cache would keep pieces of users' text alive.
        return from_json(text, cache_strings="keys")
    except ValueError:
        return None
