"""A tokenizer.json made from the older files: vocab.txt, or vocab.json and merges.txt."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from nimble_worker.checkpoints.files import read_json_object, validated
from nimble_worker.checkpoints.sources import require
from nimble_worker.core.errors import CorruptModelError, ModelError, ModelNotFoundError
from nimble_worker.families.family import ModelFiles

_CONFIG = "tokenizer_config.json"
_BERT_CONTROLS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_ROBERTA_CONTROLS = {"cls": "<s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
# Others split words in ways of their own, such as Japanese by a dictionary, on the same kinds of file.
_WORDPIECE_CLASSES, _BPE_CLASSES = ("Bert", "DistilBert", "MPNet"), ("Roberta",)


class _Added(BaseModel):
    content: str
    special: bool = False
    normalized: bool = True
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Config(BaseModel, extra="allow"):
    tokenizer_class: str | None = None
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_prefix_space: bool = False
    added_tokens_decoder: dict[int, _Added] = {}

    def control(self, role: str, default: str) -> str:
        token = getattr(self, f"{role}_token", None)
        return str((token.get("content") if isinstance(token, dict) else token) or default)


def tokenizer_from_vocabulary(files: ModelFiles, model_type: str) -> bytes:
    path = files.weights.find("vocab.txt", "vocab.json", required=True)
    if path is None:
        raise ModelNotFoundError(
            f"{files.weights.label} has no tokenizer.json, vocab.txt or vocab.json; save its tokenizer "
            "there with transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)"
        )
    config = validated(_Config, files.json("special_tokens_map.json") | files.json(_CONFIG), _CONFIG)
    is_wordpiece, is_bert = path.name == "vocab.txt", model_type in ("bert", "distilbert")
    known = _WORDPIECE_CLASSES if is_wordpiece else _BPE_CLASSES
    if (stated := config.tokenizer_class) and stated.partition("Tokenizer")[0] not in known:
        raise ModelError(
            f"{_CONFIG}: without a tokenizer.json, the tokenizer_class {stated!a} cannot be read"
        )
    defaults = _BERT_CONTROLS if is_wordpiece and is_bert else _ROBERTA_CONTROLS
    defaults = defaults | ({"unk": "[UNK]"} if is_wordpiece else {})
    controls = {role: config.control(role, default) for role, default in defaults.items()}
    spec = _wordpiece(path, config, controls["unk"]) if is_wordpiece else _bpe(path, config, files)
    ids = spec["model"]["vocab"]
    if missing := [controls[role] for role in ("cls", "sep", "unk") if controls[role] not in ids]:
        raise CorruptModelError(f"{path} lacks the control token {missing[0]!a}")
    added = {number: _Added(content=token) for token, number in files.json("added_tokens.json").items()}
    added |= config.added_tokens_decoder
    added |= {
        ids[t]: _Added(content=t, special=True, normalized=False) for t in controls.values() if t in ids
    }
    spec["added_tokens"] = [{"id": number, **added[number].model_dump()} for number in sorted(added)]
    frame = {role: [controls[role], ids[controls[role]]] for role in ("cls", "sep")}
    roberta = {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
    spec["post_processor"] = frame | ({"type": "BertProcessing"} if is_bert else roberta)
    return json.dumps({"version": "1.0", **spec}).encode()


def _wordpiece(path: Path, config: _Config, unknown: str) -> dict[str, Any]:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.tokenize_chinese_chars,
            "strip_accents": config.strip_accents,
            "lowercase": config.do_lower_case,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {token: number for number, token in enumerate(_lines(path))},
        },
    }


def _bpe(path: Path, config: _Config, files: ModelFiles) -> dict[str, Any]:
    lines = _lines(require(files.weights, "merges.txt"))
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return {
        "pre_tokenizer": {
            "type": "ByteLevel",
            "add_prefix_space": config.add_prefix_space,
            "trim_offsets": True,
        },
        "model": {"type": "BPE", "vocab": read_json_object(path), "merges": merges},
    }


def _lines(path: Path) -> list[str]:
    """Not `splitlines`: a vocabulary can hold Unicode's own line separators as tokens."""
    try:
        return path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError as error:
        raise CorruptModelError(f"{path} is not UTF-8: {error}") from error
