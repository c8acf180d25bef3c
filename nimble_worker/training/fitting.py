"""From labelled embeddings to a head, and how that head does on rows that it did not see.

The head is kernel ridge regression with a Gaussian kernel, in time and memory linear in the rows.
`basis` finds its axes and centres, held-out rows choose the kernel's width and each block's penalty,
and `calibrating` turns its estimates into probabilities.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from nimble_worker.core.job import Question
from nimble_worker.evaluation.fitting import is_gain
from nimble_worker.evaluation.graded import FOLDS, Flags, Floats, Integers
from nimble_worker.tasks.head import FittedHead, Matrix, familiarity, option_spans
from nimble_worker.training.basis import Basis, fit_basis
from nimble_worker.training.calibrating import Link, fit_link, fit_links
from nimble_worker.training.examples import Block, Examples
from nimble_worker.training.ridge import Ridge, chunks, estimate

_CENTRES = 1536
# The first of each stands unless another is clearly better: smooth heads carry over best to other languages.
_GAMMAS = (1.5, 0.5, 2.5)
_PENALTIES = (0.03, 0.005, 0.2, 1.5, 10.0)
# Settings are compared on as many folds as it takes to hold out this many texts, with half the centres.
_SEARCH_TEXTS = 2000
_MOST_ROWS_FOR_TWO_FITS = 30_000  # beyond it, a second would double the peak memory
_UNFAMILIAR_SHARE = 0.05


@dataclass(frozen=True)
class HeldOut:
    """Each row, as a head that was fitted without its group answers it."""

    # By question id: rows x options, calibrated. Rows without a label have them too.
    probabilities: dict[str, Floats]
    unfamiliar: Flags
    # One line on what was chosen.
    summary: str


@dataclass(frozen=True)
class _Settings:
    gamma: float
    # One for each block.
    penalties: list[float]


@dataclass(frozen=True)
class _Fit:
    basis: Basis
    gamma: float
    weights: Matrix
    evidence: Matrix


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
    examples = Examples.of(embeddings, questions, labels, groups, name_embeddings or {})
    fits_at_once = 2 if len(labels) <= _MOST_ROWS_FOR_TWO_FITS else 1
    # The bits of a matrix product depend on how many threads share it.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(fits_at_once) as threads:
        folds = examples.folds()
        settings = _search(examples, folds, threads)
        estimates, familiarities = np.zeros_like(examples.targets), np.zeros(len(labels), np.float32)
        fits = threads.map(lambda fold: _fit(examples.only(folds != fold), settings), range(folds.max() + 1))
        whole = threads.submit(_fit, examples, settings)
        for fold, fit in enumerate(fits):
            on_progress((fold + 1) / (FOLDS + 2))
            unseen = np.flatnonzero(folds == fold)
            for rows in (unseen[chunk] for chunk in chunks(len(unseen))):
                estimates[rows], familiarities[rows] = _answer(fit, examples.embeddings[rows])
        links = _calibrate(examples, folds, estimates)
        on_progress((FOLDS + 1) / (FOLDS + 2))
        # A new ordinary text is as likely to take any rank among the held-out ones.
        ranked = np.sort(familiarities[examples.distinct()])
        cut = ranked[max(0, round(_UNFAMILIAR_SHARE * (len(ranked) + 1)) - 1)]
        head = _head(questions, whole.result(), links, cut)
        probabilities = {
            question.id: links[question.id].probabilities(estimates[: len(labels), span])
            for question, span in zip(questions, option_spans(questions), strict=True)
        }
    on_progress(1.0)
    summary = (
        f"kernel ridge regression on {len(head.arrays['centres']):,} centres, with gamma {settings.gamma:g} "
        f"and penalty {', '.join(f'{penalty:g}' for penalty in dict.fromkeys(settings.penalties))}"
    )
    return head, HeldOut(probabilities, familiarities < cut, summary)


def _search(examples: Examples, folds: Integers, threads: Executor) -> _Settings:
    """Chooses by the calibrated Brier score of held-out rows. Log loss would give up accuracy."""
    of_texts = folds[examples.distinct()]
    taken = [folds == fold for fold in range(folds.max() + 1) if (of_texts < fold).sum() < _SEARCH_TEXTS]
    held = list(threads.map(partial(_try_settings, examples), taken))
    rows = np.concatenate([np.flatnonzero(unseen) for unseen in taken])
    labels = [_fair_labels(examples, folds, block)[rows] for block in examples.blocks]
    texts = examples.groups[rows]

    def losses_of(gamma: float, number: int, penalty: float) -> Floats:
        estimates = np.vstack([tried[gamma, number, penalty] for tried in held])
        return _losses(examples.blocks[number], estimates, labels[number])

    settings, totals = [], []
    for gamma in _GAMMAS:
        penalties, total = [], np.zeros(len(rows))
        for number in range(len(examples.blocks)):
            losses = list(threads.map(partial(losses_of, gamma, number), _PENALTIES))
            best = _best(losses, texts)
            penalties.append(_PENALTIES[best])
            total += losses[best]
        settings.append(_Settings(gamma, penalties))
        totals.append(total)
    return settings[_best(totals, texts)]


def _try_settings(examples: Examples, unseen: Flags) -> dict[tuple[float, int, float], Matrix]:
    """The estimates for one fold's rows, by gamma, block and penalty."""
    seen, tried = examples.only(~unseen), {}
    basis, points = fit_basis(seen, _CENTRES // 2)
    cosines = basis.points(examples.embeddings[unseen] @ basis.axes.T) @ basis.centres.T
    for gamma in _GAMMAS:
        ridge = Ridge(points, seen.targets, basis.centres, gamma / basis.spread)
        for number, block in enumerate(examples.blocks):
            solved = ridge.solve(seen.labelled(block), block.columns, _PENALTIES)
            for penalty, weights in zip(_PENALTIES, solved, strict=True):
                tried[gamma, number, penalty] = estimate(cosines, gamma / basis.spread, weights)
    return tried


def _losses(block: Block, estimates: Matrix, labels: Integers) -> Floats:
    scored, losses = labels >= 0, np.zeros(labels.shape)
    estimates, labels = estimates.reshape(*labels.shape, -1)[scored], labels[scored]
    errors = fit_link(block.questions[0], estimates, labels, noisy=False).probabilities(estimates)
    errors[np.arange(len(labels)), labels] -= 1
    losses[scored] = np.vecdot(errors, errors)
    return np.asarray(losses.sum(axis=1))


def _best(losses: Sequence[Floats], texts: Integers) -> int:
    """The first, unless another beats it by more than chance and the cost of one sure mistake together."""
    handicap = 2 / len(texts)
    gains = [number for number, each in enumerate(losses) if is_gain(losses[0], each + handicap, texts)]
    return min(gains, key=lambda number: losses[number].sum(), default=0)


def _fair_labels(examples: Examples, folds: Integers, block: Block) -> Integers:
    """Examples x questions. A label that no other fold has is left out: the final head will know it."""
    targets = examples.targets[:, block.columns]
    targets *= sum(targets[folds == fold].any(axis=0) for fold in np.unique(folds)) > 1
    targets[folds < 0] = 0
    by_question = targets.reshape(len(targets), len(block.questions), -1)
    return np.where(by_question.any(axis=2), by_question.argmax(axis=2), -1)


def _fit(examples: Examples, settings: _Settings) -> _Fit:
    basis, points = fit_basis(examples, _CENTRES)
    gamma = settings.gamma / basis.spread
    ridge = Ridge(points, examples.targets, basis.centres, gamma)
    weights = np.zeros((len(basis.centres) + 1, examples.targets.shape[1]), np.float32)
    for block, penalty in zip(examples.blocks, settings.penalties, strict=True):
        (weights[:, block.columns],) = ridge.solve(examples.labelled(block), block.columns, [penalty])
    evidence = np.zeros(weights.shape[1], np.float32)
    if choices := [block.columns for block in examples.blocks if block.questions[0].kind == "choice"]:
        # The fewer the options, the likelier that a low estimate only means a text between two of them.
        widest = max(choices, key=len)
        evidence[widest] = basis.spread * len(widest) ** 0.5 / 4
    return _Fit(basis, gamma, weights, evidence)


def _answer(fit: _Fit, embeddings: Matrix) -> tuple[Matrix, Matrix]:
    projected = embeddings @ fit.basis.axes.T
    cosines = fit.basis.points(projected) @ fit.basis.centres.T
    estimates = estimate(cosines, fit.gamma, fit.weights)
    return estimates, familiarity(projected, cosines, estimates * fit.evidence)


def _calibrate(examples: Examples, folds: Integers, estimates: Matrix) -> dict[str, Link]:
    links: dict[str, Link] = {}
    for block in examples.blocks:
        labels = _fair_labels(examples, folds, block)
        fitted = fit_links(block.questions[0], estimates[:, block.columns].reshape(*labels.shape, -1), labels)
        links.update(zip((question.id for question in block.questions), fitted, strict=True))
    return links


def _head(questions: Sequence[Question], fit: _Fit, links: Mapping[str, Link], cut: float) -> FittedHead:
    weights = fit.weights.copy()
    gains, offsets, floors = np.zeros((3, weights.shape[1]))
    for question, span in zip(questions, option_spans(questions), strict=True):
        link = links[question.id]
        weights[:, span] = weights[:, span] @ link.blur
        gains[span], offsets[span] = link.gain, link.offsets
        floors[span] = link.noise / (1 - link.noise) / len(question.options)
    arrays = {
        "axes": fit.basis.axes,
        "scales": fit.basis.scales,
        "centres": fit.basis.centres,
        "gamma": [fit.gamma],
        "weights": weights[:-1].T,
        "biases": weights[-1],
        "gains": gains,
        "offsets": offsets,
        "floors": floors,
        "evidence": fit.evidence,
        "cut": [cut],
    }
    return FittedHead(questions, {name: np.asarray(array, np.float32) for name, array in arrays.items()})
