"""DeBERTa-v3: BERT's blocks, with no positions but the distances that its attention scores."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto
from pydantic import Field, PositiveFloat, field_validator, model_validator

from nimble_worker.checkpoints.tensors import Matrix
from nimble_worker.families.encoders.bert import Bert, BlockNames
from nimble_worker.families.encoders.family import Tensors, width_of
from nimble_worker.families.miniature import VOCABULARY
from nimble_worker.graph.builder import Target
from nimble_worker.graph.encoder import Block, EncoderGraph, Pooling
from nimble_worker.graph.inspection import attribute, find_node

# Two factors of this many bits, summed 2,048 times, fit a float64's 53.
_EXACT_BITS = 21

_MINIATURE = {
    "vocab_size": VOCABULARY,
    "position_buckets": 64,
    "relative_attention": True,
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": "c2p|p2c",
}


class Deberta(Bert):
    model_types = ("deberta-v2",)
    model_classes = ("DebertaV2Model", "DebertaV2ForMaskedLM", "DebertaV2ForSequenceClassification")
    classifier_class = "DebertaV2ForSequenceClassification"
    prefix = "deberta"
    names = BlockNames(
        "encoder.layer", *(f"attention.self.{part}_proj" for part in ("query", "key", "value"))
    )
    head_names = ("pooler.dense", "ms.Gelu", "classifier")

    hidden_size: int = Field(gt=0, le=2048)
    layer_norm_eps: PositiveFloat = 1e-7
    position_buckets: int = Field(ge=4)
    max_relative_positions: int = -1
    # Those without a default have another one in transformers.
    relative_attention: Literal[True]
    position_biased_input: Literal[False]
    share_att_key: Literal[True]
    norm_rel_ebd: Literal["layer_norm"]
    pos_att_type: Literal["c2p|p2c", "p2c|c2p"]
    type_vocab_size: Literal[0] = 0
    conv_kernel_size: Literal[0] = 0
    pooler_hidden_act: Literal["gelu"] = "gelu"

    @field_validator("pos_att_type", mode="before")
    @classmethod
    def _joined(cls, kinds: object) -> object:
        return "|".join(map(str, kinds)) if isinstance(kinds, list) else kinds

    @model_validator(mode="after")
    def _has_far_buckets(self) -> Self:
        if self._reach - 1 <= self.position_buckets // 2:
            raise ValueError("max_relative_positions must exceed half of position_buckets by 2 or more")
        return self

    @property
    def _reach(self) -> int:
        return self.max_relative_positions if self.max_relative_positions > 0 else self.positions

    def new_graph(self, target: Target) -> EncoderGraph:
        return _DisentangledGraph(target, self.hidden_size, self.num_attention_heads, self.hidden_act)

    def encode(self, graph: EncoderGraph, tensors: Tensors, pooling: Pooling) -> str:
        assert isinstance(graph, _DisentangledGraph)
        width, blocks = self.hidden_size, self.blocks(tensors)
        learnt = tensors.array("encoder.rel_embeddings.weight", 2 * self.position_buckets, width).astype(
            float
        )
        norm, centred = tensors.norm("encoder.LayerNorm", width), learnt - learnt.mean(axis=1, keepdims=True)
        distances = (
            centred / np.sqrt(learnt.var(axis=1, keepdims=True) + norm.epsilon) * norm.gain + norm.shift
        )
        graph.score_distances(distances, self._buckets(), blocks)
        x = graph.lookup(tensors.table("embeddings.word_embeddings", self.vocab_size, width), "tokens")
        return graph.stack(graph.layer_norm(x, tensors.norm("embeddings.LayerNorm", width)), blocks, pooling)

    def _buckets(self) -> NDArray[np.int64]:
        """For each offset from -n to n. Near ones have a bucket each; farther ones' widen geometrically."""
        span, near, reach = self.position_buckets, self.position_buckets // 2, self._reach
        offsets = np.arange(-self.longest_run, self.longest_run + 1)
        sizes = np.abs(offsets)
        far = np.ceil(np.log(np.maximum(sizes, near) / near) / np.log((reach - 1) / near) * (near - 1)) + near
        buckets: NDArray[np.int64] = span - np.sign(offsets) * np.where(
            sizes > near, far.astype(np.int64), sizes
        )
        return buckets.clip(0, 2 * span - 1)

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        graph = graphs[0]
        if not (find_node(graph, "FusedMatMul") and (attention := find_node(graph, "MultiHeadAttention"))):
            return None
        head_size = width_of(graph) // attribute(attention, "num_heads")
        # The head has a Gelu, whatever the blocks have.
        activation = {"hidden_act": "relu"} if find_node(graph, "Relu") else {}
        return cls.miniature_sizes(graph, head_size) | _MINIATURE | activation


class _DisentangledGraph(EncoderGraph):
    """A score has three terms: query by key, query by the distance's key, and the distance's query by key."""

    def score_distances(
        self, distances: NDArray[np.float64], buckets: NDArray[np.int64], blocks: Sequence[Block]
    ) -> None:
        self._distances, self._blocks = distances, blocks
        self._scale = (3 * self.width / self.heads) ** -0.5
        # Only the offsets that this length has are scored: from 1 - length up to length.
        columns = self.input("columns", np.int64, ["length"])
        last = self.op("Gather", columns, self.ints(-1))
        offsets = self.op(
            "Concat", self.op("Sub", columns, last), self.op("Add", columns, self.ints(1)), axis=0
        )
        places = self.op("Add", offsets, self.ints(len(buckets) // 2))
        self._buckets = self.op("Gather", self.constant(buckets, np.int64), places)
        picks = self.cast(self.op("Add", self.offsets(), last), np.int32)
        picks = self.op("Expand", picks, self.op("Shape", self.attention_bias))
        self._picks = self.op("Expand", picks, self.ints(self.heads, 1, 1))

    def attend(self, layer: int, query: str, key: str, value: str) -> str:
        block, bias = self._blocks[layer], self.attention_bias
        terms = {
            3: (self._by_head(query), self._projected(block.key)),
            2: (self._projected(block.query), self._by_head(key)),
        }
        for axis, factors in terms.items():
            by_offset = self.op("ms.FusedMatMul", *factors, transB=1)
            bias = self.op("Add", self.op("GatherElements", by_offset, self._picks, axis=axis), bias)
        return self.op(
            "ms.MultiHeadAttention", query, key, value, "", "", bias, num_heads=self.heads, scale=self._scale
        )

    def _by_head(self, x: str) -> str:
        return self.op("Transpose", self.reshape(x, 0, 0, self.heads, -1), perm=[0, 2, 1, 3])

    def _projected(self, matrix: Matrix) -> str:
        """[heads, offsets, head size]. No text changes it, so it is computed when the model is built."""
        assert matrix.bias is not None
        weights = np.concatenate([*matrix.blocks()], dtype=float)
        table = (_rounded(self._distances) @ _rounded(weights).T + matrix.bias) * self._scale
        by_head = table.reshape(len(table), self.heads, -1).swapaxes(0, 1).astype(np.float32)
        return self.op("Gather", self.constant(by_head), self._buckets, axis=1)


def _rounded(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """So that their products' sums are exact. Else a BLAS rounds by the machine, and builds other bytes."""
    _, exponents = np.frexp(np.abs(rows).max(axis=1, keepdims=True))
    steps: NDArray[np.float64] = np.ldexp(1.0, exponents - _EXACT_BITS)
    return np.rint(rows / steps) * steps
