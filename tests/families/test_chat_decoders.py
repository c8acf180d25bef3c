"""`--layout chat` on decoders whose default is another. scripts/chat_reference.py has the references."""

import pytest

from nimble_worker import Classifier, ModelError
from nimble_worker.core.job import job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.store.resolve import open_layout
from tests.chat_models import HEADERS, PRETRAINED, WRITERS, add_template, gap_to_transformers, recorded
from tests.reference_jobs import TICKET
from tests.support import run_command


def prompts_of(model):
    return open_layout(model_settings(model=str(model), layout="chat")).prompts(job_from(TICKET))


@pytest.fixture
def folder(tmp_path):
    return WRITERS["headers"](tmp_path / "model")


@pytest.mark.parametrize("case", ["headers", "brackets"])
def test_a_checkpoint_s_own_template_gives_the_tokens_and_logits_of_transformers(case, tmp_path):
    folder = WRITERS[case](tmp_path)
    assert [list(tokens) for _, tokens in prompts_of(folder)] == recorded(case)["tokens"]
    with Classifier(folder, layout="chat") as classifier:
        assert gap_to_transformers(classifier, case) < 1e-3


def test_a_pretrained_model_s_template_gives_the_tokens_and_logits_of_transformers(real_model):
    classifier = real_model(PRETRAINED, "fp32", "chat")
    assert [list(tokens) for _, tokens in prompts_of(PRETRAINED)] == recorded(PRETRAINED)["tokens"]
    assert gap_to_transformers(classifier, PRETRAINED) < 1e-3


def test_a_llama_keeps_the_nimble_layout_unless_asked(folder):
    with Classifier(folder) as default, Classifier(folder, layout="chat") as asked:
        assert default.fingerprint.layout.startswith("nimble-")
        assert asked.fingerprint.layout.startswith("chat-")


def test_an_exported_folder_keeps_the_template(folder, tmp_path):
    run_command("pull", "--model", folder, "--layout", "chat", "--output", tmp_path / "built")
    with Classifier(tmp_path / "built") as classifier:
        assert gap_to_transformers(classifier, "headers") < 1e-3


@pytest.mark.parametrize("ending", ["<think>", "<think>\n"])
def test_a_reasoning_block_that_the_template_leaves_open_is_closed(folder, ending):
    add_template(folder, HEADERS + ending, bos_token="<|begin_of_text|>")
    text, _ = prompts_of(folder)[0]
    assert text.endswith("assistant<|end_header_id|>\n\n<think>\n\n</think>\n\n")


def test_a_template_whose_bos_is_not_named_is_refused(folder):
    with pytest.raises(ModelError, match=r"uses bos_token, which tokenizer_config\.json does not name"):
        prompts_of(add_template(folder, HEADERS))


def test_a_checkpoint_without_a_template_is_refused(tiny_llama):
    with pytest.raises(ModelError, match="has no chat template"):
        prompts_of(tiny_llama)
