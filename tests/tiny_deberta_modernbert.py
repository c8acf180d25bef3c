"""Tiny random DeBERTa and ModernBERT. The longest text outruns their near buckets and local windows."""

from functools import partial

from tests.tiny_encoders import (
    FIXTURE,
    HEADS,
    INNER,
    LABELS,
    TOKENIZERS,
    WIDTH,
    WINDOW,
    dense,
    norm,
    table,
)
from tests.tiny_models import write_checkpoint

FIXTURE = FIXTURE.with_name("deberta_modernbert_reference.json")
_LAYERS, _BUCKETS = 3, 8


def write_deberta(folder, labels=(), **changes):
    body = table("encoder.rel_embeddings", 2 * _BUCKETS) | norm("encoder.LayerNorm")
    for at in (f"encoder.layer.{layer}" for layer in range(_LAYERS)):
        for part in ("self.query_proj", "self.key_proj", "self.value_proj", "output.dense"):
            body |= dense(f"{at}.attention.{part}", WIDTH, WIDTH)
        body |= dense(f"{at}.intermediate.dense", INNER, WIDTH) | dense(f"{at}.output.dense", WIDTH, INNER)
        body |= norm(f"{at}.attention.output.LayerNorm") | norm(f"{at}.output.LayerNorm")
    config = {
        "model_type": "deberta-v2",
        "relative_attention": True,
        "position_biased_input": False,
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": _BUCKETS,
    }
    names = ("DebertaV2", "deberta", "embeddings.word_embeddings")
    body |= norm("embeddings.LayerNorm")
    return _write(folder, config | changes, names, body, dense("pooler.dense", WIDTH, WIDTH), labels)


def write_modernbert(folder, labels=(), biases=False, **changes):
    body = norm("embeddings.norm") | norm("final_norm")
    for layer in range(_LAYERS):
        at = f"layers.{layer}"
        body |= dense(f"{at}.attn.Wqkv", 3 * WIDTH, WIDTH) | dense(f"{at}.attn.Wo", WIDTH, WIDTH)
        body |= dense(f"{at}.mlp.Wi", 2 * INNER, WIDTH) | dense(f"{at}.mlp.Wo", WIDTH, INNER)
        body |= norm(f"{at}.mlp_norm") | (norm(f"{at}.attn_norm") if layer else {})
    body, head = (
        {name: tensor for name, tensor in part.items() if biases or name.endswith("weight")}
        for part in (body, dense("head.dense", WIDTH, WIDTH) | norm("head.norm"))
    )
    config = {
        "model_type": "modernbert",
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 900.0,
        "local_rope_theta": 50.0,
        **{f"{part}_bias": biases for part in ("norm", "attention", "mlp", "classifier")},
        **{f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")},
    }
    names = ("ModernBert", "model", "embeddings.tok_embeddings")
    return _write(folder, config | changes, names, body, head, labels)


def _write(folder, own_config, names, body, head, labels):
    (stem, prefix, words), tokenizer = names, TOKENIZERS["bert"]()
    config = {
        "architectures": [stem + ("ForSequenceClassification" if labels else "Model")],
        "vocab_size": len(tokenizer["model"]["vocab"]),
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": HEADS,
        "num_hidden_layers": _LAYERS,
        "max_position_embeddings": WINDOW,
    }
    tensors = body | table(words, config["vocab_size"], deviation=0.3)
    if labels:
        tensors = {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
        tensors |= head | dense("classifier", len(labels), WIDTH)
        config["id2label"] = dict(enumerate(labels))
    write_checkpoint(folder, config | own_config, tokenizer, tensors, shards=1)
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}'
    )
    return folder


WRITERS = {
    "deberta": write_deberta,
    "deberta classifier": partial(write_deberta, labels=LABELS),
    "deberta, beyond its last bucket": partial(
        write_deberta, max_relative_positions=12, pos_att_type="p2c|c2p"
    ),
    "modernbert": write_modernbert,
    "modernbert classifier": partial(write_modernbert, labels=LABELS),
    "modernbert, with biases and a mean": partial(
        write_modernbert, labels=LABELS, biases=True, classifier_pooling="mean"
    ),
    "modernbert, with each kind of layer named": partial(
        write_modernbert,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_parameters={"full_attention": {"rope_type": "default", "rope_theta": 20.0}},
        hidden_activation="relu",
        norm_eps=0.01,
        layer_norm_eps=0.5,
    ),
}
