"""From a block's held-out estimates to the calibration of each of its questions."""

from dataclasses import dataclass, replace

import numpy as np

from nimble_worker.core.job import Question
from nimble_worker.evaluation.graded import Floats, Integers
from nimble_worker.evaluation.scaling import Scaling, fit_scaling
from nimble_worker.tasks.head import Matrix, soft_log

# A few numbers are fitted, so more estimates than this would only take time and memory.
_MAX_ESTIMATES = 1_000_000
# A noul with fewer rows of either answer keeps the calibration that it shares with the others.
_MIN_ROWS = 20
_NOISES = np.geomspace(0.002, 0.8, 40)
# In log likelihood. Less would be gained by chance.
_MIN_GAIN = 4.0


@dataclass(frozen=True)
class Link:
    """From a question's estimates to its probabilities."""

    # Shares each level's estimate with its neighbours, if the question is a score.
    blur: Matrix
    gain: float
    offsets: Floats
    # The share of labels that are as if drawn at random. It keeps every probability from 0 and 1.
    noise: float = 1e-9

    def probabilities(self, estimates: Matrix) -> Floats:
        logits = soft_log(estimates @ self.blur).astype(float)
        shares = np.exp(Scaling(1 / self.gain, self.offsets).log_probabilities(logits))
        return (1 - self.noise) * shares + self.noise / len(self.offsets)

    def likelihoods(self, estimates: Matrix, labels: Integers) -> Floats:
        return self.probabilities(estimates)[np.arange(len(labels)), labels]


def fit_links(question: Question, estimates: Matrix, labels: Integers) -> list[Link]:
    """For questions like `question`, from rows x questions x options and rows x questions (-1 for none)."""
    shared = fit_link(question, estimates[labels >= 0], labels[labels >= 0])
    return [
        fit_link(question, rows[column >= 0], column[column >= 0])
        if labels.shape[1] > 1 and min((column == 0).sum(), (column == 1).sum()) >= _MIN_ROWS
        else shared
        for rows, column in zip(estimates.swapaxes(0, 1), labels.T, strict=True)
    ]


def fit_link(question: Question, estimates: Matrix, labels: Integers, *, noisy: bool = True) -> Link:
    count = len(question.options)
    sample = np.random.RandomState(0).permutation(len(labels))[: _MAX_ESTIMATES // count]
    estimates, labels = _with_doubt(estimates[sample], labels[sample])
    blurs = [np.eye(count, dtype=np.float32)]
    if question.kind == "score":
        distances = np.subtract.outer(np.arange(count), np.arange(count))
        widths = 2.0 ** np.arange(-1, np.log2(count / 2))
        blurs += [np.exp(-np.square(distances / width) / 2).astype(np.float32) for width in widths]
    # Among many unordered options, an offset for each would mostly fit chance.
    offsets, links = count == 2 or question.kind == "score", []
    for blur in blurs:
        fit = fit_scaling(soft_log(estimates @ blur).astype(float), labels, offsets=offsets)
        links.append(Link(blur, 1 / fit.temperature, np.zeros(count) if fit.offsets is None else fit.offsets))
    link = max(links, key=lambda link: np.log(link.likelihoods(estimates, labels)).sum())
    return _with_noise(link, estimates, labels) if noisy else link


def _with_doubt(estimates: Matrix, labels: Integers) -> tuple[Matrix, Integers]:
    """Adds two mistakes, so that a few right answers do not make for certainty."""
    seen, counts = np.unique(labels, return_counts=True)
    pair = seen[np.argsort(counts, kind="stable")[-2:]]
    typical = [estimates[labels == label].mean(axis=0) for label in pair]
    return np.vstack([estimates, *typical]), np.concatenate([labels, pair[::-1]])


def _with_noise(link: Link, estimates: Matrix, labels: Integers) -> Link:
    """Where labels are often wrong, accuracy levels off below 1, which no temperature alone can say."""
    best, most = link, np.log(link.likelihoods(estimates, labels)).sum() + _MIN_GAIN
    for factor in np.geomspace(1, 6, 20):
        sharper = replace(link, gain=link.gain * factor, offsets=link.offsets * factor)
        clean = sharper.likelihoods(estimates, labels)
        totals = [np.log((1 - noise) * clean + noise / len(link.offsets)).sum() for noise in _NOISES]
        if max(totals) > most:
            best, most = replace(sharper, noise=_NOISES[np.argmax(totals)]), max(totals)
    return best
