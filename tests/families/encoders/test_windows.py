"""How a job's text becomes an encoder's sequences."""

import numpy as np
import pytest

from nimble_worker.core.errors import PromptTooLongError
from nimble_worker.core.job import Job
from nimble_worker.prompts.windows import MAX_TEXT_TOKENS
from tests.families.encoders.rig import answer, layout_of, opened, outputs, windows
from tests.tiny_encoders import LABELS, PIECES, WINDOW, WORDPIECE_CONTROLS, add_sentence_files, write_encoder

IDS = {piece: number for number, piece in enumerate([*WORDPIECE_CONTROLS, *PIECES])}
ROOM = WINDOW - 2
HALVES = ["card late " * 20, "refund my parcel please " * 10]


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    return layout_of(write_encoder(tmp_path_factory.mktemp("bert")))


@pytest.mark.parametrize(
    ("count", "sizes"), [(0, [0]), (ROOM, [ROOM]), (ROOM + 1, [31, 32]), (125, [41, 42, 42])]
)
def test_every_token_is_read_once_in_the_fewest_even_windows(layout, count, sizes):
    words = [PIECES[-1 - index % 7] for index in range(count)]
    found = windows(layout, " ".join(words))
    assert [len(window) - 2 for window in found] == sizes
    assert {(window[0], window[-1]) for window in found} == {(IDS["[CLS]"], IDS["[SEP]"])}
    assert [token for window in found for token in window[1:-1]] == [IDS[word] for word in words]


def test_a_text_over_the_limit_is_refused_and_never_cut(layout):
    fitting = MAX_TEXT_TOKENS // WINDOW * ROOM
    assert layout.plan(Job("a " * fitting, ())).token_count == MAX_TEXT_TOKENS
    with pytest.raises(PromptTooLongError, match=f"state: .* the limit is {MAX_TEXT_TOKENS}"):
        layout.plan(Job("a " * (fitting + 1), ()))
    with pytest.raises(PromptTooLongError, match="the limit is 5"):
        layout.plan(Job("a b c d", ()), 5)


def test_each_window_has_the_prompt_and_the_stated_length(tmp_path):
    layout = layout_of(add_sentence_files(write_encoder(tmp_path), prompt="q: ", max_seq_length=6))
    expected = [f"[CLS] q : {words} [SEP]" for words in ("my card", "never came")]
    assert windows(layout, "my card never came") == [tuple(map(IDS.get, each.split())) for each in expected]


def test_a_long_text_s_embedding_lies_midway_between_its_windows(tmp_path):
    first, second, whole = outputs(write_encoder(tmp_path), [*HALVES, "".join(HALVES)])
    assert whole == pytest.approx((first + second) / np.linalg.norm(first + second), abs=1e-6)


def test_a_choice_averages_the_windows_logits(tmp_path):
    first, second, whole = outputs(write_encoder(tmp_path, labels=LABELS), [*HALVES, "".join(HALVES)])
    assert whole == pytest.approx((first + second) / 2)


def test_a_label_holds_if_any_window_has_it(tmp_path):
    with opened(write_encoder(tmp_path, labels=LABELS, problem_type="multi_label_classification")) as model:
        found = [answer(model, text).answers for text in (*HALVES, "".join(HALVES))]
    first, second, whole = ([each[label].noul for label in LABELS] for each in found)
    assert whole == list(map(max, first, second))


def test_an_object_or_array_is_read_as_prose(layout):
    state = {"subject": "My card", "lines": ["never came", 2], "paid": True}
    assert windows(layout, state) == windows(layout, "subject: My card; lines: (never came, 2); paid: true")


def test_a_text_that_is_much_unknown_gets_a_warning(layout):
    assert layout.plan(Job("My card never came, and it is a week late \N{SNOWMAN}", ())).warnings == ()
    (warning,) = layout.plan(Job("card 我的卡呢", ())).warnings
    assert warning == "state: 50% of the characters are unknown to this model"
    (warning,) = layout.plan(Job("my " + "card" * 30, ())).warnings
    assert warning == "state: 1 of the 2 tokens are unknown to this model"
