"""A transformer encoder on several sequences at once.

The products take the sequences' tokens end to end, a row each. Attention and pooling take them as a
padded batch: the input `rows` names the row in each of its slots, and `slots` the slot of each row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from onnx import numpy_helper

from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.graph import w8a8
from nimble_worker.graph.builder import GraphBuilder, Target

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]
Pooling = Literal["mean", "first"]

# The constant that has a row for each head, where no operator states their number.
HEADS = "heads"
# In a narrower model, mixing across a row's parts costs a twentieth of the time and gains little.
_NARROWEST_TO_MIX_PARTS = 512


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
        self._zero_points: dict[str, str] = {}
        self._rotates = True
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
            attended = self._attention(layer, self.linear(x, block.query, block.key, block.value))
            if pooling == "first" and layer == len(blocks) - 1:
                # No other token's row is read from here on.
                self.rows, attended = "branches", self._first(attended)
                residual = self._first(self.batched(residual, self.width))
            else:
                attended = self.unbatched(attended)
            # Attention's output has no outliers to spread, so in w8a8 a rotation would only cost time.
            self._rotates = False
            x, residual = self._add(attended, block.out, residual, block.after_attention, is_pre_norm)
            self._rotates = True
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
        return self.op("Expand", mask, self.op("Shape", self.reshape(mask, 0, 1, -1, 1)))

    def _first(self, batched: str) -> str:
        return self.reshape(self.op("Gather", batched, self.ints(0), axis=1), -1, self.width)

    def _attention(self, layer: int, projected: str) -> str:
        if self.length or self.target.device != "cpu" or type(self).attend is not EncoderGraph.attend:
            batch = self.batched(projected, 3 * self.width)
            return self.attend(layer, *self.ops(3, "Split", batch, axis=2, num_outputs=3))
        # One gather pads, splits and transposes. On short texts the fused operator spends most on copies.
        size = self.width // self.heads
        by_head = self.reshape(projected, -1, size)
        query, key, value = (self.op("Gather", by_head, rows, axis=0) for rows in self._head_rows)
        scores = self.op("ms.FusedMatMul", query, key, transB=1, alpha=size**-0.5)
        shares = self.op("Softmax", self.op("Add", scores, self.attention_bias), axis=-1)
        mixed = self.op("Transpose", self.op("MatMul", shares, value), perm=[0, 2, 1, 3])
        return self.reshape(mixed, 0, 0, -1)

    @cached_property
    def _head_rows(self) -> list[str]:
        """Where the queries, keys and values lie in their product, as [sequences, heads, length]."""
        rows = self.reshape(self.input("rows", np.int64, ["sequences", "length"]), 0, 1, -1)
        heads = self._inline(HEADS, np.arange(self.heads)[:, None])
        queries = self.op("Add", self.op("Mul", rows, self.ints(3 * self.heads)), heads)
        return [queries, *(self.op("Add", queries, self.ints(part * self.heads)) for part in (1, 2))]

    def _mlp(self, x: str, block: Block) -> str:
        if self._activation == "relu":
            active = self.op("Relu", self.linear(x, block.up))
        else:
            product = self._product(x, block.up)
            exact = "ms.BiasGelu" if len(product) == 2 else "ms.Gelu"
            # The faster form is off by 0.0005 at most, far less than one of w8a8's steps.
            is_exact = self._activation == "gelu" and self.target.precision != "w8a8"
            active = self.op(exact if is_exact else "ms.FastGelu", *product)
        return self.op("Mul", active, self.linear(x, block.gate)) if block.gate else active

    def _add(self, x: str, matrix: Matrix, residual: str, norm: Norm, is_pre_norm: bool) -> tuple[str, str]:
        """The next half's input, and its residual."""
        if self.target.device == "cpu":
            # There the fused operator takes six times as long.
            total = self.op("Add", self.linear(x, matrix), residual)
            normed = self.layer_norm(total, norm)
            return normed, total if is_pre_norm else normed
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

    def _rotation(self, width: int) -> w8a8.Rotation:
        widest = super()._rotation(width) if self._rotates else w8a8.Rotation(1, 1)
        return widest if self.width >= _NARROWEST_TO_MIX_PARTS else widest._replace(parts=1)

    def _quantized_rows(self, x: str, width: int, rotation: w8a8.Rotation) -> tuple[str, str]:
        """In fewer nodes than a decoder's, as on a short text each costs more than its arithmetic.

        It has no guard against a lone NaN: the weights are finite, and a norm spreads any over its whole row.
        """
        x = self._rotated(x, width, rotation) if rotation.block > 1 else x
        step = self._inline("step", np.array(1 / w8a8.LARGEST_STEP, np.float32))
        scales = self.op("Mul", self.op("ReduceMax", self.op("Abs", x), self.ints(1)), step)
        if self.rows not in self._zero_points:
            zero = numpy_helper.from_array(np.array([w8a8.ZERO_POINT], np.uint8))
            self._zero_points[self.rows] = self.op("ConstantOfShape", self.op("Shape", scales), value=zero)
        zeros = self._zero_points[self.rows]
        return self.op("QuantizeLinear", x, scales, zeros, axis=1, block_size=width), scales
