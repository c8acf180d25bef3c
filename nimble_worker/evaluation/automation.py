"""How many answers need no review at a target accuracy, and above which confidence."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from nimble_worker.core.errors import SettingsError
from nimble_worker.evaluation.graded import FOLDS, Flags, Floats, Graded, Integers, folds_of, text_numbers
from nimble_worker.evaluation.metrics import binomial_tail, wilson_interval

RISK = 0.05
# A handful of right answers at the top is luck as often as not.
MIN_AUTOMATED = 10
# More candidates lose less coverage between them, but each gets less of the risk.
_MIN_CANDIDATES, _MAX_CANDIDATES, _ANSWERS_PER_CANDIDATE = 10, 100, 50
_CURVE_POINTS = 200
# The confidence of an answer that goes to review at any threshold.
_NEVER = -1.0


class Coverage(BaseModel):
    """The answers that go through without review, and how good they are."""

    automated: int
    coverage: float
    accuracy: float | None
    accuracy_interval: tuple[float, float] | None


class OperatingPoint(Coverage):
    threshold: float


class Automation(BaseModel):
    """`best` is the lowest threshold that meets the target on these rows, so it flatters them;
    `held_out` is how such a threshold does on rows that did not pick it. `safe` meets the target on
    new rows like these with 95% confidence, and `current` is the question's own threshold.
    """

    best: OperatingPoint | None
    held_out: Coverage | None
    safe: OperatingPoint | None
    current: OperatingPoint | None
    curve: list[OperatingPoint]


class _Ranking:
    """Every distinct confidence, highest first, with the count of answers at or above it."""

    def __init__(self, confidences: Floats, right: Flags) -> None:
        order = np.argsort(-confidences, kind="stable")[: np.count_nonzero(confidences > _NEVER)]
        ranked = confidences[order]
        last_of_tie = np.flatnonzero(np.diff(ranked, append=-1.0))
        self.confidences: Floats = ranked[last_of_tie]
        self.automated: Integers = last_of_tie + 1
        self.right: Integers = np.cumsum(right[order], dtype=np.int64)[last_of_tie]

    def threshold(self, step: int) -> float:
        """A short decimal that lets exactly this step's answers through."""
        confidence = float(self.confidences[step])
        below = self.confidences[step + 1] if step + 1 < len(self.confidences) else -1.0
        for digits in range(2, 16):
            if below < (short := math.floor(confidence * 10.0**digits) / 10.0**digits) <= confidence:
                return short
        return confidence

    def best(self, target: float) -> float | None:
        meets = (self.right / self.automated >= target) & (self.automated >= MIN_AUTOMATED)
        return self.threshold(int(np.flatnonzero(meets)[-1])) if meets.any() else None

    def safe(self, target: float, distinct: "_Ranking") -> float | None:
        """Exact binomial tests at a few coverages, which are fixed before any label is read.

        They split the risk evenly, and each that passes hands its part on to the next: Wiens's
        fallback procedure. So the chance that any wrong one passes stays within the whole.
        Copies of a text are no new evidence, so each test must also pass on the `distinct` ones.
        """
        candidates = np.clip(
            self.automated.max(initial=0) // _ANSWERS_PER_CANDIDATE, _MIN_CANDIDATES, _MAX_CANDIDATES
        )
        thresholds = [self.threshold(step) for step in self.spaced(int(candidates))]
        while thresholds and target ** distinct.counts(thresholds[0])[0] > RISK / len(thresholds):
            del thresholds[0]  # too few answers to pass, even if all were right
        lowest, allowed = None, 0.0
        for threshold in thresholds:
            allowed += RISK / len(thresholds)
            counts = (self.counts(threshold), distinct.counts(threshold))
            if all(binomial_tail(tried - right, tried, 1 - target) <= allowed for tried, right in counts):
                lowest = threshold
            else:
                allowed = 0.0
        return lowest

    def counts(self, threshold: float) -> tuple[int, int]:
        """How many answers pass, and how many of those are right."""
        steps = int((self.confidences >= threshold).sum())
        return (int(self.automated[steps - 1]), int(self.right[steps - 1])) if steps else (0, 0)

    def spaced(self, points: int) -> list[int]:
        if not self.automated.size:
            return []
        wanted = np.arange(1, points + 1) * self.automated[-1] / points
        return [int(step) for step in np.unique(np.searchsorted(self.automated, wanted))]


def automation_of(answers: Sequence[Graded], target: float) -> Automation:
    confidences = np.array([_NEVER if answer.unfamiliar else answer.confidence for answer in answers])
    right = np.array([answer.right for answer in answers])
    ranking, texts = _Ranking(confidences, right), text_numbers(answers)
    first = np.unique(texts, return_index=True)[1]

    def point(threshold: float | None) -> OperatingPoint | None:
        if threshold is None:
            return None
        return OperatingPoint(threshold=threshold, **dict(_coverage(confidences >= threshold, right)))

    best, own = point(ranking.best(target)), {answer.question.threshold for answer in answers}
    return Automation(
        best=best,
        held_out=_held_out(confidences, right, folds_of(texts), target) if best else None,
        safe=point(ranking.safe(target, _Ranking(confidences[first], right[first]))),
        current=point(own.pop()) if len(own) == 1 else None,
        curve=list(filter(None, (point(ranking.threshold(step)) for step in ranking.spaced(_CURVE_POINTS)))),
    )


def target_from(given: str) -> float:
    """0.95, 95 or 95%."""
    try:
        number = float(given.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    share = round(number / 100, 10) if "%" in given or number > 1 else number
    if not 0.01 <= share <= 0.999999:
        raise SettingsError("--target-accuracy: must be from 1% to under 100%, written as 0.95 or 95%")
    return share


def rows_to_be_safe(target: float) -> int:
    """The fewest answers, all right, that show the target to be met."""
    return math.ceil(math.log(RISK) / math.log(target))


def _held_out(confidences: Floats, right: Flags, folds: Integers, target: float) -> Coverage | None:
    if folds.max() < FOLDS - 1:
        return None
    passed = np.zeros(len(right), dtype=bool)
    for fold in range(FOLDS):
        unseen = folds == fold
        threshold = _Ranking(confidences[~unseen], right[~unseen]).best(target)
        if threshold is not None:
            passed[unseen] = confidences[unseen] >= threshold
    return _coverage(passed, right)


def _coverage(passed: Flags, right: Flags) -> Coverage:
    automated, correct = int(passed.sum()), int((passed & right).sum())
    return Coverage(
        automated=automated,
        coverage=automated / len(passed),
        accuracy=correct / automated if automated else None,
        accuracy_interval=wilson_interval(correct, automated) if automated else None,
    )
