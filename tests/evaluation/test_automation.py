from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

from nimble_worker.core.answers import answer_job
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import Job
from nimble_worker.evaluation import wording
from nimble_worker.evaluation.automation import _Ranking, automation_of, target_from
from tests.evaluation.rig import drawn, question_of, run_of

# Ties, neighbours that differ in their last bits, and confidences that round to 1.
LEADS = some.sampled_from([0.0, 0.5, 2.0, 2.0 + 1e-15, 2.0 + 1e-9, 3.0, 20.0, 36.0, 37.0, 800.0])


@given(
    some.sampled_from([("noul", 2), ("choice", 3), ("score", 4)]),
    some.lists(some.tuples(LEADS | some.floats(0, 40), some.integers(0, 5)), min_size=10, max_size=40),
)
def test_a_pasted_threshold_automates_exactly_what_was_printed_and_none_would_do_more(shape, rows):
    question = question_of(*shape)
    logits = [[lead] + [0.0] * (shape[1] - 1) for lead, _ in rows]
    answers = run_of(question, logits, [int(wrong == 5) for _, wrong in rows]).answers
    found = automation_of(answers, 0.8)

    for cut in filter(None, (found.best, found.safe, *found.curve[:3])):
        pasted = Job("text", (replace(question, threshold=float(wording.threshold(cut))),))
        passed = [not answer_job(pasted, [row], Calibration())["q"].review for row in logits]
        assert sum(passed) == cut.automated
        assert (
            np.mean([a.right for a, through in zip(answers, passed, strict=True) if through]) == cut.accuracy
        )

    above = [[other.right for other in answers if other.confidence >= a.confidence] for a in answers]
    most = max((len(each) for each in above if len(each) >= 10 and np.mean(each) >= 0.8), default=None)
    assert (found.best and found.best.automated) == most


def test_the_safe_threshold_keeps_its_promise_where_the_best_does_not():
    # An answer of confidence c is right with the probability 0.7 + 0.3 c, so from 1/3 up 90% are.
    random, safe, best = np.random.default_rng(0), [], []
    for _ in range(400):
        confidences = random.random(1000)
        ranking = _Ranking(confidences, random.random(1000) < 0.7 + 0.3 * confidences)
        safe.append(ranking.safe(0.9, ranking) or 1.0)
        best.append(ranking.best(0.9))
    assert np.mean(np.array(safe) < 1 / 3) <= 0.05
    assert np.mean(np.array(best) < 1 / 3) > 0.4
    assert np.median(safe) < 0.7


@pytest.mark.parametrize(("distinct", "is_safe"), [(58, False), (59, True)])
def test_being_sure_of_95_percent_takes_59_right_answers_and_copies_do_not_count(distinct, is_safe):
    texts = [f"text {number % distinct}" for number in range(300)]
    run = run_of(question_of("noul"), [[0, 3]] * 300, [1] * 300, texts)
    assert (automation_of(run.answers, 0.95).safe is not None) == is_safe


def test_the_held_out_figure_is_below_the_flattering_one():
    found = [
        automation_of(run_of(question_of("choice", 4), *drawn(100, 4, seed)).answers, 0.85)
        for seed in range(25)
    ]
    found = [each for each in found if each.best and each.held_out.automated]
    assert min(each.best.accuracy for each in found) >= 0.85
    assert np.mean([each.held_out.accuracy for each in found]) < 0.85


def test_the_sets_own_threshold_is_reported():
    run = run_of(question_of("noul", threshold=0.5), [[0, 3], [0, 3], [3, 0], [0, 0.1]], [1, 0, 0, 1])
    current = automation_of(run.answers, 0.9).current
    assert (current.threshold, current.coverage, current.accuracy) == (0.5, 0.75, pytest.approx(2 / 3))


def test_a_target_is_a_share_or_a_percentage():
    assert [target_from(text) for text in ("0.95", "95", "95%", " 99.9 %")] == [0.95, 0.95, 0.95, 0.999]
    for text in ("1", "100%", "0", "-3", "nan", "high", ""):
        with pytest.raises(SettingsError, match="--target-accuracy"):
            target_from(text)
