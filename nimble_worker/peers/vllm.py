"""vLLM's /classify."""

from collections.abc import Sequence
from http import HTTPStatus
from operator import itemgetter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SkipValidation, StrictBool, StrictInt

from nimble_worker.chat.conversations import Notes, conversation
from nimble_worker.core.errors import InvalidJobError, Location, NimbleError
from nimble_worker.core.images import Image
from nimble_worker.core.job import Job, Truncation
from nimble_worker.core.job_schema import EXAMPLE_TEXT
from nimble_worker.core.many_jobs import SOME_TEXTS, check_count
from nimble_worker.core.result import Result
from nimble_worker.core.validation import rule
from nimble_worker.peers.classes import Asked, checked_text
from nimble_worker.peers.options import Options

_NO_PRIORITY = rule((None, 0).__contains__, "must be 0, as jobs have no priorities here")
_NOT_ZERO = rule(lambda tokens: tokens != 0, "must be 1 or more, or -1 for the model's limit")
_NO_TEMPLATE = rule((None, False).__contains__, "must be false, as messages are read as one text")
_EXAMPLE: Any = {"input": [EXAMPLE_TEXT]}


class ClassifyRequest(Options, json_schema_extra={"examples": [_EXAMPLE]}):
    expected = "an object with input or messages"

    model: str | None = None
    input: SkipValidation[str | Annotated[list[str], SOME_TEXTS] | None] = None
    messages: SkipValidation[list[dict[str, Any]] | None] = Field(None, description="In place of input.")
    use_activation: StrictBool | None = Field(None, description="False gives uncalibrated logits.")
    truncate_prompt_tokens: Annotated[Annotated[StrictInt, Field(ge=-1)] | None, _NOT_ZERO] = Field(
        None, description="-1 is the model's limit. Without it, a text that is too long is refused."
    )
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: StrictBool | None = None
    add_generation_prompt: Annotated[StrictBool | None, _NO_TEMPLATE] = None
    continue_final_message: Annotated[StrictBool | None, _NO_TEMPLATE] = None
    padding: Literal["do_not_pad"] | None = None
    priority: Annotated[StrictInt | None, _NO_PRIORITY] = None
    request_id: str | None = None
    user: str | None = None
    cache_salt: str | None = None


class ClassifyData(BaseModel):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassifyUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int = 0


class ClassifyReply(BaseModel):
    id: str
    object: Literal["list"] = "list"
    created: int
    model: str
    data: list[ClassifyData]
    usage: ClassifyUsage


class ClassifyFault(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ClassifyError(BaseModel):
    error: ClassifyFault


class Classify:
    def __init__(self, document: object, asked: Asked, request_id: str, created: int) -> None:
        request = ClassifyRequest.checked(document)
        self._asked, self._raw = asked, request.use_activation is False
        self._id, self._created = f"classify-{request.request_id or request_id}", created
        tokens, side = request.truncate_prompt_tokens, request.truncation_side or "right"
        cut = None if tokens is None else Truncation(side, None if tokens == -1 else tokens)
        inputs, self.notes = _inputs(request)
        self._at = list(inputs)
        self.jobs = [
            Job(text, asked.questions, request.model, self._raw, images, truncation=cut)
            for text, images in inputs.values()
        ]

    def reply(self, outcomes: Sequence[Result | NimbleError]) -> object:
        match outcomes[0]:
            case InvalidJobError(location=("truncation",), reason=reason) as error:
                raise type(error)(("truncate_prompt_tokens",), reason)
        results = self._asked.results(outcomes, self._at)
        tokens = sum(result.usage.input_tokens for result in results)
        return ClassifyReply(
            id=self._id,
            created=self._created,
            model=results[0].model,
            data=[self._data(index, result) for index, result in enumerate(results)],
            usage=ClassifyUsage(prompt_tokens=tokens, total_tokens=tokens),
        ).model_dump()

    def _data(self, index: int, result: Result) -> ClassifyData:
        scores = self._asked.scores(result, raw=self._raw)
        label, probs = max(scores, key=itemgetter(1))[0], [score for _, score in scores]
        return ClassifyData(index=index, label=label, probs=probs, num_classes=len(probs))


def _inputs(request: ClassifyRequest) -> tuple[dict[Location, tuple[str, tuple[Image, ...]]], Notes]:
    if request.messages is not None:
        if request.input is not None:
            raise InvalidJobError(("messages",), "cannot be given together with input")
        text, images, notes = conversation(request.messages, ("messages",))
        return {("messages",): (text, images)}, notes
    if request.add_special_tokens is False:
        raise InvalidJobError(("add_special_tokens",), "must be true, as a model is always given its own")
    given: object = request.input
    if not isinstance(given, list):
        return {("input",): (checked_text(given, ("input",)), ())}, Notes()
    if any(isinstance(each, int | list) for each in given):
        raise InvalidJobError(("input",), "holds token ids, which are not read here; send the texts")
    check_count(len(given), ("input",))
    texts: dict[Location, object] = {("input", index): text for index, text in enumerate(given)}
    return {at: (checked_text(text, at), ()) for at, text in texts.items()}, Notes()


def refusal(error: NimbleError, status: int) -> tuple[int, object]:
    status = 400 if status == 422 else status
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    param = error.field if isinstance(error, InvalidJobError) else None
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": status}}
