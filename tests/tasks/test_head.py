import math

import numpy as np
import pytest

from nimble_worker.core.job import questions_from
from nimble_worker.tasks.head import FittedHead

QUESTIONS = questions_from({"spam": {"type": "noul"}, "team": {"type": "choice", "criteria": ["a", "b"]}})
ARRAYS = {
    "axes": [[1, 0, 0], [0, 1, 0]],
    "scales": [1, 0.5],
    "centres": [[1, 0], [0, 1]],
    "gamma": [2],
    "weights": [[1, 0], [0, 1], [0, 0], [1, 1]],
    "biases": [0, 0.1, 0.2, 0],
    "gains": [1, 1, 0.5, 0.5],
    "offsets": [0, 1, 0, 0],
    "floors": [1e-9, 1e-9, 0.1, 0.1],
    "evidence": [0, 0, 0.1, 0.1],
    "cut": [0.6],
}


def head_of(questions=QUESTIONS, **changes):
    return FittedHead(questions, {name: np.float32(value) for name, value in (ARRAYS | changes).items()})


def test_a_stored_head_keeps_its_meaning():
    # Scaled, the embedding is (0.6, 0.4).
    first, second = (math.exp(2 * (part / math.hypot(0.6, 0.4) - 1)) for part in (0.6, 0.4))

    def share(estimate, other, gain, offset):
        return 1 / (1 + math.exp(2.5 * gain * (math.asinh(5 * other) - math.asinh(5 * estimate)) - offset))

    spam, team = share(second + 0.1, first, 1, 1), share(first + second, 0.2, 0.5, 0)
    logits = head_of().scores(np.float32([0.6, 0.8, 0])).logits
    assert np.exp(logits["spam"]) == pytest.approx([1 - spam, spam], abs=1e-5)
    assert np.exp(logits["team"]) == pytest.approx([1.1 - team, 0.1 + team], abs=1e-5)


@pytest.mark.parametrize(
    ("embedding", "is_unfamiliar"),
    [([1, 0, 0], False), ([-0.6, -0.8, 0], True), ([0.28, 0, 0.96], True), ([0, 0, 1], True)],
)
def test_an_embedding_far_from_the_centres_or_the_axes_is_unfamiliar(embedding, is_unfamiliar):
    scores = head_of().scores(np.float32(embedding))
    assert scores.is_unfamiliar is is_unfamiliar
    assert np.isfinite(scores.logits["spam"]).all()


def test_the_digest_covers_every_array_and_the_questions():
    changed = [head_of(**{name: np.float32(value) + 1}) for name, value in ARRAYS.items()]
    assert len({head.digest for head in (head_of(), head_of(QUESTIONS[::-1]), *changed)}) == len(ARRAYS) + 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"extra": [1]}, "should be"),
        ({"weights": [[1, 0]]}, "weights have the shape"),
        ({"centres": [1, 0]}, "centres have the shape"),
        ({"scales": [1, 1, 1]}, "scales have the shape"),
        ({"cut": [np.nan]}, "finite"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        head_of(**changes)
