"""A fitted head: its arrays, and the arithmetic from one embedding to calibrated logits."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from nimble_worker.core.calibration import set_digest
from nimble_worker.core.job import Question
from nimble_worker.prompts.plan import Scores

Matrix = NDArray[np.float32]


class FittedHead:
    """`questions` and `arrays` are all that there is to store. Raises ValueError if they do not agree."""

    def __init__(self, questions: Sequence[Question], arrays: Mapping[str, Matrix]) -> None:
        self.questions = tuple(questions)
        self.arrays = {name: np.ascontiguousarray(arrays[name]) for name in sorted(arrays)}
        ends = list(accumulate((len(question.options) for question in questions), initial=0))
        self._spans = list(pairwise(ends))
        if set(arrays) != {"cut", "weights"} or len(arrays["weights"]) != ends[-1]:
            raise ValueError("the head's arrays do not fit its questions")
        digest = hashlib.sha256(set_digest(questions).encode())
        for array in self.arrays.values():
            digest.update(array.tobytes())
        self.digest = digest.hexdigest()

    @property
    def width(self) -> int:
        """Of the embeddings that it takes."""
        return int(self.arrays["weights"].shape[1])

    def scores(self, embedding: Matrix) -> Scores:
        logits = np.vecdot(self.arrays["weights"], embedding).tolist()
        spans = zip(self.questions, self._spans, strict=True)
        by_id = {question.id: logits[start:end] for question, (start, end) in spans}
        return Scores(by_id, bool(max(logits) < self.arrays["cut"][0]))
