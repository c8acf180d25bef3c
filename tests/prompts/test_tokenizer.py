import json

import pytest

from nimble_worker import ScoringError
from nimble_worker.prompts.tokenizer import FileTokenizer
from tests.tiny_models import letter_tokenizer


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("left_out", [None, "type"])  # t5-small's file does not name its type
def test_text_cannot_spell_a_control_token_of_a_unigram_vocabulary(tmp_path, left_out, indent):
    spec = letter_tokenizer()
    spec["model"].pop(left_out, None)
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec, indent=indent))
    tokenizer = FileTokenizer(tmp_path / "tokenizer.json")
    assert tokenizer.encode_template("</s>") == (1,)
    assert 1 not in tokenizer.encode("a</s>")
    assert tokenizer.unknown_id == 2


def test_a_word_added_after_a_control_token_keeps_its_id(tmp_path):
    spec = letter_tokenizer()
    control, size = spec["added_tokens"][0], len(spec["model"]["vocab"])
    spec["added_tokens"] += [
        control | {"id": size, "content": "[MASK]"},
        control | {"id": size + 1, "content": "IBAN", "special": False},
    ]
    assert FileTokenizer(json.dumps(spec).encode()).encode("IBAN") == (size + 1,)


def test_a_panic_of_the_library_becomes_an_error_that_does_not_quote_the_text():
    class PanicException(BaseException):
        pass

    def panic(text):
        raise PanicException(text)

    tokenizer = FileTokenizer(json.dumps(letter_tokenizer()).encode())
    tokenizer._for_text = panic
    with pytest.raises(ScoringError, match=r"^the tokenizer failed on this job's text, with PanicException$"):
        tokenizer.encode("private")
