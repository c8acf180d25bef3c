"""Many texts with the same questions, as a job for each."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import not_
from typing import Annotated, Any

from pydantic import Field, SkipValidation, StrictBool
from pydantic.json_schema import SkipJsonSchema

from nimble_worker.core import job_schema
from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.job import MAX_JOB_SIZE, Job, check_size, documents_of, job_from
from nimble_worker.core.strict_json import parse_unchecked, plain_json
from nimble_worker.core.validation import Document, must_be, rule

MAX_TEXTS = 1024
SOME_TEXTS = Field(min_length=1, description=f"Up to {MAX_TEXTS} texts.")
# What a client puts in a request: few enough for a slow model's deadline, and for any proxy.
_BATCH_TEXTS, _BATCH_SIZE = 64, 2**17

_OfOneJob = SkipJsonSchema[Annotated[Any, rule(not_, "belongs to a single job; here, give only states")]]
_EXAMPLE: Any = {"states": [job_schema.EXAMPLE_TEXT], "questions": {"refund": {"type": "noul"}}}


class ManyJobs(Document, json_schema_extra={"examples": [_EXAMPLE]}):
    """A job's fields, with states in place of state, and no images."""

    expected = "an object with states"

    state: _OfOneJob = None
    images: _OfOneJob = None
    assets: _OfOneJob = None
    states: Annotated[SkipValidation[Annotated[list[Any], SOME_TEXTS]], must_be(list, "a list of texts")]
    # Checked as a job's are.
    model: SkipValidation[str | None] = None
    questions: SkipValidation[job_schema.Questions | None] = None
    threshold: SkipValidation[job_schema.SharedThreshold] = None
    logits: SkipValidation[StrictBool | None] = None
    truncation: SkipValidation[job_schema.Truncation | None] = None


def parse_jobs(text: bytes) -> list[Job | InvalidJobError]:
    """A fault in one state stands in its job's place. Any other is raised."""
    document = parse_unchecked(text)
    states = document.pop("states", None) if isinstance(document, dict) else None
    shared = plain_json(document)
    states = ManyJobs.checked(shared | {"states": states} if isinstance(shared, dict) else shared).states
    check_count(len(states), ("states",))
    first = job_from(shared | {"state": "unread"})
    # Every answer repeats its question's labels, so this bounds the reply.
    if len(states) > (most := _most_texts(first)):
        raise InvalidJobError(
            ("states",),
            f"has {len(states)} texts, and {most} can share these questions: "
            f"repeated for each, the limit is {MAX_JOB_SIZE} characters",
        )
    return [with_state(first, state) for state in states]


def document_of(jobs: Sequence[Job]) -> dict[str, Any]:
    """Of jobs that differ only in their states."""
    shared = {key: value for key, value in jobs[0].to_document().items() if key != "state"}
    return shared | {"states": [job.state for job in jobs]}


def batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    most = min(_BATCH_TEXTS, _most_texts(jobs[0])) if jobs else 0
    batch: list[Job] = []
    size = 0
    for job in jobs:
        if batch and (len(batch) >= most or size + _size(job.state) > _BATCH_SIZE):
            yield batch
            batch, size = [], 0
        batch.append(job)
        size += _size(job.state)
    if batch:
        yield batch


def check_count(texts: int, at: Location) -> None:
    if not 1 <= texts <= MAX_TEXTS:
        raise InvalidJobError(at, f"has {texts} texts; a request takes 1 to {MAX_TEXTS}")


def _most_texts(job: Job) -> int:
    return max(1, MAX_JOB_SIZE // _size(documents_of(job.questions)))


def with_state(job: Job, state: object) -> Job | InvalidJobError:
    try:
        checked = job_from({"state": state}).state
        check_size(_size(checked), ("state",))
    except InvalidJobError as error:
        return error
    return replace(job, state=checked)


def _size(value: object) -> int:
    return len(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
