"""What `eval` reports. As JSON, it is a stored format."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from nimble_worker.core.job import Kind
from nimble_worker.core.result import Fingerprint
from nimble_worker.evaluation import metrics
from nimble_worker.evaluation.automation import MIN_AUTOMATED, Automation, automation_of
from nimble_worker.evaluation.comparison import Comparison, compare
from nimble_worker.evaluation.graded import (
    Floats,
    Graded,
    GradedAnswer,
    by_question,
    by_wording,
    distinct_texts,
    grouped,
    has_one_label,
)
from nimble_worker.evaluation.labels import option_name
from nimble_worker.evaluation.metrics import Bin, Confusion, Figures, LabelFigures, figures_from
from nimble_worker.evaluation.runs import Failure, RowCounts, Run, counted

_MAX_MISTAKES = 10


class QuestionFigures(Figures):
    id: str
    type: Kind
    instructions: Any
    wordings: int
    macro_f1: float
    brier_score: float
    mean_absolute_error: float | None
    automation: Automation
    labels: dict[str, LabelFigures]
    confusion: Confusion
    reliability: list[Bin]
    mistakes: list[GradedAnswer]


class TagFigures(BaseModel):
    """The yes of each question that a column of tags labelled, and of all of them counted together."""

    each: dict[str, LabelFigures]
    micro: LabelFigures


class Evaluation(Figures):
    """Its own figures are over all labelled answers."""

    format: Literal[1] = 1
    model: str
    fingerprint: Fingerprint
    target_accuracy: float
    rows: RowCounts
    files: dict[str, Figures]
    questions: dict[str, QuestionFigures]
    tags: TagFigures | None
    unfamiliar: float | None = Field(default=None, exclude_if=lambda share: share is None)
    against: Comparison | None
    failures: list[Failure]
    notes: list[str]


def evaluate(run: Run, target: float, against: Run | None = None) -> Evaluation:
    evaluation = evaluate_questions(run, by_question(run.answers).items(), target)
    if against:
        evaluation.against = compare(run, against)
        evaluation.notes = list(dict.fromkeys([*run.notes, *against.notes, *evaluation.notes]))
    return evaluation


def evaluate_questions(run: Run, answers: Iterable[tuple[str, list[Graded]]], target: float) -> Evaluation:
    """The answers are held for one question at a time, as there may be hundreds of tags for each row."""
    questions, notes, outcomes = {}, list(run.notes), defaultdict(list)
    for name, its in answers:
        own, files = (
            metrics.outcomes_of(its),
            grouped(range(len(its)), [a.source.file for a in its].__getitem__),
        )
        questions[name] = _question_figures(its, own, target)
        for file, places in files.items():
            outcomes[file].append(own[places])
        if name not in run.tags:
            notes += _notes(name, its)
    by_file = {file: np.vstack(parts) for file, parts in outcomes.items()}
    return Evaluation(
        **dict(figures_from(np.vstack([*by_file.values()]))),
        model=run.model,
        fingerprint=run.fingerprint,
        target_accuracy=target,
        rows=run.rows,
        files={file: figures_from(its) for file, its in by_file.items()},
        questions=questions,
        tags=_tag_figures({name: its for name, its in questions.items() if name in run.tags}),
        unfamiliar=run.unfamiliar,
        against=None,
        failures=list(run.failures),
        notes=list(dict.fromkeys(notes)),
    )


def _tag_figures(questions: dict[str, QuestionFigures]) -> TagFigures | None:
    if not questions:
        return None
    each = {name: its.labels.get("true") or LabelFigures.of(0, 0, 0) for name, its in questions.items()}
    totals = np.sum([(tag.rows, tag.decisions, tag.right) for tag in each.values()], axis=0).tolist()
    return TagFigures(each=each, micro=LabelFigures.of(*totals))


def _question_figures(answers: Sequence[Graded], outcomes: Floats, target: float) -> QuestionFigures:
    question, confusion = answers[0].question, metrics.confusion_of(answers)
    wordings, labels = len(by_wording(answers)), metrics.label_figures(confusion)
    wrong = sorted((answer for answer in answers if not answer.right), key=lambda answer: -answer.confidence)
    return QuestionFigures(
        **dict(figures_from(outcomes)),
        id=question.id,
        type=question.kind,
        instructions=question.wording if wordings == 1 else None,
        wordings=wordings,
        macro_f1=fmean(label.f1 for label in labels.values()),
        brier_score=metrics.brier_score(answers),
        mean_absolute_error=metrics.mean_absolute_error(answers) if question.kind == "score" else None,
        automation=automation_of(answers, target),
        labels=labels,
        confusion=confusion,
        reliability=metrics.reliability(outcomes),
        mistakes=[GradedAnswer.of(answer) for answer in wrong[:_MAX_MISTAKES]],
    )


def _notes(name: str, answers: list[Graded]) -> Iterator[str]:
    if copies := len(answers) - distinct_texts(answers):
        yield (
            f"{name}: {counted(copies, 'row')} repeated another's text. Each counts as an answer, "
            "so the intervals are narrower than they should be; the safe threshold allows for it."
        )
    if has_one_label(answers):
        yield f"{name}: every row has the same label, so nothing is known of its other options."
    elif len(answers) >= MIN_AUTOMATED:
        commonest = max(grouped(answers, lambda answer: answer.label_key).values(), key=len)
        if sum(answer.right for answer in answers) <= len(commonest):
            label = option_name(commonest[0].question, commonest[0].label)
            yield f"{name}: always answering {label!r} would be at least as accurate."
