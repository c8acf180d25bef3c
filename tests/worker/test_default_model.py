"""The default model's answers, on labelled public data and on plain cases for the built-in sets."""

import json

import numpy as np
import pytest

from nimble_worker.batch.scoring import open_scorer
from nimble_worker.core.settings import Settings
from nimble_worker.evaluation.calibrating import calibrate
from nimble_worker.evaluation.reading import DatasetOptions, read_labelled
from nimble_worker.evaluation.runs import run_rows
from tests.rigs.fakes import Borrowed
from tests.support import decision, logits_of


def test_accuracy_and_held_out_calibration_on_data_that_people_labelled(real_model, shared, monkeypatch):
    samples = {"intent8": 0.93, "yesno": 0.77, "sentiment": 0.62, "rating5": 0.50}
    least = {str(shared / "eval" / f"{name}.jsonl"): share for name, share in samples.items()}
    model = Borrowed(real_model()._pipeline)
    monkeypatch.setattr("nimble_worker.worker.pipeline.Pipeline", lambda *_, **__: model)
    with open_scorer(Settings()) as scorer:
        _, report = calibrate(run_rows(read_labelled(list(least), DatasetOptions()), scorer))
    assert report.before.answers == 801
    assert [file for file in least if report.files[file].before.accuracy < least[file]] == []
    assert report.after.calibration_error <= 0.08 < report.before.calibration_error


def test_its_probabilities_stay_close_to_those_of_fp32(real_model, shared):
    """A mean, since which near ties flip differs between kinds of CPU."""
    models, gaps = (real_model(), real_model(precision="fp32")), []
    assert [model.fingerprint.precision for model in models] == ["w8a8", "fp32"]
    for name in ("yesno", "sentiment", "rating5"):
        for line in (shared / "eval" / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()[:24]:
            logits = np.array(
                [row for model in models for row in logits_of(model, json.loads(line)).values()]
            )
            ours, exact = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
            gaps.append(np.abs(ours - exact).max())
    assert np.mean(gaps) < 0.012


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
    exact = real_model(precision="fp32").classify(text, questions).answers
    assert {key: decision(exact[key]) for key in expected} == expected
    # The recipe is spam at 0.49 in fp32. w8a8 may fall on either side of such a tie, but not far from it.
    answers = real_model().classify(text, questions).answers
    for key in expected:
        if exact[key].type == "noul" and abs(exact[key].noul - 0.5) < 0.02:
            assert answers[key].noul == pytest.approx(exact[key].noul, abs=0.05)
        else:
            assert decision(answers[key]) == expected[key], key
