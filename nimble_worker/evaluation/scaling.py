"""Fits a temperature, and offsets if asked, by penalised maximum likelihood."""

from dataclasses import dataclass

import numpy as np

from nimble_worker.evaluation.graded import Floats, Integers

# The priors keep a fit finite when every answer is right, or an option is never the label.
_OFFSET_DEVIATION = 2.0
_COOLEST, _HOTTEST = 0.01, 100.0
_ABSENT = -1e6
_MOST_STEPS = 100


@dataclass(frozen=True)
class Scaling:
    temperature: float
    offsets: Floats | None = None

    def log_shares(self, logits: Floats) -> Floats:
        scaled = logits / self.temperature + (0.0 if self.offsets is None else self.offsets)
        scaled -= scaled.max(axis=1, keepdims=True)
        return np.asarray(scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True)))

    def losses(self, logits: Floats, labels: Integers) -> Floats:
        return -self.log_shares(logits)[np.arange(len(labels)), labels]


def stacked(rows: list[Floats]) -> Floats:
    """One matrix, in which a question with fewer options has impossible ones to fill its row."""
    logits = np.full((len(rows), max(map(len, rows))), _ABSENT)
    for place, row in enumerate(rows):
        logits[place, : len(row)] = row - row.max()
    return logits


def fit_scaling(logits: Floats, labels: Integers, *, offsets: bool) -> Scaling:
    """Newton's method. The loss is convex in the offsets and in sharpness, the temperature's inverse."""
    point = np.zeros(1 + logits.shape[1] * offsets)
    point[0] = 1.0
    loss = _loss(point, logits, labels)
    for _ in range(_MOST_STEPS):
        gradient, curvature = _slopes(point, logits, labels)
        step = np.linalg.solve(curvature, gradient)
        if gradient @ step < 1e-10 * (1 + abs(loss)):
            break
        # Ends at the latest when the step is too small to move the point.
        while (lower := _loss(point - step, logits, labels)) > loss:
            step /= 2
        point, loss = point - step, lower
    fitted = _scaling(point)
    return Scaling(min(_HOTTEST, max(_COOLEST, fitted.temperature)), fitted.offsets)


def _scaling(point: Floats) -> Scaling:
    return Scaling(1 / float(point[0]), point[1:] if len(point) > 1 else None)


def _loss(point: Floats, logits: Floats, labels: Integers) -> float:
    sharpness, offsets = point[0], point[1:]
    if sharpness <= 0:
        return np.inf
    prior = sharpness - np.log(sharpness) + offsets @ offsets / (2 * _OFFSET_DEVIATION**2)
    return float(_scaling(point).losses(logits, labels).sum() + prior)


def _slopes(point: Floats, logits: Floats, labels: Integers) -> tuple[Floats, Floats]:
    sharpness, offsets = point[0], point[1:]
    shares = np.exp(_scaling(point).log_shares(logits))
    centred = logits - (shares * logits).sum(axis=1, keepdims=True)
    gradient, curvature = np.zeros(len(point)), np.zeros((len(point), len(point)))
    gradient[0] = 1 - 1 / sharpness - centred[np.arange(len(labels)), labels].sum()
    curvature[0, 0] = 1 / sharpness**2 + (shares * centred**2).sum()
    if len(offsets):
        expected, stiffness = shares.sum(axis=0), 1 / _OFFSET_DEVIATION**2
        gradient[1:] = expected - np.bincount(labels, minlength=len(offsets)) + stiffness * offsets
        curvature[0, 1:] = curvature[1:, 0] = (shares * centred).sum(axis=0)
        curvature[1:, 1:] = np.diag(expected + stiffness) - shares.T @ shares
    return gradient, curvature
