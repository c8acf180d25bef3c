"""The figures that hold answers against labels."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from pydantic import BaseModel

from nimble_worker.evaluation.graded import Floats, Graded
from nimble_worker.evaluation.labels import option_name

BINS = 10
_Z_95 = 1.959963984540054
_MIN_PROBABILITY = float(np.finfo(np.float64).eps)


class Bin(BaseModel):
    """The answers whose likeliest option had a probability from `low`, in a tenth of the range."""

    low: float
    answers: int
    probability: float
    accuracy: float


class Figures(BaseModel):
    """`calibration_noise` is the calibration error that chance alone gives a calibrated model here."""

    answers: int
    accuracy: float
    accuracy_interval: tuple[float, float]
    log_loss: float
    calibration_error: float
    calibration_noise: float


class LabelFigures(BaseModel):
    """Of the answers with this decision, `precision` are right; of the `rows` with this label, `recall`."""

    rows: int
    decisions: int
    right: int
    precision: float | None
    recall: float | None
    f1: float

    @classmethod
    def of(cls, rows: int, decisions: int, right: int) -> "LabelFigures":
        return cls(
            rows=rows,
            decisions=decisions,
            right=right,
            precision=right / decisions if decisions else None,
            recall=right / rows if rows else None,
            f1=2 * right / (rows + decisions) if right else 0.0,
        )


class Confusion(BaseModel):
    """`counts[label][decision]`, without the zeros. `options` has each key's name for people."""

    options: dict[str, str]
    counts: dict[str, dict[str, int]]

    def commonest_mistakes(self) -> list[tuple[str, str, int]]:
        """A label, the decision taken for it, and how often."""
        cells = [(label, *cell) for label, row in self.counts.items() for cell in row.items()]
        return sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])


def figures_of(answers: Sequence[Graded]) -> Figures:
    return figures_from(outcomes_of(answers))


def outcomes_of(answers: Sequence[Graded]) -> Floats:
    """All that `Figures` need of each answer: its decision's probability, whether it is right, its loss."""
    return np.array([(a.probabilities[a.decision], a.right, loss_of(a)) for a in answers])


def figures_from(outcomes: Floats) -> Figures:
    right, count, bins = int(outcomes[:, 1].sum()), len(outcomes), reliability(outcomes)
    # A bin's gap is nearly normal, and the mean size of a normal is sqrt(2 / pi) of its deviation.
    deviations = sum(math.sqrt(max(0.0, b.answers * b.probability * (1 - b.probability))) for b in bins)
    return Figures(
        answers=count,
        accuracy=right / count,
        accuracy_interval=wilson_interval(right, count),
        log_loss=fmean(outcomes[:, 2]),
        calibration_error=math.fsum(b.answers * abs(b.accuracy - b.probability) for b in bins) / count,
        calibration_noise=math.sqrt(2 / math.pi) * deviations / count,
    )


def loss_of(answer: Graded) -> float:
    return -math.log(max(answer.probabilities[answer.label], _MIN_PROBABILITY))


def reliability(outcomes: Floats) -> list[Bin]:
    likeliest, right, _ = outcomes.T
    indices = np.minimum((likeliest * BINS).astype(int), BINS - 1)
    return [
        Bin(
            low=index / BINS,
            answers=int(inside.sum()),
            probability=likeliest[inside].mean(),
            accuracy=right[inside].mean(),
        )
        for index in range(BINS)
        if (inside := indices == index).any()
    ]


def wilson_interval(right: int, count: int) -> tuple[float, float]:
    """The 95% interval of a share."""
    centre = (right + _Z_95**2 / 2) / (count + _Z_95**2)
    margin = _Z_95 * math.sqrt(right * (count - right) / count + _Z_95**2 / 4) / (count + _Z_95**2)
    return (centre - margin if right else 0.0, centre + margin if right < count else 1.0)


def binomial_tail(most: int, count: int, chance: float) -> float:
    """The probability of at most `most` events in `count` tries."""
    events = np.arange(1, most + 1)
    steps = np.log((count - events + 1) / events) + math.log(chance / (1 - chance))
    logs = count * math.log1p(-chance) + np.concatenate(([0.0], np.cumsum(steps)))
    return min(1.0, math.exp(np.logaddexp.reduce(logs)))


def brier_score(answers: Sequence[Graded]) -> float:
    """Summed over the options. With two it is halved, which gives the usual score of a yes or no."""
    return fmean(map(_squared_error, answers))


def _squared_error(answer: Graded) -> float:
    shares = answer.probabilities
    return float(shares @ shares - 2 * shares[answer.label] + 1) / (2 if len(shares) == 2 else 1)


def mean_absolute_error(answers: Sequence[Graded]) -> float:
    """Of the expected level, which is what an answer's `score` holds."""
    return fmean(abs(a.probabilities @ np.arange(len(a.probabilities)) - a.label) for a in answers)


def confusion_of(answers: Sequence[Graded]) -> Confusion:
    options: dict[str, str] = {}
    for question in {id(answer.question): answer.question for answer in answers}.values():
        for index, option in enumerate(question.options):
            if option.key not in options:
                options[option.key] = option_name(question, index)
    pairs = Counter((a.label_key, a.question.options[a.decision].key) for a in answers)
    counts: dict[str, dict[str, int]] = {}
    for (label, decision), count in sorted(pairs.items()):
        counts.setdefault(label, {})[decision] = count
    return Confusion(options=options, counts=counts)


def label_figures(confusion: Confusion) -> dict[str, LabelFigures]:
    """For the options that occur, as a label or as a decision."""
    counts, decisions = confusion.counts, Counter[str]()
    for taken in counts.values():
        decisions.update(taken)
    return {
        key: LabelFigures.of(sum(row.values()), decisions[key], row.get(key, 0))
        for key in confusion.options
        if (row := counts.get(key, {})) or decisions[key]
    }
