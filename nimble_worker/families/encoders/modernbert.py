"""ModernBERT: norms before each half, rotary positions, a gated MLP, and mostly local attention.

ModernBERT-base's activations reach about 28,000 of fp16's 65,504, so a fine-tuned one may overflow on CUDA.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from nimble_worker.families.encoders.family import Tensors, width_of
from nimble_worker.families.encoders.text import TextEncoder
from nimble_worker.families.llama import Rope
from nimble_worker.families.miniature import VOCABULARY
from nimble_worker.graph.builder import Target
from nimble_worker.graph.encoder import Activation, Block, Dense, EncoderGraph, Norm, Pooling
from nimble_worker.graph.inspection import attribute, find_node, input_shape

Kind = Literal["full_attention", "sliding_attention"]

# Not minus infinity: a kernel that takes keys in blocks would divide 0 by 0 in one that is all hidden.
_HIDDEN = -1e4


class _Rope(BaseModel, extra="forbid"):
    rope_type: Literal["default"] = "default"
    rope_theta: PositiveFloat | None = None


class ModernBert(TextEncoder):
    model_types = ("modernbert",)
    model_classes = ("ModernBertModel", "ModernBertForMaskedLM", "ModernBertForSequenceClassification")
    classifier_class = "ModernBertForSequenceClassification"
    prefix = "model"

    intermediate_size: PositiveInt = 1152
    num_hidden_layers: PositiveInt = 22
    max_position_embeddings: PositiveInt = 8192
    # Its configs may hold the usual names too, which transformers ignores.
    hidden_act: Activation = Field("gelu", validation_alias="hidden_activation")
    layer_norm_eps: PositiveFloat = Field(1e-5, validation_alias="norm_eps")
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: PositiveInt = 128
    global_attn_every_n_layers: PositiveInt = 3
    layer_types: list[Kind] | None = None
    global_rope_theta: PositiveFloat = 160_000.0
    local_rope_theta: PositiveFloat = 10_000.0
    rope_parameters: dict[Kind, _Rope] | None = None
    rope_scaling: None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: Literal["gelu"] = "gelu"
    classifier_bias: bool = False

    @model_validator(mode="after")
    def _has_a_kind_for_each_layer(self) -> Self:
        if len(self.kinds) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    @property
    def kinds(self) -> list[Kind]:
        return self.layer_types or [
            "sliding_attention" if layer % self.global_attn_every_n_layers else "full_attention"
            for layer in range(self.num_hidden_layers)
        ]

    @property
    def head_pooling(self) -> Pooling:
        return "mean" if self.classifier_pooling == "mean" else "first"

    def angles(self, kind: Kind) -> NDArray[np.float64]:
        """[positions, half a head]. The products are rounded to fp32, as in transformers."""
        theta = (self.rope_parameters or {}).get(kind, _Rope()).rope_theta
        theta = theta or (self.global_rope_theta if kind == "full_attention" else self.local_rope_theta)
        frequencies = Rope(rope_theta=theta).frequencies(self.hidden_size // self.num_attention_heads)
        return np.outer(np.arange(self.longest_run, dtype=np.float32), frequencies).astype(np.float64)

    def new_graph(self, target: Target) -> EncoderGraph:
        return _RotaryGraph(target, self)

    def encode(self, graph: EncoderGraph, tensors: Tensors, pooling: Pooling) -> str:
        x = graph.lookup(
            tensors.table("embeddings.tok_embeddings", self.vocab_size, self.hidden_size), "tokens"
        )
        # The first layer has no norm of its own.
        x = graph.layer_norm(x, self._norm(tensors, "embeddings.norm"))
        blocks = [self._block(tensors, layer) for layer in range(self.num_hidden_layers)]
        return graph.stack(x, blocks, pooling, residual=x)

    def head(self, tensors: Tensors) -> Sequence[Dense]:
        width = self.hidden_size
        hidden = tensors.dense("head.dense", width, width, bias=self.classifier_bias)
        return [
            Dense(hidden, "ms.Gelu", self._norm(tensors, "head.norm")),
            Dense(tensors.dense("classifier", self.label_count, width)),
        ]

    def _block(self, tensors: Tensors, layer: int) -> Block:
        at, width, inner = f"layers.{layer}", self.hidden_size, self.intermediate_size
        packed = tensors.dense(f"{at}.attn.Wqkv", 3 * width, width, bias=self.attention_bias)
        query, key, value = (packed.select([range(part * width, (part + 1) * width)]) for part in range(3))
        both = tensors.dense(f"{at}.mlp.Wi", 2 * inner, width, bias=self.mlp_bias)
        is_last = layer == self.num_hidden_layers - 1
        return Block(
            query,
            key,
            value,
            out=tensors.dense(f"{at}.attn.Wo", width, width, bias=self.attention_bias),
            after_attention=self._norm(tensors, f"{at}.mlp_norm"),
            up=both.select([range(inner)]),
            gate=both.select([range(inner, 2 * inner)]),
            down=tensors.dense(f"{at}.mlp.Wo", width, inner, bias=self.mlp_bias),
            after_mlp=self._norm(tensors, "final_norm" if is_last else f"layers.{layer + 1}.attn_norm"),
        )

    def _norm(self, tensors: Tensors, name: str) -> Norm:
        return tensors.norm(name, self.hidden_size, bias=self.norm_bias)

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        graph = graphs[0]
        if not (input_shape(graph, "slots") and (rotary := find_node(graph, "RotaryEmbedding"))):
            return None
        sizes = cls.miniature_sizes(graph, width_of(graph) // attribute(rotary, "num_heads"))
        return sizes | {
            "vocab_size": VOCABULARY,
            "hidden_activation": "relu" if find_node(graph, "Relu") else sizes["hidden_act"],
            "mlp_bias": bool(find_node(graph, "BiasGelu")),
            "classifier_pooling": "mean" if find_node(graph, "Softmax") else "cls",
        }


class _RotaryGraph(EncoderGraph):
    def __init__(self, target: Target, model: ModernBert) -> None:
        super().__init__(target, model.hidden_size, model.num_attention_heads, model.hidden_act)
        self._kinds = model.kinds
        self._tables = {
            kind: [self.constant(wave(model.angles(kind))) for wave in (np.cos, np.sin)]
            for kind in dict.fromkeys(self._kinds)
        }
        is_far = self.op("Greater", self.op("Abs", self.offsets()), self.ints(model.local_attention // 2))
        far = self.op("Mul", self.cast(is_far, self.dtype), self.constant(np.array([_HIDDEN])))
        self._local_bias = self.op("Add", self.attention_bias, far)

    def attend(self, layer: int, query: str, key: str, value: str) -> str:
        kind = self._kinds[layer]
        # A single position is that of each sequence's first token.
        query, key = (
            self.op("ms.RotaryEmbedding", x, self.ints(0), *self._tables[kind], num_heads=self.heads)
            for x in (query, key)
        )
        bias = self._local_bias if kind == "sliding_attention" else self.attention_bias
        return self.op("ms.MultiHeadAttention", query, key, value, "", "", bias, num_heads=self.heads)
