"""Kernel ridge regression on a bounded number of centres (Nyström's method), linear in the rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from nimble_worker.evaluation.graded import Flags, Floats, Integers
from nimble_worker.tasks.head import Matrix, kernel

_CHUNK_ROWS = 2048
# Centres may nearly coincide, and the sums are in float32.
_JITTER = 1e-3


def chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK_ROWS) for start in range(0, count, _CHUNK_ROWS))


class Ridge:
    """The normal equations of `points`, from which any columns of `targets` can be solved at any penalty."""

    def __init__(self, points: Matrix, targets: Matrix, centres: Matrix, gamma: float) -> None:
        self._points, self._centres, self._gamma = points, centres, gamma
        between = kernel(centres @ centres.T, gamma)
        # Features near zero lose less to rounding. The bias, which is not penalised, makes up for the shift.
        self._shift = between.mean(axis=0)
        self._norm = np.pad(between + _JITTER * np.eye(len(centres)), (0, 1))
        self._norm[-1, -1] = 1e-9
        self._gram = np.zeros_like(self._norm)
        self._moments = np.zeros((len(self._norm), targets.shape[1]))
        for rows in chunks(len(points)):
            features = self._features(points[rows])
            self._gram += features.T @ features
            self._moments += features.T @ targets[rows]

    def solve(self, rows: Flags, columns: Integers, penalties: Sequence[float]) -> list[Matrix]:
        """For each penalty, centres x columns and a last row of biases. Outside `rows` the targets are 0."""
        gram = self._gram - self._gram_of(~rows) if rows.mean() > 0.5 else self._gram_of(rows)
        solved = [np.linalg.solve(gram + each * self._norm, self._moments[:, columns]) for each in penalties]
        for weights in solved:
            weights[-1] -= self._shift @ weights[:-1]
        return [weights.astype(np.float32) for weights in solved]

    def _gram_of(self, rows: Flags) -> Floats:
        points, gram = self._points[rows], np.zeros_like(self._norm)
        for chunk in chunks(len(points)):
            features = self._features(points[chunk])
            gram += features.T @ features
        return gram

    def _features(self, points: Matrix) -> Matrix:
        features = np.ones((len(points), len(self._norm)), np.float32)
        np.subtract(kernel(points @ self._centres.T, self._gamma), self._shift, out=features[:, :-1])
        return features


def estimate(cosines: Matrix, gamma: float, weights: Matrix) -> Matrix:
    return np.asarray(kernel(cosines, gamma) @ weights[:-1] + weights[-1])
