"""A pre-norm decoder that runs a prefix and its branches together, and reads each branch's end.

Its tokens come packed on one axis: the prefix, then branch after branch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.core.errors import ModelError
from nimble_worker.graph.builder import CACHE_PREFIX, NEXT_SUFFIX, STATE_PREFIX, GraphBuilder, Shape, Target

# RotaryEmbedding refuses a run that is longer than its tables, whatever its positions. A run can
# pack 1,024 tokens of branches, and their padding, after nearly the longest prompt.
_SPARE_POSITIONS = 1024 + 64


class DecoderGraph(GraphBuilder):
    """The builder, with what every layer of one decoder shares."""

    def __init__(self, target: Target, frequencies: Floats, max_tokens: int) -> None:
        super().__init__(target, half_arithmetic=target.device == "cuda")
        positions = np.arange(max_tokens + _SPARE_POSITIONS, dtype=np.float32)
        angles = np.outer(positions, frequencies).astype(np.float64)
        self.cos, self.sin = self.constant(np.cos(angles)), self.constant(np.sin(angles))
        self.rotary_width = 2 * len(frequencies)

    def halves(self, value: str, axis: int = 0) -> list[str]:
        """The prefix's tokens, and the branches'."""
        return self.ops(2, "Split", value, self.input("split", np.int64, [2]), axis=axis)

    def state(self, name: str, dtype: object, shape: Shape) -> str:
        """What earlier tokens left behind; zeros before the first."""
        return self.input(STATE_PREFIX + name, dtype, shape)

    def cache(self, name: str, shape: Shape) -> str:
        """Blocks that an operator updates in place."""
        return self.input(CACHE_PREFIX + name, self.dtype, shape)

    def carry(self, name: str, value: str, dtype: object, shape: Shape) -> None:
        """Offer `value` as the next run's input `name`."""
        self.output(name + NEXT_SUFFIX, value, dtype, shape)


class Mixer(Protocol):
    """The part of a layer in which tokens see each other."""

    @property
    def out(self) -> Matrix: ...

    def mix(self, graph: DecoderGraph, x: str, name: str) -> str:
        """Everything up to the output projection."""


@dataclass(frozen=True)
class Layer:
    mixer_gain: Floats
    mixer: Mixer
    mlp_gain: Floats
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    layers: Sequence[Layer]
    final_gain: Floats
    head: Matrix
    epsilon: float
    rotary_frequencies: Floats


def build_decoder(
    model: Decoder, target: Target, code_ids: Sequence[int], max_tokens: int, *, images: bool = False
) -> GraphBuilder:
    if max(code_ids) >= model.head.height:
        raise ModelError(
            f"the tokenizer is not this model's: it has ids beyond its {model.head.height} tokens"
        )
    graph = DecoderGraph(target, model.rotary_frequencies, max_tokens)
    residual = graph.embed(model.embedding, graph.input("tokens", np.int32, ["tokens"]))
    if images:
        residual = _with_images(graph, residual, model.embedding.width)
    x = graph.norm(residual, model.layers[0].mixer_gain, model.epsilon)
    next_gains = [*(layer.mixer_gain for layer in model.layers[1:]), model.final_gain]
    for index, (layer, next_gain) in enumerate(zip(model.layers, next_gains, strict=True)):
        mixed = layer.mixer.mix(graph, x, str(index))
        if index == len(model.layers) - 1:
            # From here on, only the tokens that are read matter.
            ends = graph.input("branch_ends", np.int32, ["branches"])
            mixed, residual = (graph.op("Gather", value, ends, axis=0) for value in (mixed, residual))
        x, residual = graph.add_norm(
            graph.linear(mixed, layer.mixer.out), residual, layer.mlp_gain, model.epsilon
        )
        x, residual = graph.add_norm(_mlp(graph, x, layer), residual, next_gain, model.epsilon)
    head = model.head.select(range(code, code + 1) for code in code_ids)
    graph.output("logits", graph.exact_linear(x, head), np.float32, ["branches", len(code_ids)])
    return graph


def _with_images(graph: DecoderGraph, embedded: str, width: int) -> str:
    """Each token takes its own embedding, or one of the image rows that are numbered after those."""
    rows = graph.input("image_rows", graph.dtype, ["image_tokens", width])
    sources = graph.input("token_sources", np.int32, ["tokens"])
    return graph.op("Gather", graph.op("Concat", embedded, rows, axis=0), sources, axis=0)


def _mlp(graph: DecoderGraph, x: str, layer: Layer) -> str:
    if graph.target.device == "cuda":
        hidden = graph.op("ms.SwiGLU", graph.linear(x, layer.gate, layer.up))
    else:
        # The CPU has no SwiGLU, and splitting one product would copy it. With alpha 1 this is SiLU.
        gate = graph.op("ms.QuickGelu", graph.linear(x, layer.gate), alpha=1.0)
        hidden = graph.op("Mul", gate, graph.linear(x, layer.up))
    return graph.linear(hidden, layer.down)
