"""text-embeddings-inference's /predict, which huggingface_hub's `text_classification` also calls."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, SkipValidation, StrictBool, StrictInt

from nimble_worker.core.errors import InvalidJobError, Location, NimbleError
from nimble_worker.core.job import Job, Truncation
from nimble_worker.core.job_schema import EXAMPLE_TEXT
from nimble_worker.core.many_jobs import SOME_TEXTS, check_count
from nimble_worker.core.result import Result
from nimble_worker.core.validation import wrong_type
from nimble_worker.peers.classes import Asked, checked_text
from nimble_worker.peers.options import Options

_One = Annotated[list[str], Field(min_length=1, max_length=1)]
_EXAMPLE: Any = {"inputs": EXAMPLE_TEXT}


class HubParameters(Options):
    top_k: Annotated[StrictInt, Field(ge=1)] | None = None
    function_to_apply: Literal["none", "sigmoid", "softmax"] | None = Field(
        None, description="The model's own function, or none for logits."
    )


class PredictRequest(Options, json_schema_extra={"examples": [_EXAMPLE]}):
    expected = "an object with inputs"

    inputs: SkipValidation[str | _One | Annotated[list[_One], SOME_TEXTS]]
    raw_scores: StrictBool | None = Field(None, description="Uncalibrated logits, in place of probabilities.")
    truncate: StrictBool | None = Field(None, description="Without it, a text that is too long is refused.")
    truncation_direction: Literal["right", "left", "Right", "Left"] | None = None
    parameters: HubParameters | None = Field(
        None, description="huggingface_hub sends it, and reads even one text's reply as a batch."
    )


class Prediction(BaseModel):
    score: float
    label: str


class PredictError(BaseModel):
    error: str
    error_type: Literal["Empty", "Validation", "Backend", "Overloaded", "Unhealthy"]


class EmptyError(InvalidJobError):
    pass


class Predict:
    def __init__(self, document: object, asked: Asked, task: str | None) -> None:
        request = PredictRequest.checked(document)
        parameters = request.parameters or HubParameters.checked({})
        self._asked, self._top_k, self._function = asked, parameters.top_k, parameters.function_to_apply
        self._raw = bool(request.raw_scores) or self._function == "none"
        inputs = request.inputs
        is_batch = isinstance(inputs, list) and any(isinstance(each, list) for each in inputs)
        self._is_nested = is_batch or request.parameters is not None
        items: Sequence[object] = inputs if is_batch else [inputs]
        check_count(len(items), ("inputs",))
        self._at = [("inputs", index) if is_batch else ("inputs",) for index in range(len(items))]
        is_left = request.truncation_direction in ("left", "Left")
        cut = Truncation("left" if is_left else "right") if request.truncate else None
        self.jobs = [
            Job(_text(item, at), asked.questions, task, self._raw, truncation=cut)
            for item, at in zip(items, self._at, strict=True)
        ]

    def reply(self, outcomes: Sequence[Result | NimbleError]) -> object:
        match outcomes[0]:
            case InvalidJobError(location=("model",), reason=reason) if self.jobs[0].model is None:
                raise InvalidJobError(("model",), f"{reason}, in the URL /tasks/NAME/predict")
            case InvalidJobError(location=("questions",), code="invalid_job") if self.jobs[0].model:
                raise InvalidJobError(("model",), "is no task, as this server has none; use the URL /predict")
        rows = [self._predictions(result) for result in self._asked.results(outcomes, self._at)]
        return rows if self._is_nested else rows[0]

    def _predictions(self, result: Result) -> list[dict[str, Any]]:
        own = "sigmoid" if self._asked.independent_labels(result) else "softmax"
        if not self._raw and self._function not in (None, own):
            at = ("parameters", "function_to_apply")
            raise InvalidJobError(at, f'must be this model\'s own, "{own}", or "none" for logits')
        ranked = sorted(self._asked.scores(result, raw=self._raw), key=itemgetter(1), reverse=True)
        return [{"score": score, "label": label} for label, score in ranked[: self._top_k]]


def _text(item: object, at: Location) -> str:
    match item:
        case "" | [] | [""]:
            raise EmptyError(at, "is empty")
        case str(text) | [text]:
            return checked_text(text, at)
        case [_, _]:
            raise InvalidJobError(at, 'is a pair, which no model here reads; a batch is [["a"], ["b"]]')
        case list():
            raise InvalidJobError(at, 'holds several texts; a batch is [["a"], ["b"]]')
    raise InvalidJobError(at, wrong_type('a string, or a batch such as [["a"], ["b"]]', item))


def refusal(error: NimbleError, status: int) -> tuple[int, object]:
    """`status` is the project's own, which stays where the peer has none for the case."""
    if isinstance(error, EmptyError):
        status, kind = 400, "Empty"
    elif error.code == "overloaded":
        status, kind = 429, "Overloaded"
    elif status == 500:
        status, kind = 424, "Backend"
    else:
        kind = {503: "Unhealthy", 504: "Backend"}.get(status, "Validation")
    return status, {"error": str(error), "error_type": kind}
