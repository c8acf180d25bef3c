"""The recorded log-odds are transformers'; see scripts/entailment_reference.py."""

import json
import math

import numpy as np
import pytest

from nimble_worker import InvalidJobError, SettingsError
from nimble_worker.core.errors import PromptTooLongError
from nimble_worker.core.job import job_from
from nimble_worker.families.registry import family_from
from tests.families.encoders.rig import answer, layout_of, opened
from tests.tiny_encoders import WINDOW, write_encoder
from tests.tiny_entailment import FIXTURE, HYPOTHESES, JOB, WRITERS

REFERENCE = json.loads(FIXTURE.read_text())
STATEMENT = {"type": "noul", "criteria": {"true": "late"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return WRITERS["bert"](tmp_path_factory.mktemp("nli"))


@pytest.fixture(scope="module")
def layout(folder):
    return layout_of(folder)


def job(state="late", **questions):
    return job_from({"state": state, "questions": questions, "logits": True})


def logits(pipeline, asked):
    return [
        logit for each in pipeline.enqueue(asked).result().answers.values() for logit in each.logits.values()
    ]


@pytest.mark.parametrize("case", WRITERS)
def test_each_option_s_logit_is_the_log_odds_of_its_hypothesis(tmp_path, case):
    with opened(WRITERS[case](tmp_path)) as pipeline:
        assert logits(pipeline, job_from(JOB)) == pytest.approx(REFERENCE[case], abs=2e-5)


@pytest.mark.parametrize(
    ("labels", "changes", "default"),
    [
        (["not_entailment", "entailment"], {}, "entailment"),
        (["Entailment", "Non-Entailment"], {}, "entailment"),
        (["NEUTRAL", "CONTRADICTION", "ENTAILMENT"], {}, "entailment"),
        (["entailment"], {}, "classes"),
        (["negative", "neutral", "positive"], {}, "classes"),
        (["entailment", "neutral", "spam"], {}, "classes"),
        (["contradiction", "neutral"], {}, "classes"),
        (["entailment", "neutral"], {"problem_type": "multi_label_classification"}, "classes"),
        (["entailment", "neutral"], {"architectures": ["BertModel"]}, "embedding"),
    ],
)
def test_it_is_the_default_for_nli_s_labels_and_for_no_others(labels, changes, default):
    config = {"model_type": "bert", "vocab_size": 9, "architectures": ["BertForSequenceClassification"]}
    assert family_from(config | {"id2label": dict(enumerate(labels))} | changes).layouts[0] == default


def test_the_classes_layout_gives_the_raw_labels(folder):
    with opened(folder, layout="classes") as pipeline:
        found = answer(pipeline, "It is late.").answers["label"]
    assert [*found.probabilities] == ["contradiction", "entailment", "neutral"]


def test_another_classifier_is_refused_the_layout(tmp_path):
    with pytest.raises(SettingsError, match="takes the layout classes or embedding, not entailment"):
        layout_of(write_encoder(tmp_path, labels=("good", "bad")), layout="entailment")


def test_the_prompts_show_the_state_and_each_hypothesis(layout):
    prompts = layout.prompts(job_from(JOB))
    assert [line for text, _ in prompts for line in text.splitlines()[1:]] == HYPOTHESES
    assert sum(len(tokens) for _, tokens in prompts) == layout.plan(job_from(JOB)).token_count


def test_a_statement_alone_gives_the_probability_of_its_entailment(layout):
    asked = job(a=STATEMENT, b={"type": "noul", "criteria": {"false": "late"}})
    rows = [[np.log([0.1, 0.8, 0.1])]] * 2
    assert np.allclose(layout.option_logits(asked, rows), [[0, math.log(4)], [math.log(4), 0]])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_logit_that_is_no_number_in_any_window_is_not_hidden(layout, value):
    rows = [[[0.0, 9.0, 0.0]], [[value, 0.0, 0.0]]]
    assert math.isnan(layout.option_logits(job(a=STATEMENT), rows)[0][1])


def test_a_long_state_is_read_whole_and_each_option_takes_its_best_window(folder):
    parts = [f"{word} " * 40 for word in ("late", "parcel", "refund")]
    question = {"type": "noul", "criteria": {"true": "late", "false": "never came"}}
    with opened(folder) as pipeline:
        apart = np.array([logits(pipeline, job(part, a=question)) for part in parts])
        whole = logits(pipeline, job("".join(parts), a=question, b=STATEMENT))
    assert len(set(apart.flat)) == apart.size
    assert whole == [*apart.max(axis=0), 0, apart[:, 1].max()]


def test_a_hypothesis_may_have_all_that_the_state_leaves_of_the_window(layout):
    def asking(words):
        return job("late", a={"type": "noul", "criteria": {"true": "card " * words}})

    assert layout.plan(asking(WINDOW - 4)).longest_row == WINDOW
    with pytest.raises(
        PromptTooLongError, match=rf"questions\.a: .*{WINDOW - 3} tokens.*limit is {WINDOW - 4}"
    ):
        layout.plan(asking(WINDOW - 3))


def test_the_caller_s_limit_holds_for_each_hypothesis_with_the_state(layout):
    asked = job("late " * 20, a=STATEMENT, b=STATEMENT)
    assert layout.plan(asked, 24).token_count == 48
    with pytest.raises(PromptTooLongError, match=r"state: .*24 tokens long and the limit is 23"):
        layout.plan(asked, 23)


def test_options_that_become_the_same_tokens_are_refused(layout):
    with pytest.raises(InvalidJobError, match=r"questions\.a\.criteria: options 1 and 3 become the same"):
        layout.plan(job(a={"type": "choice", "criteria": ["my card", "late", "My_Card"]}))


def test_text_that_the_tokenizer_does_not_know_gets_a_warning(layout):
    asked = job("我的卡", a=STATEMENT, b={"type": "noul", "criteria": {"true": "还没到"}})
    assert [warning.partition(":")[0] for warning in layout.plan(asked).warnings] == ["state", "question 2"]
