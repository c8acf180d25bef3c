"""An encoder's tokens are compared with the library's own truncation, which other servers use."""

import json
import random

import pytest
import tokenizers

from nimble_worker import Classifier
from nimble_worker.core.errors import PromptTooLongError
from tests.prompts.layouts import NAMES, NOUL, WINDOW, job, layout_named
from tests.tiny_encoders import wordpiece_tokenizer

WORDS = ["the", "parcel", "never", "came", "refunded", "x" * 99, "y" * 101, "?", " " * 40]
TEXT = " ".join(random.Random(0).choices(WORDS, k=3000))
NUMBERED = " ".join(map(str, range(200_000)))


def cut_by_the_library(side, tokens, *texts):
    library = tokenizers.Tokenizer.from_str(json.dumps(wordpiece_tokenizer())).compile()
    truncation = tokenizers.Truncation(max_length=tokens, direction=side)
    return tuple(library.encode(*texts, truncation=truncation).ids)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(("tokens", "kept"), [(None, WINDOW), (3, 3), (20, 20), (10_000, WINDOW)])
def test_an_encoder_reads_the_one_window_that_the_library_would_keep(side, tokens, kept):
    layout, _ = layout_named("embedding")
    for start in range(0, 5000, 250):
        text = TEXT[start : -1 - start]
        (tree,) = layout.plan(job(text, truncation={"side": side, "tokens": tokens})).trees
        assert tree.prefix == cut_by_the_library(side, kept, text)


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_hypothesis_is_whole_and_the_state_fills_the_rest_of_its_window(side):
    layout, tokenizer = layout_named("entailment")
    sides = {"false": "late", "true": "the parcel never came"}
    plan = layout.plan(job(TEXT, {"q": {"type": "noul", "criteria": sides}}, truncation={"side": side}))
    for tree, hypothesis in zip(plan.trees, map(tokenizer.encode, sides.values()), strict=True):
        assert tree.prefix == cut_by_the_library(side, WINDOW - len(hypothesis) - 1, TEXT)
        assert tree.branches[0][:-1] == hypothesis


@pytest.mark.parametrize("name", ["labels", "nimble", "chat"])
@pytest.mark.parametrize(
    ("side", "kept", "lost"), [("right", "0 1 2 3", "199999"), ("left", "199999", "0 1 2 3")]
)
def test_a_prompt_loses_only_what_does_not_fit_of_its_state(name, side, kept, lost):
    layout, _ = layout_named(name)
    asked = job(
        NUMBERED, {"a": NOUL, "b": NOUL | {"instructions": "Is it very late?"}}, truncation={"side": side}
    )
    _, (text, tokens) = layout.prompts(asked)
    assert (kept in text, lost in text, "Is it very late?" in text) == (True, False, True)
    assert len(tokens) == layout.max_prompt_tokens
    plan = layout.plan(asked, 2000)
    # T5's branches are its replies, and no part of the prompt.
    assert (len(plan.trees[1].prefix) if name == "labels" else plan.longest_row) == 2000


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "state", [NUMBERED, "a" + " " * 2**21, {"log": [NUMBERED]}], ids=["words", "spaces", "object"]
)
def test_cutting_says_so_and_tokenizes_little(name, state):
    layout, tokenizer = layout_named(name)
    plan = layout.plan(job(state if name != "chat" else [state], truncation={}))
    assert plan.warnings[0].startswith("state: its end was cut off")
    assert tokenizer.characters < 400_000


@pytest.mark.parametrize("name", NAMES)
def test_a_state_that_fits_is_not_touched(name):
    layout, _ = layout_named(name)
    assert layout.plan(job("it never came", truncation={"side": "left"})) == layout.plan(job("it never came"))


@pytest.mark.parametrize("name", NAMES)
def test_a_limit_that_leaves_nothing_of_the_state_is_refused(name):
    with pytest.raises(PromptTooLongError, match=r"^truncation: leaves no room.*the limit is 2$"):
        layout_named(name)[0].plan(job(truncation={"tokens": 2}))


def test_the_result_carries_the_warning(tiny_t5):
    with Classifier(tiny_t5) as classifier:
        result = classifier.submit(job(NUMBERED, truncation={"side": "left", "tokens": 120})).result()
    assert result.warnings == ("state: its start was cut off, as asked, to fit 120 tokens",)
