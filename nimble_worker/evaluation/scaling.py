"""Fits a temperature, and offsets if asked, by penalised maximum likelihood."""

from dataclasses import dataclass

import numpy as np

from nimble_worker.evaluation.graded import Floats, Integers

# The priors keep a fit finite when every answer is right, or an option is never the label.
_OFFSET_DEVIATION = 2.0
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 100.0
_PADDING = -1e6
_MAX_STEPS = 100


@dataclass(frozen=True)
class Scaling:
    temperature: float
    offsets: Floats | None = None

    def log_probabilities(self, logits: Floats) -> Floats:
        scaled = logits / self.temperature + (0.0 if self.offsets is None else self.offsets)
        scaled -= scaled.max(axis=1, keepdims=True)
        return np.asarray(scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True)))

    def losses(self, logits: Floats, labels: Integers) -> Floats:
        return -self.log_probabilities(logits)[np.arange(len(labels)), labels]


def stacked(rows: list[Floats]) -> Floats:
    """One matrix, in which a question with fewer options has impossible ones to fill its row."""
    logits = np.full((len(rows), max(map(len, rows))), _PADDING)
    for index, row in enumerate(rows):
        logits[index, : len(row)] = row - row.max()
    return logits


def fit_scaling(logits: Floats, labels: Integers, *, offsets: bool) -> Scaling:
    """Newton's method. The loss is convex in the offsets and in `scale`, the temperature's inverse."""
    point = np.zeros(1 + logits.shape[1] * offsets)
    point[0] = 1.0
    loss = _loss(point, logits, labels)
    for _ in range(_MAX_STEPS):
        gradient, hessian = _derivatives(point, logits, labels)
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-10 * (1 + abs(loss)):
            break
        # Ends at the latest when the step is too small to move the point.
        while (lower := _loss(point - step, logits, labels)) > loss:
            step /= 2
        point, loss = point - step, lower
    fitted = _scaling(point)
    return Scaling(min(_MAX_TEMPERATURE, max(_MIN_TEMPERATURE, fitted.temperature)), fitted.offsets)


def _scaling(point: Floats) -> Scaling:
    return Scaling(1 / float(point[0]), point[1:] if len(point) > 1 else None)


def _loss(point: Floats, logits: Floats, labels: Integers) -> float:
    scale, offsets = point[0], point[1:]
    if scale <= 0:
        return np.inf
    prior = scale - np.log(scale) + offsets @ offsets / (2 * _OFFSET_DEVIATION**2)
    return float(_scaling(point).losses(logits, labels).sum() + prior)


def _derivatives(point: Floats, logits: Floats, labels: Integers) -> tuple[Floats, Floats]:
    scale, offsets = point[0], point[1:]
    probabilities = np.exp(_scaling(point).log_probabilities(logits))
    centred = logits - (probabilities * logits).sum(axis=1, keepdims=True)
    gradient, hessian = np.zeros(len(point)), np.zeros((len(point), len(point)))
    gradient[0] = 1 - 1 / scale - centred[np.arange(len(labels)), labels].sum()
    hessian[0, 0] = 1 / scale**2 + (probabilities * centred**2).sum()
    if len(offsets):
        expected, penalty = probabilities.sum(axis=0), 1 / _OFFSET_DEVIATION**2
        gradient[1:] = expected - np.bincount(labels, minlength=len(offsets)) + penalty * offsets
        hessian[0, 1:] = hessian[1:, 0] = (probabilities * centred).sum(axis=0)
        hessian[1:, 1:] = np.diag(expected + penalty) - probabilities.T @ probabilities
    return gradient, hessian
