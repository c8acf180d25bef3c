"""What a row gains: its answers or its error, whole or as flat columns, and their running count."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from nimble_worker.batch.columns import unused
from nimble_worker.core.answers import confidence_of, likeliest, probabilities_of
from nimble_worker.core.errors import InvalidJobError, NimbleError
from nimble_worker.core.job import Question
from nimble_worker.core.result import Answer, Result

Flat = dict[str, Any]


class RowError(BaseModel):
    row: int
    code: str
    message: str


class RowResult(BaseModel):
    """Has `answers` or `error`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    answers: dict[str, Answer] = Field(default={}, exclude_if=lambda answers: not answers)
    warnings: tuple[str, ...] = Field(default=(), exclude_if=lambda warnings: not warnings)
    error: RowError | None = Field(default=None, exclude_if=lambda error: error is None)

    @classmethod
    def of(cls, row: int, outcome: Result | NimbleError) -> "RowResult":
        if isinstance(outcome, Result):
            return cls(answers=outcome.answers, warnings=outcome.warnings)
        is_of_the_row = isinstance(outcome, InvalidJobError) and outcome.location == ("row",)
        message = str(outcome).removeprefix("row: ") if is_of_the_row else str(outcome)
        return cls(error=RowError(row=row, code=outcome.code, message=message))

    def flat(self) -> Flat:
        """Those of `flat_columns` that have a value."""
        if self.error:
            return {"error": f"row {self.error.row}: {self.error.message}"}
        cells: Flat = {"warnings": "; ".join(self.warnings)} if self.warnings else {}
        for name, answer in self.answers.items():
            key = likeliest(answer)
            cells[f"{name}_answer"], cells[f"{name}_probability"] = key, probabilities_of(answer)[key]
            cells[f"{name}_confidence"] = confidence_of(answer)
            if answer.type == "noul":
                cells[f"{name}_answer"] = "yes" if key == "true" else "no"
                cells[f"{name}_probability"] = answer.noul
            elif answer.type == "score":
                cells[f"{name}_answer"], cells[f"{name}_score"] = int(key), answer.score
            if answer.review is not None:
                cells[f"{name}_review"] = answer.review
            if answer.unfamiliar is not None:
                cells["unfamiliar"] = answer.unfamiliar
        return cells


def flat_columns(questions: Sequence[Question], *, is_trained: bool) -> dict[str, type]:
    """With their types. Each has a suffix, as an export often has a label under the question's own name."""
    columns: dict[str, type] = {}
    for question in questions:
        columns[f"{question.id}_answer"] = int if question.kind == "score" else str
        if question.kind == "score":
            columns[f"{question.id}_score"] = float
        columns[f"{question.id}_probability"] = columns[f"{question.id}_confidence"] = float
        if question.threshold is not None or is_trained:
            columns[f"{question.id}_review"] = bool
    return columns | ({"unfamiliar": bool} if is_trained else {}) | {"warnings": str, "error": str}


def output_names(columns: Sequence[str], added: Collection[str]) -> dict[str, str]:
    """Each input column's name in the output. One that an added column would hide gains `input_`."""
    reserved, taken = {name.casefold() for name in added}, {*columns, *added}
    names = {}
    for column in columns:
        names[column] = unused(f"input_{column}", taken) if column.casefold() in reserved else column
        taken.add(names[column])
    return names


@dataclass
class Summary:
    """`answers` counts, for each question's id, the text of its `_answer` column."""

    questions: Sequence[Question]
    rows: int = 0
    errors: int = 0
    warned: int = 0
    unfamiliar: int = 0
    first_errors: list[str] = field(default_factory=list)
    answers: dict[str, Counter[str]] = field(init=False)
    to_review: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.answers = {question.id: Counter() for question in self.questions}

    def add(self, flat: Flat) -> None:
        self.rows += 1
        if error := flat.get("error"):
            self.errors += 1
            self.first_errors = [*self.first_errors, error][:3]
            return
        self.warned += bool(flat.get("warnings"))
        self.unfamiliar += flat.get("unfamiliar") is True
        for name, counts in self.answers.items():
            counts[str(flat[f"{name}_answer"])] += 1
            self.to_review[name] += flat.get(f"{name}_review") is True
