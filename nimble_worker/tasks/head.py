"""A fitted head: its arrays, and the arithmetic from one embedding to calibrated logits."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise, starmap

import numpy as np
from numpy.typing import NDArray

from nimble_worker.core.calibration import set_digest
from nimble_worker.core.job import Question
from nimble_worker.prompts.plan import Scores

Matrix = NDArray[np.float32]

# "options" counts those of all the questions, in their order.
_SHAPES = {
    "axes": ("axes", "width"),  # orthonormal
    "scales": ("axes",),
    "centres": ("centres", "axes"),  # unit vectors
    "gamma": ("one",),
    "weights": ("options", "centres"),
    "biases": ("options",),
    "gains": ("options",),
    "offsets": ("options",),
    "floors": ("options",),  # added to an option's probability, for the labels that are wrong
    "evidence": ("options",),  # how much an option's estimate says that a text is familiar
    "cut": ("one",),
}


class FittedHead:
    """A Gaussian kernel on centres, in a space of its own, and a calibration of each option's estimate.

    `questions` and `arrays` are all that there is to store. Raises ValueError if they do not agree.
    """

    def __init__(self, questions: Sequence[Question], arrays: Mapping[str, Matrix]) -> None:
        self.questions = tuple(questions)
        self.arrays = {name: np.ascontiguousarray(arrays[name]) for name in sorted(arrays)}
        self._spans = option_spans(questions)
        self._starts, self._sizes = np.array([(span.start, span.stop - span.start) for span in self._spans]).T
        _check(self.arrays, self._spans[-1].stop)
        digest = hashlib.sha256(set_digest(questions).encode())
        for array in self.arrays.values():
            digest.update(repr(array.shape).encode() + array.tobytes())
        self.digest = digest.hexdigest()

    def scores(self, embedding: Matrix) -> Scores:
        # vecdot sums row by row on this thread. A matrix product would wake BLAS's threads,
        # and its bits could depend on their number.
        arrays = self.arrays
        projected = np.vecdot(arrays["axes"], embedding)
        cosines = np.vecdot(arrays["centres"], unit(projected * arrays["scales"]))
        estimates = np.vecdot(arrays["weights"], kernel(cosines, arrays["gamma"])) + arrays["biases"]
        scaled = arrays["gains"] * soft_log(estimates) + arrays["offsets"]
        scaled -= np.logaddexp.reduceat(scaled, self._starts).repeat(self._sizes)
        logits = np.log(np.exp(scaled) + arrays["floors"]).tolist()
        return Scores(
            {question.id: logits[span] for question, span in zip(self.questions, self._spans, strict=True)},
            bool(familiarity(projected, cosines, estimates * arrays["evidence"]) < arrays["cut"][0]),
        )


def option_spans(questions: Sequence[Question]) -> list[slice]:
    return list(starmap(slice, pairwise(accumulate((len(each.options) for each in questions), initial=0))))


def unit(vectors: Matrix) -> Matrix:
    return np.asarray(vectors / np.sqrt(np.vecdot(vectors, vectors) + 1e-12)[..., None])


def kernel(cosines: Matrix, gamma: float | Matrix) -> Matrix:
    return np.asarray(np.exp(gamma * (cosines - 1)))


def soft_log(estimates: Matrix) -> Matrix:
    """Like a logarithm, for estimates of a probability that may be negative. Scaled to need a gain near 1."""
    return np.asarray(2.5 * np.arcsinh(estimates / 0.2))


def familiarity(projected: Matrix, cosines: Matrix, evidence: Matrix) -> Matrix:
    """High if the axes hold most of an embedding, a centre is near, and some option claims it."""
    return np.asarray(np.sqrt(np.vecdot(projected, projected)) * cosines.max(axis=-1) + evidence.max(axis=-1))


def _check(arrays: Mapping[str, Matrix], options: int) -> None:
    if set(arrays) != set(_SHAPES):
        raise ValueError(f"the head's arrays are {sorted(arrays)}, and should be {sorted(_SHAPES)}")
    sizes = {"one": 1, "options": options}
    for name, dimensions in _SHAPES.items():
        array = arrays[name]
        expected = tuple(map(sizes.setdefault, dimensions, array.shape))
        if array.shape != expected or array.ndim != len(dimensions) or not array.size:
            raise ValueError(f"the head's {name} have the shape {array.shape}, which does not fit the rest")
        if array.dtype != np.float32 or not np.isfinite(array).all():
            raise ValueError(f"the head's {name} are not all finite numbers in float32")
