"""A job: a state and its typed questions, checked once, on its way in."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice, starmap
from typing import Any, Literal

from nimble_worker.core import job_schema
from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.images import MAX_JOB_IMAGE_BYTES, SEND_CONTENT, Image, within_limits
from nimble_worker.core.job_schema import MAX_OPTIONS as MAX_OPTIONS
from nimble_worker.core.strict_json import MAX_VALUES, parse_json, plain_json

# A job's JSON without its images, and with them in base64.
MAX_JOB_SIZE = 8 * 2**20
MAX_DOCUMENT_SIZE = MAX_JOB_SIZE + MAX_JOB_IMAGE_BYTES * 4 // 3

# As any route writes them. In a job that a message quotes, quotes and line breaks are escaped.
_IMAGE_KEY = r'"(?:images|data_base64|image_url|url)\\*+"[\s\\nrt]*+:'
_IMAGES = _IMAGE_KEY + r'[\s\\nrt\[]*+(?:"(?:(?i:data):[^,]{0,800}+,)?+[^"]*+"[\s\\nrt,]*+)*+'

Content = str | Mapping[str, Any] | Sequence[Any]
Kind = Literal["noul", "choice", "score"]


@dataclass(frozen=True, slots=True)
class Option:
    """`key` names it in an answer: "false" or "true", a label, or a level's index."""

    key: str
    description: Content | None


# The options of a noul that describes neither side.
NO_AND_YES = (Option("false", None), Option("true", None))


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    kind: Kind
    instructions: Content | None
    options: tuple[Option, ...]
    # An answer whose confidence is below it is marked for review. The model never sees it.
    threshold: float | None = None

    @property
    def wording(self) -> Content:
        """What the model is asked: without instructions, the id has to speak for itself."""
        return self.id if self.instructions is None else self.instructions

    def to_document(self) -> dict[str, Any]:
        criteria: object = {option.key: option.description for option in self.options}
        if self.kind == "score":
            criteria = [option.description for option in self.options]
        document = {"type": self.kind, "instructions": self.instructions, "criteria": criteria}
        return document if self.threshold is None else {**document, "threshold": self.threshold}


@dataclass(frozen=True, slots=True)
class Truncation:
    """Leave to cut the state at `side` until each prompt has at most `tokens`; None is the model's limit."""

    side: Literal["left", "right"] = "right"
    tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Job:
    """Without `questions` it asks the model's own. Only then has it a `threshold`, which outranks theirs."""

    state: Content
    questions: tuple[Question, ...]
    model: str | None = None
    logits: bool = False
    images: tuple[Image, ...] = ()
    max_image_side: int | None = None
    # No part of its document: the only fingerprint that may answer, and a limit below the model's own.
    pin: str | None = None
    max_prompt_tokens: int | None = None
    threshold: float | None = None
    truncation: Truncation | None = None
    # Nor is this in its document: the worker's own limit on all its tokens, if not the model's default.
    max_job_tokens: int | None = None

    def with_threshold(self, default: float | None) -> "Job":
        """`default` is for the questions to which the job gives none."""
        if default is None or self.threshold is not None:
            return self
        if self.questions:
            return replace(self, questions=with_threshold(self.questions, default))
        return replace(self, threshold=default)

    def to_document(self) -> dict[str, Any]:
        asked = {"questions": documents_of(self.questions)} if self.questions else {}
        document: dict[str, Any] = {"model": self.model, "state": self.state, **asked, "logits": self.logits}
        if self.threshold is not None:
            document["threshold"] = self.threshold
        if self.truncation is not None:
            document["truncation"] = asdict(self.truncation)
        listed = [image.to_base64() for image in self.images if image.placeholder is None]
        assets = {
            image.placeholder: {"type": "image", "data_base64": image.to_base64()}
            for image in self.images
            if image.placeholder is not None
        }
        return document | ({"images": listed} if listed else {}) | ({"assets": assets} if assets else {})


def documents_of(questions: Sequence[Question]) -> dict[str, Any]:
    return {question.id: question.to_document() for question in questions}


def parse_job(
    text: str | bytes, images: Sequence[Image] = (), parts: Mapping[str, bytes] | None = None
) -> Job:
    """The job in a JSON text. Raises InvalidJobError, naming the field at fault.

    `images` came beside the text, and go before its own. `parts` are the files that its assets name.
    """
    unit = "bytes" if isinstance(text, bytes) else "characters"
    if len(text) > MAX_DOCUMENT_SIZE:
        limits = f"the limit is {MAX_JOB_SIZE}, or {MAX_DOCUMENT_SIZE} with images"
        raise InvalidJobError((), f"is {len(text)} {unit} long; {limits}")
    if len(text) > MAX_JOB_SIZE:
        check_size(size_outside_images(text), (), unit)
    document = parse_json(text)
    job = _job(document, images, parts or {})
    check_size(len(text) - encoded_size(document), (), unit)
    return job


def job_from(document: Mapping[str, Any], images: Sequence[Image] = ()) -> Job:
    """The job in a document of Python values, held to the same rules as JSON."""
    return _job(plain_json(document), images, {})


def check_size(size: int, at: Location, unit: str = "characters") -> None:
    if size > MAX_JOB_SIZE:
        raise InvalidJobError(
            at, f"is at least {size} {unit} long, not counting images; the limit is {MAX_JOB_SIZE}"
        )


def size_outside_images(text: str | bytes) -> int:
    """A lower bound that needs no parsing, which takes up to nine bytes of memory for each one."""
    pattern: re.Pattern[Any] = re.compile(_IMAGES if isinstance(text, str) else _IMAGES.encode())
    return len(text) - sum(each.end() - each.start() for each in islice(pattern.finditer(text), MAX_VALUES))


def encoded_size(document: Mapping[str, Any]) -> int:
    """The characters that a checked job spends on its images."""
    inline = (asset.get("data_base64") or "" for asset in (document.get("assets") or {}).values())
    return sum(map(len, (*(document.get("images") or ()), *inline)))


def with_threshold(questions: Sequence[Question], default: float | None) -> tuple[Question, ...]:
    """`default` is for the questions that have no threshold of their own."""
    if default is None:
        return tuple(questions)
    return tuple(replace(each, threshold=default) if each.threshold is None else each for each in questions)


def questions_from(document: object) -> tuple[Question, ...]:
    """The questions in a value that `parse_json` or `plain_json` returned.

    They may stand as they do in a job: under "questions", beside a threshold.
    """
    return _questions(
        job_schema.QuestionSet.checked(document if is_wrapped(document) else {"questions": document})
    )


def is_wrapped(document: object) -> bool:
    inner = document.get("questions") if isinstance(document, Mapping) else None
    return isinstance(inner, Mapping) and not isinstance(inner.get("type"), str)


def _job(document: object, beside: Sequence[Image], parts: Mapping[str, bytes]) -> Job:
    job = job_schema.Job.checked(document, beside)
    images = within_limits(chain(beside, _images(job, parts)))
    threshold = None if job.questions else job.threshold
    cut = Truncation(job.truncation.side, job.truncation.tokens) if job.truncation else None
    return Job(
        job.state, _questions(job), job.model, bool(job.logits), images, threshold=threshold, truncation=cut
    )


def _questions(document: job_schema.Job | job_schema.QuestionSet) -> tuple[Question, ...]:
    questions = [
        Question(
            name, body.type, body.instructions, tuple(starmap(Option, body.options().items())), body.threshold
        )
        for name, body in (document.questions or {}).items()
    ]
    return with_threshold(questions, document.threshold)


def _images(job: job_schema.Job, parts: Mapping[str, bytes]) -> Iterator[Image]:
    for index, listed in enumerate(job.images or ()):
        yield Image(listed, ("images", index))
    assets = job.assets or {}
    for placeholder, asset in assets.items():
        at = ("assets", placeholder)
        if asset.part is not None and asset.part not in parts:
            raise InvalidJobError((*at, "part"), job_schema.NO_SUCH_PART)
        if (data := asset.data_base64 if asset.part is None else parts[asset.part]) is None:
            raise InvalidJobError(at, f"has neither data_base64 nor part; {SEND_CONTENT}")
        yield Image(data, at, placeholder)
    if unclaimed := [name for name in parts if all(asset.part != name for asset in assets.values())]:
        raise InvalidJobError(
            ("assets",),
            f"has no entry for the request's part {unclaimed[0][:48]!r}; a part named images needs none",
        )
