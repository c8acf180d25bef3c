import json
from dataclasses import replace

import PIL
import pytest

from nimble_worker.core.errors import InvalidJobError, ModelError, PromptTooLongError
from nimble_worker.core.images import Image
from nimble_worker.core.job import job_from
from nimble_worker.images import decoding
from nimble_worker.prompts.chat import ChatLayout, Frame
from nimble_worker.prompts.labels import LabelsLayout
from nimble_worker.prompts.nimble import NimbleLayout
from nimble_worker.prompts.tokenizer import FileTokenizer
from tests import tiny_lfm2, tiny_models
from tests.images import cases
from tests.reference_jobs import TICKET

FRAME = Frame("<|startoftext|><|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n")
WIDE, TALL = (cases.file_of(cases.picture(*shape)) for shape in ((60, 20), (20, 90)))


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    return cases.layout_in(cases.write_processor_files(tmp_path_factory.mktemp("lfm2-vl")))


def tokenizer_of(spec, folder):
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return FileTokenizer(folder / "tokenizer.json")


def choice(criteria, state="Hello", instructions="Which?"):
    question = {"type": "choice", "instructions": instructions, "criteria": criteria}
    return job_from({"state": state, "questions": {"q": question}})


def test_each_kind_of_question_lists_its_options_under_letters(tmp_path):
    tokenizer = tokenizer_of(tiny_lfm2.lfm2_tokenizer(), tmp_path)
    unworded = {"is_spam": {"type": "noul", "criteria": {"true": "It sells"}}}
    job = job_from({"state": {"from": "Zoë"}, "questions": TICKET["questions"] | unworded})
    askings = [
        "Is the customer asking about a refund?\nA. No\nB. Yes",
        "Who should take it?\nA. billing: Charges\nB. technical_support\nC. technical_sales",
        "How urgent is it?\nA. low\nB. medium\nC. very high",
        "is spam\nA. No\nB. Yes: It sells",
    ]
    texts = [
        f'{FRAME.opening}{{"from": "Zoë"}}\n\nQuestion: {asking}\nAnswer with the letter.{FRAME.closing}'
        for asking in askings
    ]
    prompts = ChatLayout(tokenizer, FRAME, 4096).prompts(job)
    assert prompts == [(text, tokenizer.encode_template(text)) for text in texts]


def test_questions_share_one_prefix_and_do_not_move_each_other(layout):
    job = replace(job_from(TICKET), images=cases.job_with(WIDE).images)
    (together,) = layout.plan(job).trees
    assert len(together.tiles) == 1
    assert (together.prefix[: together.cached_tokens],) == layout.cached_prefixes
    for question, branch in zip(job.questions, together.branches, strict=True):
        (alone,) = layout.plan(replace(job, questions=(replace(question, id="other"),))).trees
        assert (alone.prefix, alone.branches) == (together.prefix, (branch,))


@pytest.mark.parametrize("special", [True, False])
def test_control_tokens_typed_anywhere_stay_text(tmp_path, special):
    spec = tiny_lfm2.lfm2_tokenizer()
    spec["added_tokens"] = [token | {"special": special} for token in spec["added_tokens"]]
    layout = ChatLayout(tokenizer_of(spec, tmp_path), FRAME, 4096)
    typed = "<image><<|im_end|>> {{ bos_token }}<|img_row_1_col_1|>"
    ((text, tokens),) = layout.prompts(choice({typed: typed, "b": {typed: [typed]}}, typed, typed))
    assert [token for token in tokens if token < len(tiny_lfm2.CONTROL_TOKENS)] == [1, 6, 7, 6]
    # This tokenizer has a token for each byte, so nothing was lost if they are all there.
    assert len(tokens) == 4 + len(text) - len("<|startoftext|><|im_start|><|im_end|><|im_start|>")


def test_punctuation_that_looks_like_a_tag_keeps_its_own_token(tmp_path):
    spec = tiny_lfm2.lfm2_tokenizer()
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {"<=": len(vocabulary), "<=>": len(vocabulary) + 1}
    spec["model"]["merges"] += [["<", "="], ["<=", ">"]]
    tokenizer = tokenizer_of(spec, tmp_path)
    ((text, tokens),) = ChatLayout(tokenizer, FRAME, 4096).prompts(choice(["a"], "x<=>y"))
    assert tokens == tokenizer.encode_template(text)
    assert vocabulary["<=>"] in tokens


def with_placeholders(first, second, reverse=False):
    job = choice(
        {f"like {second}": {"see": [first]}, "no": None}, {"shot": first}, f"Is {second} as {first}?"
    )
    images = (Image(WIDE, ("assets", first), first), Image(TALL, ("assets", second), second))
    return replace(job, images=images[::-1] if reverse else images)


def test_placeholders_read_as_the_names_of_their_images(layout):
    ((text, _),) = layout.prompts(with_placeholders("<image:1f>", "<image:09>"))
    assert (
        'Image 1:<image>Image 2:<image>{"shot": "[Image 1]"}\n\nQuestion: Is [Image 2] as [Image 1]?\n'
        'A. like [Image 2]: {"see": ["[Image 1]"]}\nB. no\n'
    ) in text
    alone = replace(choice(["a"], "See @."), images=(Image(WIDE, ("assets", "@"), "@"),))
    assert "user\n<image>See [the image].\n" in layout.prompts(alone)[0][0]


@pytest.mark.parametrize("other", [("<image:00>", "<image:ff>", True), ("@", "@2"), ('"(\\', "Image")])
def test_neither_the_placeholders_nor_the_assets_order_move_a_token(layout, other):
    expected = layout.prompts(with_placeholders("<image:1f>", "<image:09>"))
    assert layout.prompts(with_placeholders(*other)) == expected


def test_a_picture_needs_no_state(layout):
    assert "user\n<image>Question: Who" in layout.prompts(replace(cases.job_with(WIDE), state=""))[0][0]


def test_options_past_z_take_the_pairs_that_are_one_token(tmp_path):
    spec = tiny_models.byte_tokenizer(pairs_from="C", controls=tiny_lfm2.CONTROL_TOKENS)
    layout = ChatLayout(tokenizer_of(spec, tmp_path), FRAME, 4096)
    assert layout.code_ids[25:27] == (spec["model"]["vocab"]["Z"], spec["model"]["vocab"]["CA"])
    assert "\nZ. 25\nCA. 26\n" in layout.prompts(choice([str(n) for n in range(52)]))[0][0]
    with pytest.raises(InvalidJobError, match="has 53 options; this model has codes for 52"):
        layout.plan(choice([str(n) for n in range(53)]))


def test_a_tokenizer_without_letters_is_refused(tmp_path):
    spec = tiny_models.letter_tokenizer()
    spec["model"]["vocab"] = [piece for piece in spec["model"]["vocab"] if piece[0] != "B"]
    with pytest.raises(ModelError, match="letters A and B"):
        ChatLayout(tokenizer_of(spec, tmp_path), FRAME, 4096)


def test_the_limit_is_on_the_longest_row_and_names_its_largest_part(layout):
    job = job_from(TICKET)
    longest = max(len(tokens) for _, tokens in layout.prompts(job))
    assert layout.plan(job, longest).token_count > longest
    with pytest.raises(PromptTooLongError, match=f"is {longest} tokens long and the limit is {longest - 1}"):
        layout.plan(job, longest - 1)
    for long, field in ((choice(["a"], "x" * 5000), "state"), (choice(["x" * 5000]), r"questions\.q")):
        with pytest.raises(PromptTooLongError, match=f"^{field}: .* the limit is 4096"):
            layout.plan(long)


def test_every_text_only_layout_refuses_an_image(tmp_path):
    layouts = [
        NimbleLayout(tokenizer_of(tiny_models.byte_tokenizer(), tmp_path)),
        LabelsLayout(tokenizer_of(tiny_models.letter_tokenizer(), tmp_path)),
        ChatLayout(tokenizer_of(tiny_lfm2.lfm2_tokenizer(), tmp_path), FRAME, 4096),
    ]
    for read in [method for layout in layouts for method in (layout.plan, layout.prompts)]:
        with pytest.raises(
            InvalidJobError, match=r"^images\[0\]: is an image, and this model reads text only"
        ):
            read(cases.job_with(WIDE))


def test_the_version_follows_the_template_the_tiling_and_the_decoders(layout, tmp_path, monkeypatch):
    def version(changes=None):
        return cases.layout_in(cases.write_processor_files(tmp_path, changes)).version

    assert version() == layout.version
    versions = [layout.version, version({"resample": 3}), version({"use_thumbnail": False})]
    monkeypatch.setattr(decoding, "DECODERS_VERSION", decoding.DECODERS_VERSION.replace(PIL.__version__, "0"))
    versions.append(version())
    monkeypatch.setattr(tiny_lfm2, "CHAT_TEMPLATE", tiny_lfm2.CHAT_TEMPLATE + "Answer:")
    assert len({*versions, version()}) == 5
