"""Tiny random text encoders with the real tensor names, made from a seed like those of tiny_models.py."""

import json
import string
from functools import partial
from pathlib import Path

import numpy as np

from tests.tiny_models import byte_tokenizer, letter_tokenizer, noise, write_checkpoint

FIXTURE = Path(__file__).parent / "fixtures" / "encoder_reference.json"
WIDTH, INNER, HEADS, LAYERS, WINDOW = 32, 48, 2, 2, 64
LABELS = ("billing", "shipping", "other")
TEXTS = ("I was charged twice.", "Where is my parcel? It was due on Friday, and never came.", "ok")

WORDPIECE_CONTROLS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
ROBERTA_CONTROLS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_WORDS = "the was is my it on and has where charged twice parcel card refund late never came not please"
_SIGNS = string.ascii_lowercase + string.digits
PIECES = [*_SIGNS, *string.punctuation, *(f"##{sign}" for sign in _SIGNS), *_WORDS.split()]

_BERT_BLOCK = [
    *(f"attention.self.{part}" for part in ("query", "key", "value")),
    *("attention.output.dense", "intermediate.dense", "output.dense"),
    *("attention.output.LayerNorm", "output.LayerNorm"),
]
_DISTILBERT_BLOCK = [
    *(f"attention.{part}_lin" for part in ("q", "k", "v", "out")),
    *("ffn.lin1", "ffn.lin2", "sa_layer_norm", "output_layer_norm"),
]
_MPNET_BLOCK = [
    *(f"attention.attn.{part}" for part in "qkvo"),
    *("intermediate.dense", "output.dense", "attention.LayerNorm", "output.LayerNorm"),
]
_ROBERTA_HEAD = ("classifier.dense", "classifier.out_proj")
# The class's stem, its prefix, where its layers lie, a layer's parts, its head, and its token types.
_FAMILIES = {
    "bert": ("Bert", "bert", "encoder", _BERT_BLOCK, ("bert.pooler.dense", "classifier"), 2),
    "roberta": ("Roberta", "roberta", "encoder", _BERT_BLOCK, _ROBERTA_HEAD, 1),
    "xlm-roberta": ("XLMRoberta", "roberta", "encoder", _BERT_BLOCK, _ROBERTA_HEAD, 1),
    "distilbert": (
        "DistilBert",
        "distilbert",
        "transformer",
        _DISTILBERT_BLOCK,
        ("pre_classifier", "classifier"),
        0,
    ),
    "mpnet": ("MPNet", "mpnet", "encoder", _MPNET_BLOCK, _ROBERTA_HEAD, 0),
}
FAMILIES = tuple(_FAMILIES)


def dense(name, height, width):
    return {
        f"{name}.weight": noise(name, height, width, deviation=1.2 / width**0.5, dtype=np.float32),
        f"{name}.bias": noise(f"{name}.bias", height, dtype=np.float32),
    }


def norm(name, width=WIDTH):
    return {
        f"{name}.weight": noise(name, width, mean=1.0, dtype=np.float32),
        f"{name}.bias": noise(f"{name}.bias", width, dtype=np.float32),
    }


def table(name, height, width=WIDTH, deviation=0.1):
    return {f"{name}.weight": noise(name, height, width, deviation=deviation, dtype=np.float32)}


def write_encoder(folder, family="bert", labels=(), **changes):
    """A bare encoder, or with `labels` a classifier. `changes` go into config.json."""
    stem, prefix, stack, parts, head, types = _FAMILIES[family]
    tokenizer = TOKENIZERS[family]()
    words, positions = len(tokenizer["model"]["vocab"]), WINDOW + 2 * (head == _ROBERTA_HEAD)
    tensors = table("embeddings.word_embeddings", words, deviation=0.3) | norm("embeddings.LayerNorm")
    tensors |= table("embeddings.position_embeddings", positions)
    tensors |= table("embeddings.token_type_embeddings", types) if types else {}
    if family == "mpnet":
        tensors |= table("encoder.relative_attention_bias", 32, HEADS, deviation=1.0)
    shapes = [*[(WIDTH, WIDTH)] * 4, (INNER, WIDTH), (WIDTH, INNER), None, None]
    for layer in range(LAYERS):
        for part, shape in zip(parts, shapes, strict=True):
            name = f"{stack}.layer.{layer}.{part}"
            tensors |= dense(name, *shape) if shape else norm(name)
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    sizes = ("dim", "hidden_dim", "n_heads", "n_layers") if family == "distilbert" else sizes
    config = {
        "model_type": family,
        "architectures": [stem + ("ForSequenceClassification" if labels else "Model")],
        "vocab_size": words,
        "max_position_embeddings": positions,
        **dict(zip(sizes, (WIDTH, INNER, HEADS, LAYERS), strict=True)),
        **({"type_vocab_size": types} if types else {}),
    }
    if labels:
        tensors = {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
        tensors |= dense(head[0], WIDTH, WIDTH) | dense(head[1], len(labels), WIDTH)
        config["id2label"] = dict(enumerate(labels))
    return write_checkpoint(folder, config | changes, tokenizer, tensors, shards=1)


def add_sentence_files(folder, pooling=None, modules=("Pooling", "Normalize"), prompt=None, **settings):
    """As sentence-transformers saves them. `settings` are those of sentence_bert_config.json."""
    listed = [
        {
            "idx": n,
            "name": str(n),
            "path": f"{n}_{kind}" if n else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(["Transformer", *modules])
    ]
    files = {
        "modules.json": listed,
        "1_Pooling/config.json": {"word_embedding_dimension": WIDTH, **(pooling or {})},
        "sentence_bert_config.json": settings,
        "config_sentence_transformers.json": {"prompts": {"q": prompt}, "default_prompt_name": "q"}
        if prompt
        else {},
    }
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def wordpiece_tokenizer(controls=WORDPIECE_CONTROLS, unknown="[UNK]", first="[CLS]", last="[SEP]"):
    ids = {piece: number for number, piece in enumerate([*controls, *PIECES])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    processor = {"type": "BertProcessing", "cls": [first, ids[first]], "sep": [last, ids[last]]}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, **flags} for token in controls
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": processor,
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }


def _with_roberta_s_frame(tokenizer):
    processor = {"cls": ["<s>", 0], "sep": ["</s>", 2], "trim_offsets": True, "add_prefix_space": False}
    return tokenizer | {"truncation": None, "post_processor": {"type": "RobertaProcessing", **processor}}


def _unigram_tokenizer():
    spec = letter_tokenizer()
    spec["model"] |= {"unk_id": 3, "vocab": [[c, 0.0] for c in ROBERTA_CONTROLS] + spec["model"]["vocab"][3:]}
    return spec | {"added_tokens": byte_tokenizer(controls=ROBERTA_CONTROLS)["added_tokens"]}


TOKENIZERS = {
    "bert": wordpiece_tokenizer,
    "distilbert": wordpiece_tokenizer,
    "roberta": lambda: _with_roberta_s_frame(byte_tokenizer("AB", ROBERTA_CONTROLS)),
    "xlm-roberta": lambda: _with_roberta_s_frame(_unigram_tokenizer()),
    "mpnet": lambda: _with_roberta_s_frame(
        wordpiece_tokenizer([*ROBERTA_CONTROLS, "[UNK]"], "[UNK]", "<s>", "</s>")
    ),
}

# The checkpoints whose references scripts/encoder_reference.py records.
WRITERS = {
    **{family: partial(write_encoder, family=family) for family in FAMILIES},
    **{f"{family} classifier": partial(write_encoder, family=family, labels=LABELS) for family in FAMILIES},
    "relu": partial(write_encoder, hidden_act="relu", layer_norm_eps=0.01),
    "gelu_new": partial(write_encoder, hidden_act="gelu_new"),
    "cls pooling": lambda folder: add_sentence_files(write_encoder(folder), {"pooling_mode_cls_token": True}),
    "prompt and lower case": lambda folder: add_sentence_files(
        write_encoder(folder, "roberta"),
        {"pooling_mode": "mean_sqrt_len_tokens"},
        prompt="Q: ",
        do_lower_case=True,
    ),
}
