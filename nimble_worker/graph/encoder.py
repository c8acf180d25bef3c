"""A transformer encoder on several sequences at once.

The products take the sequences' tokens end to end, a row each. Attention and pooling take them as a
padded batch: the input `rows` names the row in each of its slots, and `slots` the slot of each row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.graph.builder import GraphBuilder, Target

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]
Pooling = Literal["mean", "first"]


@dataclass(frozen=True)
class Norm:
    gain: Floats
    shift: Floats
    epsilon: float


@dataclass(frozen=True)
class Block:
    """Each norm is the one after its half's residual sum. In a pre-norm model, that is the next half's.

    With a `gate`, the MLP's activation is multiplied by that product.
    """

    query: Matrix
    key: Matrix
    value: Matrix
    out: Matrix
    after_attention: Norm
    up: Matrix
    down: Matrix
    after_mlp: Norm
    gate: Matrix | None = None


@dataclass(frozen=True)
class Dense:
    """A layer of a checkpoint's own head. `activation` is an operator, such as Tanh."""

    matrix: Matrix
    activation: str | None = None
    norm: Norm | None = None


class EncoderGraph(GraphBuilder):
    """`length` is for sequences that are all that long, and so have no padding, `rows` or `slots`."""

    def __init__(
        self, target: Target, width: int, heads: int, activation: Activation, length: int | None = None
    ) -> None:
        super().__init__(target, half_arithmetic=target.device == "cuda" and target.precision != "fp32")
        self.width, self.heads, self.length, self._activation = width, heads, length, activation
        # Added to the attention scores: [sequences or 1, heads or 1, length, length].
        self.attention_bias = "" if length else self._square(self.padding_mask())

    def padding_mask(self) -> str:
        """[sequences, 1, 1, length]: 0 for a token, and minus infinity for padding."""
        mask = self.input("mask", np.float32, ["sequences", 1, 1, "length"])
        return mask if self.dtype == np.float32 else self.cast(mask, self.dtype)

    def lookup(self, table: Matrix, name: Literal["tokens", "positions", "types"]) -> str:
        """A row for each token. A branch's tokens have the type 1, and its prefix's 0."""
        return self.embed(table, self.input(name, np.int64, ["tokens"]))

    def offsets(self) -> str:
        """[length, length]: each key's position less each query's."""
        columns = self.input("columns", np.int64, ["length"])
        return self.op("Sub", columns, self.reshape(columns, -1, 1))

    def batched(self, x: str, width: int) -> str:
        """From [tokens, width] to [sequences, length, width]. Padding repeats its sequence's first row."""
        if self.length:
            return self.reshape(x, -1, self.length, width)
        return self.op("Gather", x, self.input("rows", np.int64, ["sequences", "length"]), axis=0)

    def unbatched(self, x: str) -> str:
        x = self.reshape(x, -1, self.width)
        return x if self.length else self.op("Gather", x, self.input("slots", np.int64, ["tokens"]), axis=0)

    def attend(self, layer: int, query: str, key: str, value: str) -> str:
        """All four are [sequences, length, width]. A family with attention of its own overrides this."""
        return self.op(
            "ms.MultiHeadAttention", query, key, value, "", "", self.attention_bias, num_heads=self.heads
        )

    def stack(
        self, x: str, blocks: Sequence[Block], pooling: Pooling | None, residual: str | None = None
    ) -> str:
        """[sequences, width], or with no `pooling` each token's row. `x` is normalised already.

        A pre-norm model gives `residual`, the stream that its blocks add to and that is never normalised.
        """
        is_pre_norm, residual = residual is not None, residual or x
        for layer, block in enumerate(blocks):
            attended = self.attend(layer, *self._projections(x, block))
            if pooling == "first" and layer == len(blocks) - 1:
                # No other token's row is read from here on.
                self.rows, attended = "branches", self._first(attended)
                residual = self._first(self.batched(residual, self.width))
            else:
                attended = self.unbatched(attended)
            x, residual = self._add(attended, block.out, residual, block.after_attention, is_pre_norm)
            x, residual = self._add(self._mlp(x, block), block.down, residual, block.after_mlp, is_pre_norm)
        return self.mean(x) if pooling == "mean" else x

    def mean(self, x: str) -> str:
        """From [tokens, width] to [sequences, width]."""
        if self.length:
            shares = self.constant(np.full((1, self.length), 1 / self.length))
        else:
            shares = self.op("Softmax", self.reshape(self.padding_mask(), 0, 1, -1), axis=-1)
        return self.reshape(self.op("MatMul", shares, self.batched(x, self.width)), -1, self.width)

    def layer_norm(self, x: str, norm: Norm) -> str:
        gain, shift = self.constant(norm.gain), self.constant(norm.shift)
        return self.op("LayerNormalization", x, gain, shift, axis=-1, epsilon=norm.epsilon)

    def read_out(self, pooled: str, head: Sequence[Dense]) -> None:
        """The graph's output. A head is small, so it stays in fp32 whatever the precision."""
        x = pooled if self.dtype == np.float32 else self.cast(pooled, np.float32)
        self.dtype = np.float32
        for layer in head:
            x = self.exact_linear(x, layer.matrix)
            if layer.matrix.bias is not None:
                x = self.op("Add", x, self.constant(layer.matrix.bias))
            x = self.op(layer.activation, x) if layer.activation else x
            x = self.layer_norm(x, layer.norm) if layer.norm else x
        self.output("logits", x, np.float32, ["sequences", "outputs"])

    def _square(self, mask: str) -> str:
        return self.op("Expand", mask, self.op("Shape", self.op("Transpose", mask, perm=[0, 1, 3, 2])))

    def _first(self, batched: str) -> str:
        return self.reshape(self.op("Gather", batched, self.ints(0), axis=1), -1, self.width)

    def _projections(self, x: str, block: Block) -> list[str]:
        product = self.batched(self.linear(x, block.query, block.key, block.value), 3 * self.width)
        return self.ops(3, "Split", product, axis=2, num_outputs=3)

    def _mlp(self, x: str, block: Block) -> str:
        if self._activation == "relu":
            active = self.op("Relu", self.linear(x, block.up))
        else:
            product = self._product(x, block.up)
            exact = "ms.BiasGelu" if len(product) == 2 else "ms.Gelu"
            active = self.op(exact if self._activation == "gelu" else "ms.FastGelu", *product)
        return self.op("Mul", active, self.linear(x, block.gate)) if block.gate else active

    def _add(self, x: str, matrix: Matrix, residual: str, norm: Norm, is_pre_norm: bool) -> tuple[str, str]:
        """The next half's input, and its residual."""
        product, *bias = self._product(x, matrix)
        kind = "ms.SkipLayerNormalization"
        inputs = (product, residual, self.constant(norm.gain), self.constant(norm.shift), *bias)
        if is_pre_norm:
            return self.skip_norm(kind, *inputs, epsilon=norm.epsilon)
        normed = self.op(kind, *inputs, epsilon=norm.epsilon)
        return normed, normed

    def _product(self, x: str, matrix: Matrix) -> list[str]:
        """And its bias, if it has one, for a fused operator to add: that saves a pass over memory."""
        product = self.linear(x, replace(matrix, bias=None))
        return [product] if matrix.bias is None else [product, self.constant(matrix.bias)]
