"""A fine-tuned checkpoint's own labels."""

import math

import pytest

from nimble_worker import ModelError
from tests.families.encoders.rig import REFERENCE, answer, layout_of, opened, outputs
from tests.tiny_encoders import LABELS, TEXTS, write_encoder


def answers(folder, **options):
    with opened(write_encoder(folder, **options)) as pipeline:
        return answer(pipeline, TEXTS[0]).answers


def test_a_classifier_answers_one_choice_over_its_labels(tmp_path):
    weights = [math.exp(logit) for logit in REFERENCE["bert classifier"][0]]
    ((name, found),) = answers(tmp_path, labels=LABELS).items()
    assert (name, found.choice) == ("label", LABELS[weights.index(max(weights))])
    expected = {label: weight / sum(weights) for label, weight in zip(LABELS, weights, strict=True)}
    assert found.probabilities == pytest.approx(expected, abs=1e-5)


def test_a_multi_label_classifier_gives_each_label_its_sigmoid(tmp_path):
    found = answers(tmp_path, labels=LABELS, problem_type="multi_label_classification")
    expected = [1 / (1 + math.exp(-logit)) for logit in REFERENCE["bert classifier"][0]]
    assert {label: found[label].noul for label in found} == pytest.approx(
        dict(zip(LABELS, expected, strict=True)), abs=1e-5
    )


@pytest.mark.parametrize(("label", "name"), [("spam", "spam"), ("LABEL_0", "label")])
def test_a_single_logit_is_a_yes_or_no(tmp_path, label, name):
    assert {key: found.type for key, found in answers(tmp_path, labels=[label]).items()} == {name: "noul"}


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_thousands_of_labels_are_all_answered(tmp_path, problem):
    labels = [f"part {number}" for number in range(3000)]
    found = answers(tmp_path, labels=labels, problem_type=problem)
    assert list(found if problem else found["label"].probabilities) == labels


def test_labels_keep_the_order_of_their_ids_and_those_alike_or_blank_are_told_apart(tmp_path):
    named = {"3": "crane (0)", "0": "crane", "1": "crane", "2": "", "4": 7}
    (question,) = layout_of(write_encoder(tmp_path, labels=range(5), id2label=named)).questions
    assert [option.key for option in question.options] == [
        *("crane (0) (0)", "crane (1)", "(2)", "crane (0) (3)", "7")
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"problem_type": "regression"}, "regression"),
        ({"sbert_ce_default_activation_function": "torch.nn.Identity"}, "reranker"),
        ({"id2label": {"1": "spam"}}, "id2label must number its labels from 0"),
    ],
)
def test_a_head_that_gives_no_labels_is_refused(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        layout_of(write_encoder(tmp_path, labels=["score"], **changes))


def test_a_classifier_s_body_gives_embeddings_under_that_layout(tmp_path):
    folder = write_encoder(tmp_path, labels=["score"], problem_type="regression")
    assert abs(outputs(folder, layout="embedding") - REFERENCE["bert"]).max() < 2e-5
