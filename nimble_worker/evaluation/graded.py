"""An answer beside its label: what every figure is computed from."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from nimble_worker.batch.rows import as_text, clipped
from nimble_worker.core.calibration import set_digest
from nimble_worker.core.job import Job, Question
from nimble_worker.evaluation.labels import option_name

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

FOLDS = 5
# Beyond this many wordings, an id is a slot for any question, and its answers are taken together.
_MAX_WORDINGS = 8
MAX_TEXT_LENGTH = 400

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Source:
    """The row that an answer came from. `text_hash` is the same for texts that are duplicates."""

    file: str
    row: int
    text: str
    text_hash: str
    question_set: str

    @classmethod
    def of(cls, file: str, row: int, job: Job, image_names: Sequence[str] = ()) -> "Source":
        text = as_text(job.state)
        digest = hashlib.sha256(" ".join(text.casefold().split()).encode())
        for image in job.images:
            digest.update(image.data)
        shown = " ".join([*(f"[{name}]" for name in image_names or ["image"] * len(job.images)), text])
        return cls(file, row, shown.strip(), digest.hexdigest()[:16], set_digest(job.questions))


@dataclass(frozen=True, slots=True)
class Graded:
    """`label` and `decision` are indices of the question's options."""

    source: Source
    question: Question
    label: int
    logits: Floats
    probabilities: Floats
    confidence: float
    unfamiliar: bool = False
    decision: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "decision", int(self.probabilities.argmax()))

    @property
    def right(self) -> bool:
        return self.decision == self.label

    @property
    def label_key(self) -> str:
        return self.question.options[self.label].key


class GradedAnswer(BaseModel):
    """An answer as a person would look it up. A long text is shortened."""

    file: str
    row: int
    text: str
    label: str
    decision: str
    confidence: float

    @classmethod
    def of(cls, answer: Graded) -> "GradedAnswer":
        return cls(
            file=answer.source.file,
            row=answer.source.row,
            text=clipped(answer.source.text, MAX_TEXT_LENGTH),
            label=option_name(answer.question, answer.label),
            decision=option_name(answer.question, answer.decision),
            confidence=answer.confidence,
        )


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def by_wording(answers: Sequence[Graded]) -> list[list[Graded]]:
    questions = {id(answer.question): answer.question for answer in answers}
    digests = {key: set_digest([question]) for key, question in questions.items()}
    return list(grouped(answers, lambda answer: digests[id(answer.question)]).values())


def by_question(answers: Iterable[Graded]) -> dict[str, list[Graded]]:
    """By a name that tells apart the questions that share an id but not a wording."""
    named: dict[str, list[Graded]] = {}
    by_id = grouped(answers, lambda answer: answer.question.id)
    for name, of_id in by_id.items():
        variants = by_wording(of_id)
        if len(variants) > _MAX_WORDINGS:
            variants = list(grouped(of_id, lambda answer: answer.question.kind).values())
        if len(variants) == 1:
            named[name] = of_id
            continue
        files = [Path(variant[0].source.file).stem for variant in variants]
        marks = files if len(set(files)) == len(files) else range(1, len(files) + 1)
        for mark, variant in zip(marks, variants, strict=True):
            title = f"{name} ({mark})"
            while title in by_id or title in named:
                title += "'"
            named[title] = variant
    return named


def has_one_label(answers: Sequence[Graded]) -> bool:
    return len(answers) > 1 and len({answer.label_key for answer in answers}) == 1


def distinct_texts(answers: Iterable[Graded]) -> int:
    return len({answer.source.text_hash for answer in answers})


def text_numbers(answers: Sequence[Graded]) -> Integers:
    """A number for each answer's text, in an order that owes nothing to the file's or to the labels."""
    return np.unique([answer.source.text_hash for answer in answers], return_inverse=True)[1]


def folds_of(texts: Integers) -> Integers:
    """Deals the texts out evenly. Duplicates stay together, so a fit never sees a held-out text."""
    return np.unique(texts, return_inverse=True)[1] % FOLDS
