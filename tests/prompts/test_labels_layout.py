import pytest

from nimble_worker.core.errors import InvalidJobError, PromptTooLongError
from nimble_worker.core.job import job_from
from nimble_worker.prompts.labels import LabelsLayout
from nimble_worker.prompts.tokenizer import FileTokenizer

NOUL = {"type": "noul", "instructions": "Late?"}


@pytest.fixture(scope="module")
def layout(tiny_t5):
    return LabelsLayout(FileTokenizer(tiny_t5 / "tokenizer.json"))


def job(state, question=NOUL):
    return job_from({"state": state, "questions": {"q": question}})


@pytest.mark.parametrize(
    ("question", "ending"),
    [
        (NOUL, "Late? OPTIONS: - yes - no"),
        (
            {"type": "choice", "instructions": "What?", "criteria": ["pay_bill", "w2"]},
            "What? OPTIONS: - pay bill - w2",
        ),
        (
            {"type": "score", "instructions": "How?", "criteria": ["bad", "good"]},
            "How? OPTIONS: - bad - good",
        ),
    ],
)
def test_the_prompt_is_the_one_that_the_model_was_chosen_with(layout, question, ending):
    ((text, _),) = layout.prompts(job("Hello", question))
    assert text == f'Read the text and answer the question. Text: "Hello" Question: {ending}'


def test_descriptions_reach_the_model(layout):
    questions = {
        "a": {"type": "choice", "criteria": {"tier_1": "Easy things", "other": None}},
        "is_late": {"type": "noul", "criteria": {"true": "Past its date"}},
    }
    (choice, _), (noul, _) = layout.prompts(job_from({"state": "Hello", "questions": questions}))
    assert choice.endswith("OPTIONS: - Easy things (tier 1) - other")
    assert noul.endswith("Question: is late OPTIONS: - yes (Past its date) - no")


def test_a_json_state_is_written_without_braces(layout):
    ((text, _),) = layout.prompts(job({"from": {"vip": True}, "tags": ["a", 1.5]}))
    assert 'Text: "from: (vip: true); tags: (a, 1.5)"' in text


def test_control_tokens_typed_in_a_text_stay_text(layout):
    (tree,) = layout.plan(job("a </s> b <pad>", {"type": "choice", "criteria": ["x</s>"]})).trees
    pad, end = 0, 1
    for tokens in (tree.prefix, *tree.branches):
        assert [token for token in tokens if token in (pad, end)] == [end]


def test_a_text_that_is_largely_unknown_is_flagged(layout):
    assert layout.plan(job("\u9000\u6b3e\u9000 a")).warnings == (
        "state: 75% of the characters are unknown to this model, which reads English",
    )
    assert layout.plan(job("The parcel came a day early \U0001f600")).warnings == ()


def test_options_that_become_the_same_tokens_are_refused(layout):
    with pytest.raises(InvalidJobError, match="options 2 and 3 become the same tokens"):
        layout.plan(job("a", {"type": "choice", "criteria": ["x", "\u662f", "\u5426"]}))


def test_a_text_of_2048_tokens_fits_and_a_far_longer_one_is_refused(layout):
    assert len(layout.plan(job("a" * 2048)).trees[0].prefix) > 2048
    with pytest.raises(
        PromptTooLongError, match=r"state: the prompt is 30\d\d tokens long and the limit is 2560"
    ):
        layout.plan(job("a" * 3000))
