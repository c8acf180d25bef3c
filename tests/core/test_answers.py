"""The figures are the worked example of TypeSafe's System One API."""

import math

import pytest

from nimble_worker.core.answers import answer_job
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import ScoringError
from nimble_worker.core.job import job_from

PLAIN = Calibration()


def answer(question, row, calibration=PLAIN, **job):
    parsed = job_from({"state": "text", "questions": {"q": question}, **job})
    return answer_job(parsed, [row], calibration)["q"].model_dump()


def logs(*shares):
    return [math.log(share) + 500 for share in shares]


def test_a_noul_is_the_probability_of_true_and_nothing_else():
    assert answer({"type": "noul"}, logs(0.03, 0.97)) == {"type": "noul", "noul": pytest.approx(0.97)}


def test_a_choice_has_its_label_confidence_and_probabilities():
    assert answer({"type": "choice", "criteria": ["mobile", "sales"]}, logs(0.9, 0.1)) == {
        "type": "choice",
        "choice": "mobile",
        "confidence": pytest.approx(0.8),
        "probabilities": pytest.approx({"mobile": 0.9, "sales": 0.1}),
    }


def test_a_score_is_the_expected_level_and_its_legend_is_as_sent():
    assert answer({"type": "score", "criteria": ["Later", {"within": 2}, "Now"]}, logs(0.1, 0.2, 0.7)) == {
        "type": "score",
        "score": pytest.approx(1.6),
        "confidence": pytest.approx(0.4),
        "legend": {"0": "Later", "1": {"within": 2}, "2": "Now"},
        "probabilities": pytest.approx({"0": 0.1, "1": 0.2, "2": 0.7}),
    }


@pytest.mark.parametrize("kind", ["choice", "score"])
def test_a_single_option_is_certain(kind):
    assert answer({"type": kind, "criteria": ["only"]}, [-3.0])["confidence"] == 1


def test_the_first_option_wins_a_tie():
    tied = answer({"type": "choice", "criteria": ["b", "a"]}, [1.0, 1.0])
    assert (tied["choice"], tied["confidence"]) == ("b", 0)


def test_the_temperature_softens_probabilities_and_leaves_the_logits_raw():
    softened = answer({"type": "noul"}, [0.0, math.log(9)], Calibration.uniform(2.0), logits=True)
    assert softened["noul"] == pytest.approx(0.75)
    assert softened["logits"] == {"false": 0.0, "true": math.log(9)}


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_logit_that_is_not_finite_fails_the_job(bad):
    with pytest.raises(ScoringError, match="question 1") as raised:
        answer({"type": "noul"}, [0.0, bad])
    assert raised.value.retryable
