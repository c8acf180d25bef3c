"""The small files beside a checkpoint: its vocabulary, and sentence-transformers' settings."""

import json

import pytest

from nimble_worker import ModelError
from nimble_worker.checkpoints.sources import FolderSource
from tests.families.encoders.rig import REFERENCE, layout_of, outputs, windows
from tests.tiny_encoders import FAMILIES, TEXTS, TOKENIZERS, WRITERS, add_sentence_files, write_encoder

ODD_TEXTS = (*TEXTS, "Café ABC [SEP] </s> 卡")


def with_old_files(folder, newline="\n", **config):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    if model["type"] == "BPE":
        (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
        name, lines = "merges.txt", ["#version: 0.2", *map(" ".join, model["merges"])]
    else:
        name, lines = "vocab.txt", model["vocab"]
    (folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8", newline=newline)
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("family", ["bert", "distilbert", "mpnet", "roberta"])
def test_the_older_vocabulary_files_give_the_tokens_of_tokenizer_json(tmp_path, family, newline):
    new = layout_of(write_encoder(tmp_path, family))
    old = layout_of(with_old_files(tmp_path, newline))
    assert [windows(old, text) for text in ODD_TEXTS] == [windows(new, text) for text in ODD_TEXTS]


def test_a_checkpoint_with_only_vocab_txt_is_built(tmp_path):
    folder = with_old_files(WRITERS["distilbert classifier"](tmp_path))
    assert abs(outputs(folder) - REFERENCE["distilbert classifier"]).max() < 2e-5


def test_vocab_txt_keeps_case_and_added_words_where_its_files_say_so(tmp_path):
    folder = with_old_files(write_encoder(tmp_path), do_lower_case=False)
    added = len(TOKENIZERS["bert"]()["model"]["vocab"])
    (folder / "added_tokens.json").write_text(json.dumps({"IBAN": added}))
    assert windows(layout_of(folder), "A IBAN a") == [(2, 1, added, 5, 3)]


def test_a_vocabulary_that_cannot_be_read_is_refused_with_its_cause(tmp_path):
    with_old_files(write_encoder(tmp_path), tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(ModelError, match="BertJapaneseTokenizer"):
        layout_of(tmp_path)
    (tmp_path / "vocab.txt").unlink()
    with pytest.raises(ModelError, match="save_pretrained"):
        layout_of(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_text_never_becomes_a_control_token(tmp_path, family):
    spec = TOKENIZERS[family]()
    if spec["model"]["type"] == "WordPiece":
        # BERT's own splits at every bracket, which alone would keep the vocabulary's controls apart.
        spec |= {"pre_tokenizer": {"type": "WhitespaceSplit"}, "normalizer": None}
    (write_encoder(tmp_path, family) / "tokenizer.json").write_text(json.dumps(spec))
    controls = {
        each["content"]: each["id"] for each in spec["added_tokens"] if "unk" not in each["content"].lower()
    }
    read = [token for each in windows(layout_of(tmp_path), " ".join([*controls] * 2)) for token in each[1:-1]]
    assert read
    assert set(read).isdisjoint(controls.values())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pooling": {"pooling_mode_max_tokens": True}}, "1_Pooling/config.json: the pooling 'max'"),
        ({"pooling": {"pooling_mode": "lasttoken"}}, "'lasttoken'"),
        ({"pooling": {"pooling_mode": ["cls", "mean"]}}, "'cls and mean'"),
        ({"pooling": {"include_prompt": False}, "prompt": "q: "}, "include_prompt"),
        ({"modules": ["Pooling", "Dense"]}, "modules.json: .*Dense"),
        ({"max_seq_length": 2}, "no room"),
    ],
)
def test_a_step_of_sentence_transformers_that_is_not_run_is_refused_by_name(tmp_path, options, cause):
    with pytest.raises(ModelError, match=cause):
        layout_of(add_sentence_files(write_encoder(tmp_path), **options))


@pytest.mark.parametrize("name", ["1_Pooling/config.json", "modules.json", "vocab.txt"])
def test_a_folder_s_identity_notices_each_file_that_is_read(tmp_path, name):
    source = FolderSource(with_old_files(add_sentence_files(write_encoder(tmp_path))))
    before = source.identity()
    (tmp_path / name).write_text("changed")
    assert source.identity() != before
