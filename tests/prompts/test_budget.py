from dataclasses import replace

import pytest

from nimble_worker import Classifier, InvalidJobError
from nimble_worker.core.errors import PromptTooLongError
from nimble_worker.core.job_schema import EXAMPLE_PNG
from nimble_worker.prompts.placeholders import with_images_named
from nimble_worker.worker.canary import CANARY
from tests.families.encoders.rig import opened
from tests.prompts.layouts import NAMES, NOUL, READING_QUESTIONS, job, layout_named
from tests.support import run_command

HUGE = "the parcel never came " * 2**16
STATES = {
    "words": HUGE,
    "no spaces": "a,b." * 2**19,
    "structured": [{"note": f"{number} {HUGE[:2000]}"} for number in range(1000)],
}
QUESTIONS = {
    "instructions": {"q": {"type": "noul", "instructions": HUGE}},
    "id": {HUGE: {"type": "noul"}},
    "label": {"q": {"type": "choice", "criteria": ["a", HUGE]}},
    "descriptions": {"q": {"type": "score", "criteria": [f"{n} {HUGE[:15_000]}" for n in range(100)]}},
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("state", STATES)
def test_a_huge_state_is_refused_from_a_small_part_of_it(name, state):
    layout, tokenizer = layout_named(name)
    with pytest.raises(PromptTooLongError, match=f"^state: .*the limit is {layout.max_prompt_tokens};"):
        layout.plan(job(STATES[state]))
    assert tokenizer.characters < len(HUGE) / 5


@pytest.mark.parametrize("name", READING_QUESTIONS)
@pytest.mark.parametrize("part", QUESTIONS)
def test_a_huge_question_is_refused_from_a_small_part_of_it(name, part):
    layout, tokenizer = layout_named(name)
    with pytest.raises(PromptTooLongError, match=r"^questions.*the limit is \d+"):
        layout.plan(job(questions=QUESTIONS[part]))
    assert tokenizer.characters < len(HUGE) / 5


@pytest.mark.parametrize("name", ["embedding", "entailment"])
@pytest.mark.parametrize("padding", [" ", "\u200b "])
def test_a_long_text_of_few_tokens_is_read_as_if_it_had_no_padding(name, padding):
    layout, _ = layout_named(name)
    padded = (padding * 20_000).join(["the ", "parcel ", "never ", "came "] * 5)
    assert layout.plan(job(padded)) == layout.plan(job("the parcel never came " * 5))


@pytest.mark.parametrize("name", ["embedding", "entailment"])
@pytest.mark.parametrize("form", [str, lambda text: [text]], ids=["text", "structured"])
def test_spaces_that_give_no_tokens_have_a_limit_in_characters(name, form):
    layout, tokenizer = layout_named(name)
    with pytest.raises(PromptTooLongError, match=r"^state: .*the limit is 2097152 characters"):
        layout.plan(job(form("late" + " " * 2**21)))
    assert tokenizer.characters < 100_000


def test_a_text_of_many_pieces_is_accepted_up_to_the_last_token():
    layout, _ = layout_named("embedding")
    # 256 windows, each of 62 words and two control tokens.
    assert layout.plan(job("charged " * 62 * 256)).token_count == 16_384
    with pytest.raises(PromptTooLongError, match="is 16387 tokens long"):
        layout.plan(job("charged " * (62 * 256 + 1)))


@pytest.mark.parametrize(
    ("name", "state", "parts"),
    [("labels", "漢" * 2**20, 1), ("embedding", "a" * 2**21, 1), ("labels", "x", 200)],
    ids=["unigram", "wordpiece", "in many questions"],
)
def test_runs_of_unknown_text_have_a_limit_in_bytes(name, state, parts):
    layout, tokenizer = layout_named(name)
    questions = {f"q{n}": {"type": "noul", "instructions": "漢" * 10_000} for n in range(parts)}
    with pytest.raises(PromptTooLongError, match="no tokens; the limit is 524288 bytes"):
        layout.plan(job(state, questions))
    assert tokenizer.characters < 600_000


@pytest.mark.parametrize("name", NAMES)
def test_the_limit_on_a_job_is_on_the_tokens_that_are_computed(name):
    layout, _ = layout_named(name)
    asked = job("late " * 100, {"a": NOUL, "b": {"type": "choice", "criteria": ["card", "refund"]}})
    tokens = layout.plan(asked).tokens_computed
    assert layout.plan(replace(asked, max_job_tokens=tokens)) == layout.plan(asked)
    with pytest.raises(
        PromptTooLongError, match=f"{tokens} tokens to compute and the limit is {tokens - 1};"
    ):
        layout.plan(replace(asked, max_job_tokens=tokens - 1))


@pytest.mark.parametrize(
    ("name", "state"), [("labels", "a" * 2400), ("entailment", "late " * 9000)], ids=["labels", "entailment"]
)
def test_fifty_questions_on_a_long_text_pass_and_nine_hundred_do_not(name, state):
    layout, _ = layout_named(name)
    short = {"type": "noul", "criteria": {"true": "late"}}
    assert layout.plan(job(state, {f"q{n}": short for n in range(50)})).token_count > 50 * 2400
    with pytest.raises(
        PromptTooLongError, match=f"limit is {128 * layout.max_prompt_tokens};.*max_job_tokens"
    ):
        layout.plan(job(state, {f"q{n}": short for n in range(900)}))


@pytest.mark.parametrize("name", ["labels", "chat"])
def test_questions_that_add_up_are_not_all_tokenized(name):
    layout, tokenizer = layout_named(name)
    questions = {f"q{n}": {"type": "noul", "instructions": HUGE[:2000]} for n in range(1000)}
    with pytest.raises(PromptTooLongError, match="tokens to compute"):
        layout.plan(job(questions=questions))
    assert tokenizer.characters < 600_000


def test_the_setting_holds_for_jobs_but_not_for_the_canary(tiny_t5):
    with (
        Classifier(tiny_t5, max_job_tokens=9) as classifier,
        pytest.raises(InvalidJobError, match="limit is 9;"),
    ):
        classifier.classify("late", {"q": NOUL})
    with opened(tiny_t5, max_job_tokens=9) as pipeline:
        assert len(pipeline.enqueue(pipeline.canary).result().answers) == len(CANARY.questions)


def test_prompt_refuses_what_the_model_would(tiny_t5):
    done = run_command("prompt", "late", "-q", "triage", "--model", tiny_t5, NIMBLE_MAX_JOB_TOKENS="9")
    assert (done.returncode, "the limit is 9;" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("key", "times", "limit"), [("@", 100_001, 100_000), ("@" * 1025, 1, 1024)], ids=["often", "long"]
)
def test_placeholders_have_limits(key, times, limit):
    with pytest.raises(InvalidJobError, match=f"^assets.*the limit is {limit}"):
        with_images_named(job(key * times, assets={key: {"data_base64": EXAMPLE_PNG}}))
