"""The arithmetic from one question's logits to its typed answer."""

import math
from collections.abc import Sequence
from typing import Any

from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import ScoringError
from nimble_worker.core.job import Job, Kind, Question
from nimble_worker.core.result import Answer, ChoiceAnswer, NoulAnswer, ScoreAnswer


def answer_job(
    job: Job, logits: Sequence[Sequence[float]], calibration: Calibration, is_unfamiliar: bool | None = None
) -> dict[str, Answer]:
    """`logits` has a row per question, and in it a logit per option."""
    for number, row in enumerate(logits, start=1):
        if not all(map(math.isfinite, row)):
            raise ScoringError(
                f"the model gave a NaN or infinite logit for question {number}: "
                "its device or weights are damaged, or this job overflows the precision in use",
                retryable=True,
            )
    rows = zip(job.questions, logits, calibration.probabilities(job.questions, logits), strict=True)
    return {question.id: _answer(job, question, row, shares, is_unfamiliar) for question, row, shares in rows}


def confidence_of(answer: Answer) -> float:
    """What a question's threshold is compared with."""
    return abs(2 * answer.noul - 1) if isinstance(answer, NoulAnswer) else answer.confidence


def confidence_from(kind: Kind, probabilities: Sequence[float]) -> float:
    """That of the answer which has these probabilities."""
    if kind == "noul":
        return abs(2 * probabilities[1] - 1)
    rule = _choice_confidence if kind == "choice" else _score_confidence
    return rule(probabilities, probabilities.index(max(probabilities)))


def probabilities_of(answer: Answer) -> dict[str, float]:
    """By option key."""
    if isinstance(answer, NoulAnswer):
        return {"false": 1 - answer.noul, "true": answer.noul}
    return answer.probabilities


def likeliest(answer: Answer) -> str:
    """The option's key. A tie goes to the first, which for yes or no is no."""
    if isinstance(answer, ChoiceAnswer):
        return answer.choice
    probabilities = probabilities_of(answer)
    return max(probabilities, key=probabilities.__getitem__)


def _answer(
    job: Job,
    question: Question,
    logits: Sequence[float],
    probabilities: Sequence[float],
    is_unfamiliar: bool | None,
) -> Answer:
    keys = [option.key for option in question.options]
    by_key = dict(zip(keys, probabilities, strict=True))
    threshold = question.threshold if job.threshold is None else job.threshold
    confidence = confidence_from(question.kind, probabilities)
    additions: dict[str, Any] = {
        "logits": dict(zip(keys, logits, strict=True)) if job.logits else None,
        "review": is_unfamiliar if threshold is None else is_unfamiliar or confidence < threshold,
        "unfamiliar": is_unfamiliar,
    }
    if question.kind == "noul":
        return NoulAnswer(noul=by_key["true"], **additions)
    if question.kind == "choice":
        best = probabilities.index(max(probabilities))
        return ChoiceAnswer(choice=keys[best], confidence=confidence, probabilities=by_key, **additions)
    return ScoreAnswer(
        score=math.fsum(level * probability for level, probability in enumerate(probabilities)),
        confidence=confidence,
        legend={option.key: option.description for option in question.options},
        probabilities=by_key,
        **additions,
    )


def _choice_confidence(probabilities: Sequence[float], best: int) -> float:
    """0 when all options are equally likely, 1 when one is certain."""
    count = len(probabilities)
    return 1.0 if count == 1 else min(1.0, max(0.0, (count * probabilities[best] - 1) / (count - 1)))


def _score_confidence(probabilities: Sequence[float], best: int) -> float:
    """How tightly the levels gather round the likeliest, against an even spread."""
    count = len(probabilities)
    if count == 1:
        return 1.0
    spread = math.fsum(probability * abs(level - best) for level, probability in enumerate(probabilities))
    even_spread = math.fsum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return max(0.0, 1 - spread / even_spread)
