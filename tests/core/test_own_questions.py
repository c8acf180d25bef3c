import math
from dataclasses import replace

import pytest

from nimble_worker.core.answers import answer_job
from nimble_worker.core.calibration import Adjustment, Calibration, set_digest
from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.job import Option, Question, job_from, questions_from
from nimble_worker.core.own_questions import with_own_questions

TEAM = {"type": "choice", "criteria": ["billing", "sales"]}
OWN = questions_from(
    {
        "team": TEAM | {"threshold": 0.9},
        "spam": {"type": "noul"},
        "heat": {"type": "score", "criteria": ["low", "high"]},
    }
)


def asking(own=OWN, **fields):
    return with_own_questions(job_from({"state": "a", **fields}), own)


def test_a_job_without_questions_asks_the_models_own_and_is_refused_if_it_has_none():
    assert asking().questions == asking(questions=None).questions == OWN
    with pytest.raises(InvalidJobError, match=r"^questions: is missing.*none of its own"):
        asking(())


def test_a_named_question_is_the_models_whatever_its_wording_and_order():
    team = {"type": "choice", "instructions": "Who?", "criteria": {"sales": "Quotes", "billing": None}}
    assert asking(questions={"spam": {"type": "noul"}, "team": team}).questions == (OWN[1], OWN[0])


@pytest.mark.parametrize(
    ("name", "body", "difference"),
    [
        ("teams", TEAM, "is not one of this model's questions"),
        ("spam", TEAM, "is a choice, and this model's is a noul"),
        ("team", TEAM | {"criteria": ["billing"]}, 'lacks options that this model has ("sales")'),
        (
            "team",
            TEAM | {"criteria": ["Billing", "sales"]},
            'lacks ("Billing"; its own are "billing", "sales")',
        ),
        ("heat", {"type": "score", "criteria": ["high", "low"]}, 'which are "low", "high"'),
    ],
)
def test_a_refusal_says_what_differs_and_names_the_models_questions(name, body, difference):
    with pytest.raises(InvalidJobError) as refused:
        asking(questions={name: body})
    assert refused.value.field == f"questions.{name}"
    assert str(refused.value).endswith(
        f'{difference}; it answers only "team", "spam", "heat", so leave questions out'
    )


def test_a_refusal_stays_short_and_printable_with_a_thousand_labels():
    options = tuple(Option(f"\x1b{number}" + "x" * 500, None) for number in range(1000))
    with pytest.raises(InvalidJobError, match="and 992 more") as refused:
        asking([Question("team", "choice", None, options)], questions={"team": TEAM})
    assert len(str(refused.value)) < 700
    assert str(refused.value).isprintable()


@pytest.mark.parametrize(
    ("fields", "is_unfamiliar", "reviews"),
    [
        ({}, None, [True, None, None]),
        ({"threshold": 0.4}, None, [False, False, False]),
        ({"threshold": 0.4, "questions": {"team": TEAM}}, None, [False]),
        ({"questions": {"team": TEAM}}, None, [True]),
        ({}, False, [True, False, False]),
        ({"threshold": 0.4}, True, [True, True, True]),
    ],
)
def test_a_jobs_threshold_outranks_the_models_and_an_unfamiliar_input_both(fields, is_unfamiliar, reviews):
    job = asking(**fields)
    # A quarter against three quarters is a confidence of 0.5, in each type.
    answers = answer_job(job, [[0, math.log(3)]] * len(job.questions), Calibration(), is_unfamiliar)
    assert [answer.review for answer in answers.values()] == reviews


def test_a_threshold_travels_with_a_job_that_has_no_questions():
    job = job_from({"state": "a"}).with_threshold(0.25).with_threshold(0.5)
    assert job_from(job.to_document()).threshold == 0.25


def test_a_calibration_holds_for_any_of_the_models_own_questions():
    fitted = Calibration(question_sets={set_digest(OWN): {"spam": Adjustment(2.0)}})
    assert replace(fitted, reads="no question").probabilities(OWN[1:2], [[0, math.log(9)]]) == [
        pytest.approx([0.25, 0.75])
    ]
