"""From labelled embeddings to a head, and how that head does on rows that it did not see."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nimble_worker.core.job import Question
from nimble_worker.evaluation.graded import FOLDS, Flags, Integers, folds_of
from nimble_worker.evaluation.scaling import Scaling, fit_scaling
from nimble_worker.tasks.head import FittedHead, Matrix


@dataclass(frozen=True)
class HeldOut:
    """Each row, as a head that was fitted without its group answers it."""

    # By question id: rows x options, calibrated. Rows without a label have them too.
    probabilities: dict[str, NDArray[np.float64]]
    unfamiliar: Flags
    # One line on what was chosen.
    summary: str


def fit_head(
    embeddings: Matrix,
    questions: Sequence[Question],
    labels: Integers,
    groups: Integers,
    name_embeddings: Mapping[tuple[str, int], Matrix] | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
) -> tuple[FittedHead, HeldOut]:
    """`embeddings` are unit vectors, one for each row, of at least two groups.

    `labels` is rows x questions: an option's index, or -1 for none. Each question has some label.
    Rows with the same number in `groups` stay in one fold.
    `name_embeddings`, by question id and option index, are of its name or description.
    For a noul, give the name of its "true" alone. `on_progress` gets the share that is done.
    """
    folds, probabilities, weights, held = folds_of(groups), {}, [], []
    for question, column in zip(questions, labels.T, strict=True):
        targets = (column[:, None] == np.arange(len(question.options))).astype(np.float32)
        logits = np.zeros(targets.shape)
        for fold in range(FOLDS):
            seen = folds != fold
            logits[~seen] = embeddings[~seen] @ _means(embeddings[seen], targets[seen]).T
        scale = 1 / fit_scaling(logits[column >= 0], column[column >= 0], offsets=False).temperature
        probabilities[question.id] = np.exp(Scaling(1 / scale).log_probabilities(logits))
        weights.append(_means(embeddings, targets) * scale)
        held.append(logits.max(axis=1) * scale)
        on_progress(len(held) / len(questions))
    best = np.max(held, axis=0)
    cut = np.quantile(best, [0.05]).astype(np.float32)
    head = FittedHead(questions, {"weights": np.vstack(weights), "cut": cut})
    return head, HeldOut(probabilities, best < cut, "the nearest mean of a label's rows")


def _means(embeddings: Matrix, targets: Matrix) -> Matrix:
    sums = targets.T @ embeddings
    return np.asarray(sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-9))
