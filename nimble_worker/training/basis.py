"""The space in which a head compares embeddings, and the centres that it compares them with."""

import heapq
from dataclasses import dataclass

import numpy as np

from nimble_worker.evaluation.graded import Floats, Integers
from nimble_worker.tasks.head import Matrix, unit
from nimble_worker.training.examples import Examples
from nimble_worker.training.ridge import Ridge, chunks, estimate

_MAX_AXES = 256
_FIRST_CENTRES = 256


@dataclass(frozen=True)
class Basis:
    axes: Matrix
    scales: Matrix
    centres: Matrix
    # One less the mean cosine between examples. Encoders differ widely in it, so settings are relative to it.
    spread: float

    def points(self, projected: Matrix) -> Matrix:
        return unit(projected * self.scales)


def fit_basis(examples: Examples, most_centres: int) -> tuple[Basis, Matrix]:
    """With the examples' points in it."""
    axes, scales = _whitening(examples)
    points = unit(examples.embeddings @ (axes.T * scales))
    spread = max(1e-3, 1 - float(np.square(points.mean(axis=0)).sum()))
    clusters = _split(_by_label(examples), points, np.ones(len(points)), _FIRST_CENTRES)
    if len(clusters) >= _FIRST_CENTRES:
        # More centres go where a first fit is wrong, which gains more than doubling their number.
        errors = _errors(examples, points, _means(clusters, points), 2 / spread)
        clusters = _split(clusters, points, errors + errors.mean() / 2, most_centres)
    centres = np.vstack([_means(clusters, points), points[examples.groups < 0]])
    return Basis(axes, scales, centres, spread), points


def _whitening(examples: Examples) -> tuple[Matrix, Matrix]:
    """The principal axes, turned and scaled to shrink the directions in which the labels explain least."""
    embeddings, targets = examples.embeddings, examples.targets
    # With few rows the lesser axes are noise.
    count = min(_MAX_AXES, len(embeddings), 48 + len(embeddings) // 8)
    moments = (embeddings.T @ embeddings).astype(float)
    variances, axes = (part[..., -count:] for part in np.linalg.eigh(moments))
    sums = targets.T @ embeddings @ axes
    explained = sums.T @ np.linalg.solve(targets.T @ targets + 1e-3 * np.eye(len(sums)), sums)
    within, turn = np.linalg.eigh(np.diag(variances) - explained)
    within = within.clip(1e-9)
    # The fewer the rows, the less their variances are believed.
    scales = (1 + within / within.mean() / (1.5 + 300 / len(embeddings))) ** -0.5
    return (axes @ turn).T.astype(np.float32), scales.astype(np.float32)


def _by_label(examples: Examples) -> list[Integers]:
    """A row stands alone only if it is the only one with its label."""
    rows = examples.distinct()
    strata = examples.strata(rows)
    counts = examples.targets[rows].sum(axis=0)
    clusters = {stratum: rows[strata == stratum] for stratum in np.unique(strata)}
    return [members for stratum, members in clusters.items() if len(members) > 1 or counts[stratum] <= 1]


def _split(clusters: list[Integers], points: Matrix, weights: Floats, most: int) -> list[Integers]:
    """Halves the heaviest cluster until there are `most`, but never leaves fewer than two rows in one."""

    def entry(rows: Integers) -> tuple[bool, float, int, Integers]:
        return len(rows) < 4, -weights[rows].sum(), rows[0], rows

    heap = sorted(map(entry, clusters))
    while len(heap) < most and not heap[0][0]:
        for half in _halves(heapq.heappop(heap)[-1], points):
            heapq.heappush(heap, entry(half))
    return [rows for *_, rows in heap]


def _halves(rows: Integers, points: Matrix) -> list[Integers]:
    """Cuts the principal axis where that removes the most variance. Even sizes end in the most pairs."""
    centred = points[rows] - points[rows].mean(axis=0)
    axis = centred[np.vecdot(centred, centred).argmax()]
    for _ in range(3):
        axis = unit(centred @ axis @ centred)
    along = centred @ axis
    order, sizes = np.argsort(along, kind="stable"), np.arange(2, len(rows) - 1, 2)
    gains = along[order].cumsum()[sizes - 1] ** 2 / (sizes * (len(rows) - sizes))
    size = sizes[gains.argmax()]
    return [rows[order[:size]], rows[order[size:]]]


def _means(clusters: list[Integers], points: Matrix) -> Matrix:
    return unit(np.array([points[rows].sum(axis=0) for rows in clusters]))


def _errors(examples: Examples, points: Matrix, centres: Matrix, gamma: float) -> Floats:
    ridge, errors = Ridge(points, examples.targets, centres, gamma), np.zeros(len(points))
    for block in examples.blocks:
        labelled = examples.labelled(block)
        (weights,) = ridge.solve(labelled, block.columns, [0.1])
        for rows in chunks(len(points)):
            wrong = estimate(points[rows] @ centres.T, gamma, weights) - examples.targets[rows, block.columns]
            errors[rows] += labelled[rows] * np.vecdot(wrong, wrong)
    return errors
