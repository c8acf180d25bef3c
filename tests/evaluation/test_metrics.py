"""The references are scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from nimble_worker.evaluation.evaluation import evaluate
from nimble_worker.evaluation.metrics import binomial_tail, figures_of, wilson_interval
from tests.evaluation.rig import drawn, question_of, run_of


@pytest.mark.parametrize(
    ("kind", "options", "rows"), [("noul", 2, 150), ("choice", 2, 50), ("choice", 40, 30), ("score", 5, 150)]
)
def test_the_figures_are_scikit_learns(kind, options, rows):
    logits, labels = drawn(rows, options, seed=1)
    question, places = question_of(kind, options), list(range(options))
    found = evaluate(run_of(question, 2 * logits, labels), 0.9).questions["q"]
    shares = special.softmax(2 * logits, axis=1)
    decisions = shares.argmax(axis=1)

    assert found.accuracy == pytest.approx(reference.accuracy_score(labels, decisions))
    assert found.macro_f1 == pytest.approx(reference.f1_score(labels, decisions, average="macro"))
    assert found.log_loss == pytest.approx(reference.log_loss(labels, shares, labels=places))
    assert found.brier_score == pytest.approx(reference.brier_score_loss(labels, shares, labels=places))
    error = reference.mean_absolute_error(labels, shares @ places)
    assert found.mean_absolute_error == (pytest.approx(error) if kind == "score" else None)
    keys = [option.key for option in question.options]
    matrix = [[found.confusion.counts.get(label, {}).get(key, 0) for key in keys] for label in keys]
    assert matrix == reference.confusion_matrix(labels, decisions, labels=places).tolist()

    accuracies, probabilities = calibration_curve(decisions == labels, shares.max(axis=1), n_bins=10)
    assert [each.accuracy for each in found.reliability] == pytest.approx(accuracies)
    assert [each.probability for each in found.reliability] == pytest.approx(probabilities)
    counts = np.histogram(shares.max(axis=1), bins=10, range=(0, 1))[0]
    gaps = np.abs(accuracies - probabilities)
    assert found.calibration_error == pytest.approx(np.average(gaps, weights=counts[counts > 0]))


def test_a_label_that_the_model_ruled_out_has_a_finite_loss():
    found = figures_of(run_of(question_of("noul"), [[0, 900], [0, 1]], [0, 1]).answers)
    assert found.log_loss == pytest.approx(reference.log_loss([0, 1], [1.0, special.expit(1)]))


@pytest.mark.parametrize(("right", "count"), [(0, 1), (1, 1), (7, 9), (200, 200), (9_500, 10_000)])
def test_the_interval_and_the_tail_are_scipys(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right, count) == pytest.approx(tuple(expected))
    assert binomial_tail(count - right, count, 0.06) == pytest.approx(
        stats.binom.cdf(count - right, count, 0.06)
    )


def test_the_error_by_chance_is_what_a_calibrated_model_shows():
    runs = [figures_of(run_of(question_of("choice", 4), *drawn(100, 4, seed)).answers) for seed in range(30)]
    shown = np.mean([found.calibration_error for found in runs])
    assert np.mean([found.calibration_noise for found in runs]) == pytest.approx(shown, rel=0.15)


def test_a_comparison_lists_the_flips_and_tests_the_difference():
    question, (logits, labels) = question_of("choice", 3), drawn(120, 3, seed=2)
    worse = logits + drawn(120, 3, seed=3)[0]
    found = evaluate(run_of(question, logits, labels), 0.9, run_of(question, worse, labels)).against
    ours, theirs = logits.argmax(axis=1), worse.argmax(axis=1)
    assert sorted(flip.row - 1 for flip in found.flips) == np.flatnonzero(ours != theirs).tolist()
    fixed, broken = (
        ((theirs == labels) & (ours != labels)).sum(),
        ((ours == labels) & (theirs != labels)).sum(),
    )
    assert (found.fixed, found.broken) == (fixed, broken)
    assert found.p_value == pytest.approx(stats.binomtest(fixed, fixed + broken).pvalue)
    assert found.other.accuracy == pytest.approx(reference.accuracy_score(labels, theirs))


def test_each_labels_precision_and_recall_are_scikit_learns():
    logits, labels = drawn(40, 20, seed=2)
    found = evaluate(run_of(question_of("choice", 20), logits, labels), 0.9).questions["q"].labels
    decisions = logits.argmax(axis=1)
    expected = reference.precision_recall_fscore_support(labels, decisions, zero_division=np.nan)
    assert list(found) == [f"option {index}" for index in sorted({*labels, *decisions})]
    rows = np.array([[each.precision, each.recall, each.f1, each.rows] for each in found.values()], float)
    assert np.isnan(rows[:, :2]).any(axis=0).all()
    np.testing.assert_allclose(rows.T, expected)
