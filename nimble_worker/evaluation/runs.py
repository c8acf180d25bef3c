"""One model's answers to the labelled rows, and an account of the rows that gave none."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from pydantic import BaseModel

from nimble_worker.batch.scoring import model_of, score_in_order
from nimble_worker.core.answers import confidence_of, probabilities_of
from nimble_worker.core.errors import NimbleError, SettingsError
from nimble_worker.core.job import Job, Question
from nimble_worker.core.result import Fingerprint, Result
from nimble_worker.core.scorer import Scorer
from nimble_worker.evaluation.graded import Graded, Source, grouped


class Failure(BaseModel):
    file: str
    row: int
    code: str
    message: str

    @classmethod
    def of(cls, file: str, row: int, error: NimbleError) -> "Failure":
        return cls(file=file, row=row, code=error.code, message=str(error))


class RowCounts(BaseModel):
    scored: int
    unlabelled: int
    failed: int


@dataclass(frozen=True)
class LabelledRow:
    """`labels` holds, by question id, the place of the right option.

    The job is made anew for each run, so that a file's images are never all in memory.
    """

    source: Source
    questions: tuple[Question, ...]
    labels: Mapping[str, int]
    job: Callable[[], Job | NimbleError]


@dataclass
class Labelled:
    """Every row read is in `rows` or `failures`, or counted as `unlabelled`."""

    rows: list[LabelledRow] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    unlabelled: int = 0
    notes: list[str] = field(default_factory=list)
    # The questions whose labels come from a column of tags.
    tags: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Run:
    model: str
    fingerprint: Fingerprint
    answers: Sequence[Graded]
    rows: RowCounts
    failures: Sequence[Failure]
    notes: Sequence[str]
    tags: Collection[str] = ()
    # The share of the scored rows, for a trained task.
    unfamiliar: float | None = None


def run_rows(labelled: Labelled, scorer: Scorer, on_row: Callable[[], None] = lambda: None) -> Run:
    answers: list[Graded] = []
    failures, warnings = list(labelled.failures), list[str]()
    flags: list[bool | None] = []
    with closing(score_in_order(scorer, ((row, row.job()) for row in labelled.rows))) as outcomes:
        for row, outcome in outcomes:
            if isinstance(outcome, NimbleError):
                failures.append(Failure.of(row.source.file, row.source.row, outcome))
            else:
                answers.extend(_graded(row, outcome))
                warnings.extend(outcome.warnings)
                flags.append(next(iter(outcome.answers.values())).unfamiliar)
            on_row()
    failures.sort(key=lambda failure: (failure.file, failure.row))
    if not answers:
        raise nothing_scored(failures[0])
    scored = len(labelled.rows) + len(labelled.failures) - len(failures)
    kinds = grouped(warnings, warning_kind).values()
    notes = [f"{counted(len(alike), 'warning')} like this: {alike[0]}" for alike in kinds]
    counts = RowCounts(scored=scored, unlabelled=labelled.unlabelled, failed=len(failures))
    model = model_of(scorer)
    unfamiliar = None if None in flags else flags.count(True) / scored
    return Run(
        model.name,
        model.fingerprint,
        answers,
        counts,
        failures,
        [*labelled.notes, *notes],
        labelled.tags,
        unfamiliar,
    )


def warning_kind(warning: str) -> str:
    return re.sub(r"\d+", "", warning)


def nothing_scored(first: Failure) -> SettingsError:
    return SettingsError(f"no labelled row could be scored; {first.file}, row {first.row}: {first.message}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def _graded(row: LabelledRow, result: Result) -> Iterable[Graded]:
    for question in row.questions:
        if (label := row.labels.get(question.id)) is None:
            continue
        answer, keys = result.answers[question.id], [option.key for option in question.options]
        shares = [probabilities_of(answer)[key] for key in keys]
        assert answer.logits is not None
        logits = np.array([answer.logits[key] for key in keys])
        yield Graded(
            row.source,
            question,
            label,
            logits,
            np.array(shares),
            confidence_of(answer),
            bool(answer.unfamiliar),
        )
