"""What a job gives back. The shapes are those of TypeSafe's System One API, with additions."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


Logits = Annotated[
    dict[str, float] | None,
    Field(exclude_if=lambda logits: logits is None, description="Uncalibrated, when the job asks for them."),
]
Review = Annotated[
    bool | None,
    Field(
        exclude_if=lambda review: review is None,
        description="Whether the confidence is under the question's threshold, or the input is unfamiliar.",
    ),
]
Unfamiliar = Annotated[
    bool | None,
    Field(
        exclude_if=lambda unfamiliar: unfamiliar is None,
        description="From a trained model: whether the input is unlike its training rows. It sets review.",
    ),
]


class NoulAnswer(_Record):
    """`noul` is the probability of yes."""

    type: Literal["noul"] = "noul"
    noul: float
    logits: Logits = None
    review: Review = None
    unfamiliar: Unfamiliar = None


class ChoiceAnswer(_Record):
    type: Literal["choice"] = "choice"
    choice: str
    confidence: float
    probabilities: dict[str, float]
    logits: Logits = None
    review: Review = None
    unfamiliar: Unfamiliar = None


class ScoreAnswer(_Record):
    """`score` is the expected level, counted from 0."""

    type: Literal["score"] = "score"
    score: float
    confidence: float
    legend: dict[str, Any]
    probabilities: dict[str, float]
    logits: Logits = None
    review: Review = None
    unfamiliar: Unfamiliar = None


Answer = Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer, Field(discriminator="type")]


class Usage(_Record):
    """`input_tokens` counts a shared prefix once. Nothing is generated."""

    input_tokens: int
    output_tokens: int = 0


class Fingerprint(_Record):
    """What computed a result. The same job under the same `id` gives the same bits."""

    weights: str
    tokenizer: str
    layout: str
    calibration: str
    precision: str
    graph: str
    runtime: str
    device: str
    head: str | None = Field(None, exclude_if=lambda head: head is None)
    # Of a task's questions and thresholds, which its jobs do not carry.
    task: str | None = Field(None, exclude_if=lambda task: task is None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def id(self) -> str:
        parts = {name: value for name, value in self if value is not None}
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


class Result(_Record):
    model: str
    answers: dict[str, Answer]
    usage: Usage
    fingerprint: Fingerprint
    warnings: tuple[str, ...] = Field(default=(), exclude_if=lambda warnings: not warnings)

    @property
    def is_small(self) -> bool:
        """Whether it has few enough numbers to be written out in well under a millisecond."""
        sizes = (1 if each.type == "noul" else len(each.probabilities) for each in self.answers.values())
        return len(self.answers) <= 64 and sum(sizes) <= 512

    def to_json(self, *, indent: int | None = None) -> str:
        """ASCII only, as some line readers split on Unicode's own separators."""
        return self.model_dump_json(indent=indent, ensure_ascii=True)
