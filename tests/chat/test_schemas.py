import enum
import random
from typing import Literal

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, Field

from nimble_worker.chat.conversations import chat_job_from
from nimble_worker.chat.schemas import schema_questions
from nimble_worker.core.answers import answer_job
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.job import Job, job_from
from nimble_worker.core.result import Result


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Aspect(BaseModel):
    mood: Mood = Field(description="How was it?")


class Review(BaseModel):
    version: Literal[2]
    is_spam: bool
    stars: int = Field(gt=0, le=5)
    food: Aspect
    service: Aspect | None
    overall: Mood | None
    topics: list[Literal["price", "parking"]]


def filled(form, logit):
    job = Job("text", form.questions)
    assert job_from(job.to_document()) == job  # a fleet gets it as a document
    logits = [[logit(position) for position in range(len(question.options))] for question in job.questions]
    return form.filled(Result.model_construct(answers=answer_job(job, logits, Calibration())))


def holding(schema, **beside):
    return {"type": "object", "properties": {"it": schema}, **beside}


@pytest.mark.parametrize("schema", [Review.model_json_schema(), to_strict_json_schema(Review)])
def test_a_pydantic_model_is_filled_in_with_the_likeliest_options(schema):
    form = schema_questions(schema)
    assert filled(form, lambda position: position) == {
        "version": 2, "is_spam": True, "stars": 5, "food": {"mood": "bad"}, "service": {"mood": "bad"},
        "overall": None, "topics": ["price", "parking"],
    }  # fmt: skip
    assert filled(form, lambda position: -position) == {
        "version": 2, "is_spam": False, "stars": 1, "food": {"mood": "good"}, "service": {"mood": "good"},
        "overall": "good", "topics": [],
    }  # fmt: skip
    asked = {question.id: question.instructions for question in form.questions}
    assert (asked["is_spam"], asked["food.mood"]) == ("Is this spam?", "About food: How was it?")


def test_described_constants_describe_their_options():
    (question,) = schema_questions(
        {"oneOf": [{"const": "a", "description": "First"}, {"const": "b"}]}
    ).questions
    assert [(option.key, option.description) for option in question.options] == [("a", "First"), ("b", None)]


def test_properties_whose_paths_read_alike_keep_their_own_answers():
    form = schema_questions(
        {"properties": {"it.it": {"enum": ["a", "b"]}, "it": holding({"enum": ["c", "d"]})}}
    )
    assert filled(form, lambda position: position) == {"it.it": "b", "it": {"it": "d"}}


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        ({"type": "string"}, "needs free text"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "needs free text"),
        ({"type": "array", "items": {"type": "string"}}, "needs free text"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "free number"),
        ({"type": "integer", "minimum": 0}, "without a minimum and a maximum"),
        ({"type": "integer", "minimum": 0, "maximum": 10**30}, "more than 255"),
        ({"enum": []}, "allows 0 values"),
        ({"enum": ["a", "b"], "pattern": "a"}, "uses pattern"),
        ({"type": "object"}, "without properties"),
        ({"$ref": "other.json"}, "outside this schema"),
        ({"$ref": "#/$defs/gone"}, "points to nothing"),
        ({"$ref": "#/properties/it"}, "refers to itself"),
        ({"$ref": "#"}, "refers to itself"),
    ],
)
def test_what_cannot_be_chosen_is_refused_by_its_property(schema, says):
    with pytest.raises(InvalidJobError, match=rf"^schema\.it.*{says}"):
        schema_questions(holding(schema))


@pytest.mark.parametrize(
    ("leaf", "grow"),
    [
        ({"type": "boolean"}, lambda inner: {"properties": {"a": inner, "b": inner}}),
        ({"const": 1}, lambda inner: {"properties": {"a": inner, "b": inner}}),
        ({"const": 1}, lambda inner: {"anyOf": [inner] * 8}),
        (
            {"type": "boolean", "description": "x" * 2**20},
            lambda inner: {"properties": dict.fromkeys("ab", inner)},
        ),
    ],
)
def test_references_that_multiply_meet_a_limit(leaf, grow):
    levels = {str(level + 1): grow({"$ref": f"#/$defs/{level}"}) for level in range(15)}
    with pytest.raises(InvalidJobError, match="past the limit"):
        schema_questions({"$ref": "#/$defs/15", "$defs": {"0": leaf, **levels}})


small = st.integers(-3, 6)
scalars = st.sampled_from([None, True, False, 0, 1, 2, 1.0, 2.5, "1", "", " ", "yes", "a", "not mentioned"])
types = st.sampled_from(["string", "integer", "number", "boolean", "null"])
limits = {
    "type": types | st.lists(types, min_size=1, unique=True),
    "exclusiveMinimum": small,
    "const": scalars,
}
leaves = (
    st.just({"type": "boolean"})
    | st.fixed_dictionaries({"enum": st.lists(scalars, min_size=2)})
    | st.fixed_dictionaries({"enum": st.lists(scalars, min_size=2)}, optional=limits)
    | st.fixed_dictionaries(
        {"type": st.just("integer"), "minimum": small, "exclusiveMaximum": small},
        optional={"multipleOf": st.integers(1, 3)},
    )
)
schemas = st.recursive(
    leaves,
    lambda inner: (
        st.fixed_dictionaries({"properties": st.dictionaries(st.text("a. ", max_size=2), inner, min_size=1)})
        | st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(inner, min_size=1), min_size=1
        )
        | st.fixed_dictionaries(
            {"items": inner, "uniqueItems": st.just(True)},
            optional={"minItems": st.integers(0, 3), "maxItems": st.integers(0, 3)},
        )
    ),
    max_leaves=4,
)


def test_whatever_is_accepted_is_filled_in_validly():
    accepted = []

    @settings(max_examples=400)
    @given(schemas, st.integers(0, 9))
    def check(schema, seed):
        try:
            form = schema_questions(schema)
        except InvalidJobError:
            return
        accepted.append(schema)
        chance = random.Random(seed)
        jsonschema_rs.validate(schema, filled(form, lambda _: chance.random()))

    check()
    assert len(accepted) > 50


def test_the_default_model_fills_in_a_plain_pydantic_model_sensibly(real_model):
    class Ticket(BaseModel):
        category: Literal["billing", "technical", "sales"]
        wants_refund: bool

    def decide(text):
        exchange = chat_job_from(
            [{"role": "user", "content": text}], schema=schema_questions(Ticket.model_json_schema())
        )
        return Ticket.model_validate_json(exchange.reply(real_model().submit(exchange.job).result()))

    assert decide("My Visa was charged twice! Give me my money back.") == Ticket(
        category="billing", wants_refund=True
    )
    assert decide("The app crashes when I open settings.") == Ticket(category="technical", wants_refund=False)


@pytest.mark.parametrize(
    "target",
    [
        {"const": 0, "enum": list(range(2000))},
        {"const": 0, "description": "long " * 100_000},
        {"const": "long " * 100_000},
    ],
    ids=["values that const rules out", "a description", "a value"],
)
def test_whatever_references_make_it_read_again_counts_toward_the_limit(target):
    def repeated(times):
        return {"$defs": {"a": target}, "anyOf": [{"const": "other"}, *[{"$ref": "#/$defs/a"}] * times]}

    assert len(schema_questions(repeated(2)).questions[0].options) == 2
    with pytest.raises(InvalidJobError, match="limit of 100000 keywords and values"):
        schema_questions(repeated(100))


def test_a_const_picks_from_an_enum_by_jsons_equality():
    schema = {"anyOf": [{"const": 1.0, "enum": [True, "1", 1]}, {"const": "other"}]}
    assert [option.key for option in schema_questions(schema).questions[0].options] == ["1", "other"]
