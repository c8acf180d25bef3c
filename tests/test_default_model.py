"""The default model's answers, on labelled public data and on plain cases for the built-in sets."""

import json

import pytest

from tests.support import decision


@pytest.mark.parametrize(
    ("sample", "least"), [("intent8", 0.93), ("yesno", 0.77), ("sentiment", 0.62), ("rating5", 0.50)]
)
def test_accuracy_on_data_that_people_labelled(real_model, shared, sample, least):
    rows = [json.loads(line) for line in (shared / "eval" / f"{sample}.jsonl").read_bytes().splitlines()]
    futures = [real_model().submit(row) for row in rows]
    right = [
        decision(future.result().answers[key]) == label
        for row, future in zip(rows, futures, strict=True)
        for key, label in row["labels"].items()
    ]
    assert len(right) >= 200
    assert sum(right) / len(right) >= least


# These texts and their expected answers are model-written.
@pytest.mark.parametrize(
    ("questions", "text", "expected"),
    [
        (
            "triage",
            "I was charged twice for March. Please refund the second payment.",
            {"team": "billing", "refund": True, "urgent": False},
        ),
        (
            "triage",
            "Production is down. Every request fails and we are losing orders.",
            {"team": "technical", "refund": False, "urgent": True},
        ),
        (
            "triage",
            "Hello! Is there a discount on 50 seats? No rush.",
            {"team": "sales", "urgent": False, "mood": 0},
        ),
        (
            "moderation",
            "Thanks for sharing, this recipe worked well for me.",
            {"abusive": False, "threat": False, "spam": False},
        ),
        (
            "moderation",
            "You are a worthless idiot and everyone here hates you.",
            {"abusive": True, "spam": False},
        ),
        ("moderation", "I know where you live and I am going to hurt you.", {"threat": True}),
        (
            "moderation",
            "Make $5000 a week from home!!! Click the link in my profile and buy now!",
            {"spam": True},
        ),
        ("sentiment", "I love it, the best purchase this year.", {"sentiment": "positive"}),
        ("sentiment", "It broke after two days. Awful.", {"sentiment": "negative"}),
    ],
)
def test_the_built_in_sets_give_sensible_answers(real_model, questions, text, expected):
    answers = real_model().classify(text, questions).answers
    assert {key: decision(answers[key]) for key in expected} == expected
