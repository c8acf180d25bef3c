"""What `eval` reports. As JSON, it is a stored format."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from nimble_worker.core.calibration import set_digest
from nimble_worker.core.job import Kind
from nimble_worker.core.result import Fingerprint
from nimble_worker.evaluation import metrics
from nimble_worker.evaluation.automation import MIN_AUTOMATED, Automation, automation_of
from nimble_worker.evaluation.comparison import Comparison, compare
from nimble_worker.evaluation.graded import (
    Graded,
    GradedAnswer,
    by_question,
    distinct_texts,
    grouped,
    has_one_label,
)
from nimble_worker.evaluation.labels import option_name
from nimble_worker.evaluation.metrics import Bin, Confusion, Figures, figures_of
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
    confusion: Confusion
    reliability: list[Bin]
    mistakes: list[GradedAnswer]


class Evaluation(Figures):
    """Its own figures are over all labelled answers."""

    format: Literal[1] = 1
    model: str
    fingerprint: Fingerprint
    target_accuracy: float
    rows: RowCounts
    files: dict[str, Figures]
    questions: dict[str, QuestionFigures]
    against: Comparison | None
    failures: list[Failure]
    notes: list[str]


def evaluate(run: Run, target: float, against: Run | None = None) -> Evaluation:
    questions = by_question(run.answers)
    files = grouped(run.answers, lambda answer: answer.source.file)
    return Evaluation(
        **dict(figures_of(run.answers)),
        model=run.model,
        fingerprint=run.fingerprint,
        target_accuracy=target,
        rows=run.rows,
        files={file: figures_of(answers) for file, answers in files.items()},
        questions={name: _question_figures(answers, target) for name, answers in questions.items()},
        against=compare(run, against) if against else None,
        failures=list(run.failures),
        notes=list(dict.fromkeys([*run.notes, *(against.notes if against else ()), *_notes(questions)])),
    )


def _question_figures(answers: Sequence[Graded], target: float) -> QuestionFigures:
    question, confusion = answers[0].question, metrics.confusion_of(answers)
    wordings = len({set_digest([answer.question]) for answer in answers})
    wrong = sorted((answer for answer in answers if not answer.right), key=lambda answer: -answer.confidence)
    return QuestionFigures(
        **dict(figures_of(answers)),
        id=question.id,
        type=question.kind,
        instructions=question.wording if wordings == 1 else None,
        wordings=wordings,
        macro_f1=metrics.macro_f1(confusion),
        brier_score=metrics.brier_score(answers),
        mean_absolute_error=metrics.mean_absolute_error(answers) if question.kind == "score" else None,
        automation=automation_of(answers, target),
        confusion=confusion,
        reliability=metrics.reliability(answers),
        mistakes=[GradedAnswer.of(answer) for answer in wrong[:_MAX_MISTAKES]],
    )


def _notes(questions: dict[str, list[Graded]]) -> Iterator[str]:
    for name, answers in questions.items():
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
