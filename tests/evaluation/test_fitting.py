from dataclasses import replace

import numpy as np
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression

from nimble_worker.core.calibration import set_digest
from nimble_worker.evaluation import fitting
from nimble_worker.evaluation.calibrating import calibrate
from nimble_worker.evaluation.metrics import figures_of
from nimble_worker.evaluation.scaling import fit_scaling, stacked
from tests.evaluation.rig import drawn, question_of, run_of

CHOICE = question_of("choice", 4)
BIAS = np.array([3.0, 0.0, -1.0, -2.0])


@pytest.mark.parametrize("offsets", [False, True])
def test_with_two_options_the_fit_is_scikit_learns_logistic_regression(offsets):
    logits, labels = drawn(20_000, 2, seed=0)
    logits = 3 * logits + [0, 2]
    found, lead = fit_scaling(logits, labels, offsets=offsets), logits[:, 1:] - logits[:, :1]
    expected = LogisticRegression(C=1e9, fit_intercept=offsets, tol=1e-8).fit(lead, labels)
    assert np.exp(found.log_probabilities(logits)) == pytest.approx(expected.predict_proba(lead), abs=1e-3)


def test_a_known_temperature_and_bias_are_undone_on_new_rows():
    logits, labels = drawn(1500, 4, seed=1)
    calibration, report = calibrate(run_of(CHOICE, 2.5 * logits + BIAS, labels))
    assert calibration.question_sets[set_digest([CHOICE])]["q"].temperature == pytest.approx(2.5, rel=0.1)
    assert (report.gain, report.questions["q"].offsets) == (True, True)
    fresh = drawn(50, 4, seed=2)[0]
    found = [calibration.probabilities([CHOICE], [row])[0] for row in 2.5 * fresh + BIAS]
    assert np.array(found) == pytest.approx(special.softmax(fresh, axis=1), abs=0.08)


def test_a_model_without_bias_seldom_gets_offsets_and_a_calibrated_one_seldom_a_gain():
    reports = [calibrate(run_of(CHOICE, *drawn(60, 4, seed)))[1] for seed in range(12)]
    assert sum(report.questions["q"].offsets for report in reports) <= 1
    assert sum(report.gain for report in reports) <= 1


def test_no_answer_is_held_out_with_knowledge_of_its_label_or_its_copies():
    logits, labels = drawn(40, 4, seed=3)
    texts = [f"{case} {number}" for case in ("text", " TEXT ") for number in range(40)]
    answers = run_of(CHOICE, np.tile(logits + BIAS, (2, 1)), np.tile(labels, 2), texts).answers
    relabelled = [replace(a, label=(a.label + 1) % 4) if a.source.row % 40 == 1 else a for a in answers]
    first, second = fitting.held_out(answers), fitting.held_out(relabelled)
    moved = [(a.probabilities != b.probabilities).any() for a, b in zip(first, second, strict=True)]
    assert (moved[0], moved[40]) == (False, False)
    assert sum(moved) == 64  # every row of the other four folds


def test_the_order_of_the_rows_does_not_matter():
    logits, labels = drawn(80, 4, seed=4)
    answers = run_of(CHOICE, logits + BIAS, labels).answers
    assert fitting.fit(answers) == fitting.fit(answers[::-1])


def test_rows_that_are_all_right_or_all_alike_give_a_finite_fit_without_offsets():
    logits, _ = drawn(40, 4, seed=5)
    right = fitting.fit(run_of(CHOICE, logits, logits.argmax(axis=1)).answers)
    assert 0.05 < right.question_sets[set_digest([CHOICE])]["q"].temperature < 0.5
    alike = fitting.fit(run_of(CHOICE, logits, [2] * 40).answers)
    assert not any(fit.offsets for fitted in alike.question_sets.values() for fit in fitted.values())


def test_a_question_that_the_model_cannot_answer_is_flattened_without_flattening_all_others():
    calibration = fitting.fit(
        run_of(CHOICE, 5 * drawn(300, 4, seed=10)[0], drawn(300, 4, seed=11)[1]).answers
    )
    assert calibration.temperatures == {"choice:3-5": 5}
    assert calibration.question_sets[set_digest([CHOICE])]["q"].temperature > 20


def test_questions_of_different_sizes_share_a_temperature():
    (three, of_three), (five, of_five) = drawn(1500, 3, seed=6), drawn(1500, 5, seed=7)
    logits = stacked([*(4 * three), *(4 * five)])
    found = fit_scaling(logits, np.concatenate([of_three, of_five]), offsets=False)
    assert found.temperature == pytest.approx(4, rel=0.06)


def test_a_question_with_too_few_rows_is_named_and_left_alone():
    logits, labels = drawn(60, 4, seed=8)
    run, few = (
        run_of(CHOICE, 4 * logits, labels),
        run_of(question_of("noul", name="few"), *drawn(9, 2, seed=9)),
    )
    calibration, report = calibrate(replace(run, answers=[*run.answers, *few.answers]))
    assert list(calibration.temperatures) == ["choice:3-5"]
    assert report.before == figures_of(run.answers)
    assert [note for note in report.notes if note.startswith("few: too few rows")]


def test_a_change_in_accuracy_is_never_credited_to_a_temperature():
    samples = (drawn(40, 2, seed) for seed in range(30))
    question, bias = question_of("choice", 2), np.array([0.0, 1.0])
    reports = [calibrate(run_of(question, logits + bias, labels))[1] for logits, labels in samples]
    moved = [r for r in reports if not r.questions["q"].offsets and r.before.accuracy != r.after.accuracy]
    assert moved
    assert all("folds chose offsets" in " ".join(report.notes) for report in moved)
