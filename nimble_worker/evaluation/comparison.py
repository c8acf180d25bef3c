"""Two runs, on the answers that both gave."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.result import Fingerprint
from nimble_worker.evaluation.graded import Graded, GradedAnswer, by_question
from nimble_worker.evaluation.metrics import Figures, binomial_tail, figures_of
from nimble_worker.evaluation.runs import Failure, Run


class Flip(GradedAnswer):
    question: str
    other_decision: str
    other_confidence: float


class Difference(BaseModel):
    """`fixed` and `broken` count the answers that only the other run gets right, or wrong.

    `p_value` is McNemar's exact test of those two. `review_changes` counts the answers that cross
    their question's threshold.
    """

    this: Figures
    other: Figures
    flipped: int
    agreement: float
    fixed: int
    broken: int
    p_value: float
    review_changes: int
    largest_probability_gap: float


class Comparison(Difference):
    model: str
    fingerprint: Fingerprint
    questions: dict[str, Difference]
    flips: list[Flip]
    failures: list[Failure]


def compare(run: Run, other: Run) -> Comparison:
    others = {(answer.source, answer.question.id): answer for answer in other.answers}
    questions = {
        name: pairs
        for name, answers in by_question(run.answers).items()
        if (pairs := [(a, others[key]) for a in answers if (key := (a.source, a.question.id)) in others])
    }
    if not questions:
        raise SettingsError("--against: there is no row that both models could score")
    failed = {(failure.file, failure.row) for failure in run.failures}
    flips = [
        Flip(
            **dict(GradedAnswer.of(ours)),
            question=name,
            other_decision=GradedAnswer.of(theirs).decision,
            other_confidence=theirs.confidence,
        )
        for name, pairs in questions.items()
        for ours, theirs in pairs
        if ours.decision != theirs.decision
    ]
    return Comparison(
        **dict(_difference([pair for pairs in questions.values() for pair in pairs])),
        model=other.model,
        fingerprint=other.fingerprint,
        questions={name: _difference(pairs) for name, pairs in questions.items()},
        flips=sorted(flips, key=lambda flip: -(flip.confidence + flip.other_confidence)),
        failures=[failure for failure in other.failures if (failure.file, failure.row) not in failed],
    )


def _difference(pairs: Sequence[tuple[Graded, Graded]]) -> Difference:
    flipped = sum(ours.decision != theirs.decision for ours, theirs in pairs)
    fixed = sum(theirs.right and not ours.right for ours, theirs in pairs)
    broken = sum(ours.right and not theirs.right for ours, theirs in pairs)
    return Difference(
        this=figures_of([ours for ours, _ in pairs]),
        other=figures_of([theirs for _, theirs in pairs]),
        flipped=flipped,
        agreement=1 - flipped / len(pairs),
        fixed=fixed,
        broken=broken,
        p_value=min(1.0, 2 * binomial_tail(min(fixed, broken), fixed + broken, 0.5)),
        review_changes=sum(_reviewed(ours) != _reviewed(theirs) for ours, theirs in pairs),
        largest_probability_gap=max(
            np.abs(ours.probabilities - theirs.probabilities).max() for ours, theirs in pairs
        ),
    )


def _reviewed(answer: Graded) -> bool:
    return answer.unfamiliar or answer.confidence < (answer.question.threshold or 0.0)
