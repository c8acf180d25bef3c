import numpy as np
import pytest

from nimble_worker.core.job import questions_from
from nimble_worker.evaluation.graded import Graded, Source
from nimble_worker.training.report import _suspects


@pytest.mark.parametrize(
    ("found", "missed", "false", "accused"),
    [(20, 1, 1, ["yes", "no"]), (3, 6, 0, []), (1, 0, 1, []), (20, 1, 15, ["yes"])],
)
def test_a_row_is_accused_only_where_the_head_is_good_at_its_label(found, missed, false, accused):
    (tag,) = questions_from({"late": {"type": "noul"}})
    no, yes = np.array([[0.99, 0.01], [0.01, 0.99]])
    rows = [(1, yes)] * found + [(1, no)] * missed + [(0, yes)] * false + [(0, no)] * 200
    answers = [Graded(Source("", 2, "", "", ""), tag, label, shares, shares, 0.98) for label, shares in rows]
    assert [suspect.label for suspect in _suspects(answers)] == accused
