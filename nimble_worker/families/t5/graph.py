"""T5: the encoder reads a prompt once, and the decoder scores a tree of replies in one pass.

The decoder's inputs are the tree's nodes, so replies that begin alike share that work, and the
cross-attention keys and values are computed once for all of them.
"""

from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from nimble_worker.checkpoints.tensors import Checkpoint, Floats, Matrix
from nimble_worker.graph.builder import GraphBuilder, Target


class T5Config(BaseModel):
    vocab_size: PositiveInt
    d_model: PositiveInt
    d_ff: PositiveInt
    d_kv: PositiveInt
    num_heads: PositiveInt
    num_layers: PositiveInt
    num_decoder_layers: PositiveInt | None = None
    feed_forward_proj: Literal["gated-gelu", "relu"] = "relu"
    dense_act_fn: Literal["relu", "gelu_new", "gelu_pytorch_tanh"] | None = None
    is_gated_act: bool | None = None
    layer_norm_epsilon: PositiveFloat = 1e-6
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None
    decoder_start_token_id: NonNegativeInt = 0

    @model_validator(mode="after")
    def _mlp_is_as_named(self) -> Self:
        """In transformers, these two outrank `feed_forward_proj`."""
        is_gated = self.feed_forward_proj != "relu"
        if self.is_gated_act not in (None, is_gated) or (
            self.dense_act_fn and is_gated == (self.dense_act_fn == "relu")
        ):
            raise ValueError(f"dense_act_fn and is_gated_act must agree with {self.feed_forward_proj}")
        return self


def build_t5(config: T5Config, checkpoint: Checkpoint, target: Target) -> GraphBuilder:
    """Its arithmetic is fp32 on every device, since T5's activations overflow fp16."""
    graph = T5Graph(config, checkpoint, target)
    table = graph.embedding()
    start = graph.constant(np.array([config.decoder_start_token_id]), np.int32)
    prompt, steps = graph.input("tokens", np.int32, ["tokens"]), graph.input("steps", np.int32, ["steps"])
    embedded = graph.embed(table, graph.op("Concat", prompt, start, steps, axis=0))
    prompt, nodes = graph.ops(2, "Split", embedded, graph.input("split", np.int64, [2]), axis=0)

    graph.rows = "prefix"
    positions = graph.input("positions", np.int64, ["tokens"])
    encoded = graph.stack("encoder", config.num_layers, prompt, graph.position_bias("encoder", positions))

    graph.rows = "branches"
    bias = graph.position_bias("decoder", graph.input("depths", np.int64, ["nodes"]))
    bias = graph.op("Add", bias, graph.input("ancestor_mask", np.float32, ["nodes", "nodes"]))
    decoded = graph.stack("decoder", config.num_decoder_layers or config.num_layers, nodes, bias, encoded)

    likelihoods = graph.op("LogSoftmax", graph.linear(graph.scaled(decoded), graph.head()), axis=-1)
    picked = graph.op("GatherND", likelihoods, graph.input("picks", np.int64, ["picks", 2]))
    graph.output("logits", picked, np.float32, ["picks"])
    return graph


class T5Graph(GraphBuilder):
    def __init__(self, config: T5Config, checkpoint: Checkpoint, target: Target) -> None:
        super().__init__(target)
        self._config, self._checkpoint = config, checkpoint

    def embedding(self) -> Matrix:
        return self._matrix("shared", self._config.vocab_size, self._config.d_model)

    def head(self) -> Matrix:
        if self._config.tie_word_embeddings and "lm_head.weight" not in self._checkpoint:
            return self.embedding()
        return self._matrix("lm_head", self._config.vocab_size, self._config.d_model)

    def scaled(self, decoded: str) -> str:
        """What the head multiplies."""
        config = self._config
        if (
            config.tie_word_embeddings
            if config.scale_decoder_outputs is None
            else config.scale_decoder_outputs
        ):
            return self.op("Mul", decoded, self.constant(np.array([config.d_model**-0.5])))
        return decoded

    def stack(self, side: str, layers: int, residual: str, bias: str, encoded: str | None = None) -> str:
        parts = ["SelfAttention", *(["EncDecAttention"] if encoded else []), "DenseReluDense"]
        steps = [
            (f"{side}.block.{layer}.layer.{n}", part)
            for layer in range(layers)
            for n, part in enumerate(parts)
        ]
        gains = [self._gain(f"{at}.layer_norm") for at, _ in steps] + [self._gain(f"{side}.final_layer_norm")]
        x = self.norm(residual, gains[0], self._config.layer_norm_epsilon)
        for (at, part), next_gain in zip(steps, gains[1:], strict=True):
            if part == "DenseReluDense":
                change = self._mlp(f"{at}.{part}", x)
            elif encoded and part == "EncDecAttention":
                change = self._attention(f"{at}.{part}", x, encoded, "")
            else:
                change = self._attention(f"{at}.{part}", x, x, bias)
            x, residual = self.add_norm(change, residual, next_gain, self._config.layer_norm_epsilon)
        return x

    def position_bias(self, side: str, positions: str, queries: str | None = None) -> str:
        """[1, heads, queries, keys], looked up by how far each key lies from each query.

        `queries` are their positions, shaped to broadcast against the keys'.
        """
        config, reach = self._config, self._config.relative_attention_max_distance
        name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        learnt = self._checkpoint.array(name, config.relative_attention_num_buckets, config.num_heads)
        span = np.arange(-reach, reach + 1)
        by_offset = learnt[relative_buckets(span, len(learnt), reach, side == "encoder")].T
        keys = self.op("Add", positions, self.ints(reach))
        offsets = self.op("Sub", keys, queries or self.reshape(positions, -1, 1))
        offsets = self.op("Min", self.op("Max", offsets, self.ints(0)), self.ints(2 * reach))
        return self.op("Gather", self.constant(by_offset[None]), offsets, axis=2)

    def _attention(self, at: str, x: str, context: str, bias: str) -> str:
        hidden, inner = self._config.d_model, self._config.num_heads * self._config.d_kv
        query = self.linear(x, self._matrix(f"{at}.q", inner, hidden))
        rows, self.rows = self.rows, self.rows if context == x else "prefix"
        key, value = (self.linear(context, self._matrix(f"{at}.{part}", inner, hidden)) for part in "kv")
        self.rows = rows
        batched = (self.reshape(part, 1, -1, inner) for part in (query, key, value))
        attended = self.op(
            "ms.MultiHeadAttention", *batched, "", "", bias, num_heads=self._config.num_heads, scale=1.0
        )
        return self.linear(self.reshape(attended, -1, inner), self._matrix(f"{at}.o", hidden, inner))

    def _mlp(self, at: str, x: str) -> str:
        hidden, inner = self._config.d_model, self._config.d_ff
        if self._config.feed_forward_proj == "relu":
            active = self.op("Relu", self.linear(x, self._matrix(f"{at}.wi", inner, hidden)))
        else:
            gate, up = (self.linear(x, self._matrix(f"{at}.wi_{part}", inner, hidden)) for part in "01")
            active = self.op("Mul", self.op("ms.FastGelu", gate), up)
        return self.linear(active, self._matrix(f"{at}.wo", hidden, inner))

    def _matrix(self, name: str, height: int, width: int) -> Matrix:
        return self._checkpoint.matrix(f"{name}.weight", height, width)

    def _gain(self, name: str) -> Floats:
        return self._checkpoint.array(f"{name}.weight", self._config.d_model)


def relative_buckets(
    offsets: NDArray[np.int64], count: int, reach: int, both_ways: bool
) -> NDArray[np.int64]:
    """Near distances have a bucket each; farther ones share buckets that widen geometrically."""
    per_side = count // 2 if both_ways else count
    distances = np.abs(offsets) if both_ways else np.maximum(-offsets, 0)
    near = per_side // 2
    growth = np.log2(np.maximum(distances, near) / near) / np.log2(reach / near)
    far = np.minimum(near + (growth * (per_side - near)).astype(np.int64), per_side - 1)
    buckets: NDArray[np.int64] = np.where(distances < near, distances, far)
    return buckets + per_side * (offsets > 0) if both_ways else buckets
