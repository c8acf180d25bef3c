import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from nimble_worker.core import job_schema
from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.job import Truncation, job_from, parse_job

NOUL = '{"q": {"type": "noul", "instructions": "So?"}}'


def with_state(state):
    return f'{{"state": {state}, "questions": {NOUL}}}'


def with_question(**question):
    return json.dumps({"state": "text", "questions": {"q": question}})


@pytest.mark.parametrize(
    ("text", "field", "cause"),
    [
        ('{"state": "a",\n "questions": }', "job", "line 2, column 15"),
        (b'{"state": "\xff"}', "job", "not UTF-8 at byte 11"),
        ("[]", "job", "not an array"),
        ('{"state": "a", "state": "b"}', "state", "duplicate key"),
        (with_state('{"a": [{"b": 1, "b": 2}]}'), "state.a[0].b", "duplicate key"),
        (with_state('{"n": NaN}'), "state.n", "finite"),
        (with_state("[-Infinity]"), "state[0]", "finite"),
        (with_state("[1e999]"), "state[0]", "finite"),
        (with_state(f"[{'1' * 5000}]"), "job", "too many digits"),
        (with_state('"ab\\ud800"'), "state", "lone surrogate at character 2"),
        (with_state('{"\\udc00": 1}'), "state", "lone surrogate"),
        (with_state('" \\n\\u00a0"'), "state", "blank"),
        (with_state("7"), "state", "not a number"),
        (with_state("null"), "state", "missing"),
        (with_state("[" * 70 + "]" * 70), "state[0][0]", "limit of 64"),
        (with_state(f"[{'0,' * 200_000}0]"), "job", "limit of 200000 JSON values"),
        (with_state("[" * 100_000), "job", "limit of 64"),
        (with_state(f'"{"a" * 2**23}"'), "job", "the limit is 8388608"),
        ('{"state": "a", "question": {"q": {"type": "noul"}}}', "question", "did you mean questions"),
        ('{"state": "a", "questions": {}}', "questions", "1 to 1024"),
        ('{"state": "a", "questions": {" ": {"type": "noul"}}}', 'questions[" "]', "blank id"),
        ('{"state": "a", "questions": {"a\\nb": 3}}', 'questions["a\\nb"]', "not a number"),
        (f'{{"state": "a", "model": 3, "questions": {NOUL}}}', "model", "a string"),
        (f'{{"state": "a", "logits": "yes", "questions": {NOUL}}}', "logits", "true or false"),
        (with_question(type=["noul"]), "questions.q.type", '"noul", "choice" or "score"'),
        (with_question(type="noul", instructions=" "), "questions.q.instructions", "blank"),
        (with_question(type="noul", criteria={"yes": "y"}), "questions.q.criteria.yes", '"true" and "false"'),
        (
            with_question(type="noul", instruction="So?"),
            "questions.q.instruction",
            "did you mean instructions",
        ),
        (with_question(type="noul", Question="So?"), "questions.q.Question", "did you mean instructions"),
        (
            with_question(type="choice", criteria=["a", "b", "a"]),
            "questions.q.criteria[2]",
            "repeats the label 'a'",
        ),
        ('{"state": "a", "truncation": true}', "truncation", "not a boolean"),
        ('{"state": "a", "truncation": {"side": "top"}}', "truncation.side", '"left" or "right"'),
        ('{"state": "a", "truncation": {"tokens": 0}}', "truncation.tokens", "greater than or equal to 1"),
        ('{"state": "a", "truncation": {"tokens": "9"}}', "truncation.tokens", "integer"),
        (with_question(type="choice", options=["a"]), "questions.q.options", "did you mean criteria"),
        (with_question(type="choice"), "questions.q.criteria", "missing"),
        (with_question(type="choice", criteria={}), "questions.q.criteria", "0 options"),
        (with_question(type="choice", criteria=[1]), "questions.q.criteria[0]", "a string"),
        (with_question(type="choice", criteria={"a": 1}), "questions.q.criteria.a", "not a number"),
        (
            with_question(type="score", criteria=["x"] * 256),
            "questions.q.criteria",
            "256 options; a score takes 1 to 255",
        ),
        (with_question(type="score", criteria=["x", None]), "questions.q.criteria[1]", "null"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_job_is_refused_with_its_field_and_cause(text, field, cause):
    with pytest.raises(InvalidJobError) as refusal:
        parse_job(text)
    error = refusal.value.to_document()["error"]
    assert (error["field"], error["retryable"]) == (field, False)
    assert error["message"].startswith(field)
    assert cause in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"images": [1, 2]},
        {"assets": {"a": 1, "b": 2}},
        {"questions": {"a": 1, "b": 2}},
        {"questions": {"q": {"type": "noul", "criteria": {"a": None, "b": None}}}},
        {"questions": {"q": {"type": "choice", "criteria": [1, 2]}}},
    ],
)
def test_checking_a_collection_of_any_length_stops_at_its_first_fault(fields):
    with pytest.raises(ValidationError, match=r"^1 validation error"):
        job_schema.Job.model_validate(json.loads(with_state('"a"')) | fields)


def test_punctuation_inside_a_text_is_not_counted_as_values():
    text = '\\",[{' * 100_000
    assert parse_job(with_state(json.dumps(text))).state == text


def test_python_values_are_held_to_the_rules_of_json():
    looped = []
    looped.append(looped)
    for state, cause in (
        ({1: "a"}, "keys must be strings"),
        ({"a": {1}}, "type set"),
        (looped, "nested deeper"),
    ):
        with pytest.raises(InvalidJobError, match=cause):
            job_from({"state": state, "questions": json.loads(NOUL)})


def test_a_job_is_unmoved_by_later_changes_to_its_document():
    state = {"note": ["first"]}
    job = job_from({"state": state, "questions": json.loads(NOUL)})
    state["note"].append("second")
    assert job.state == {"note": ["first"]}


def test_order_is_kept_and_unknown_fields_are_ignored():
    questions = {"z": {"type": "choice", "criteria": ["10", "2", "b"], "x": 1}, "a": {"type": "noul"}}
    job = job_from({"state": {}, "questions": questions, "trace": 1})
    assert [(q.id, [o.key for o in q.options]) for q in job.questions] == [
        ("z", ["10", "2", "b"]),
        ("a", ["false", "true"]),
    ]


def test_a_refusal_survives_being_sent_between_processes():
    assert str(pickle.loads(pickle.dumps(InvalidJobError(("state", 0), "is blank")))) == "state[0]: is blank"


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=3) | st.sampled_from(["true", "false"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@given(values, st.sampled_from(["noul", "choice", "score"]), values)
def test_any_document_is_refused_cleanly_or_survives_a_round_trip(instructions, kind, criteria):
    try:
        job = parse_job(with_question(type=kind, instructions=instructions, criteria=criteria))
    except InvalidJobError as error:
        refused = error.field
    else:
        refused = "questions.q"
        assert parse_job(json.dumps(job.to_document())) == job
    assert refused.startswith("questions.q")


@pytest.mark.parametrize(
    ("given", "truncation"),
    [(None, None), ({}, Truncation("right", None)), ({"side": "left", "tokens": 9}, Truncation("left", 9))],
)
def test_a_truncation_survives_the_jobs_document_and_is_written_only_when_set(given, truncation):
    document = job_from({"state": "a", "truncation": given}).to_document()

    assert parse_job(json.dumps(document)).truncation == truncation
    assert ("truncation" in document) == (truncation is not None)
