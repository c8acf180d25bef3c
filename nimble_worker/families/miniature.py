"""The weights and the job of a model that is small enough to check a device with.

Each family gives the config. The sizes of heads and a convolution's taps are those of the model that will
serve, as they decide which kernel an operator takes.
"""

import zlib
from collections.abc import Sequence
from math import prod

import numpy as np
from onnx import GraphProto, TensorProto

from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.graph.builder import Precision, Target
from nimble_worker.graph.inspection import attribute, find_node
from nimble_worker.graph.weights_file import INT8_BLOCK
from nimble_worker.prompts.plan import Plan, Tile, Tokens, Tree

VOCABULARY, WIDTH = 64, 128

# Prefixes and their branches. Attention and the delta rule each take another kernel for long ones than
# for short ones. The first forks at its very end, where a branch of one token reads the convolution's state.
# A shape comes twice so that a CUDA graph is replayed.
_SHAPES = ((64, (1, 4, 9)), (261, (33, 40)), (261, (33, 40)))
_TILE_ROWS, _TILE_COLUMNS = 6, 8


def random_plan(cached_tokens: int, pixels_a_token: int = 0) -> Plan:
    """With `pixels_a_token`, the side of an image token's square, each prefix ends in a tile."""
    random = np.random.RandomState(0)

    def tokens(count: int) -> Tokens:
        return tuple(random.randint(VOCABULARY, size=count).tolist())

    def tiles(end: int) -> tuple[Tile, ...]:
        shape = (_TILE_ROWS * pixels_a_token, _TILE_COLUMNS * pixels_a_token, 3)
        return (Tile(random.randint(256, size=shape, dtype=np.uint8), end - _TILE_ROWS * _TILE_COLUMNS),)

    cached, trees = tokens(cached_tokens), []
    for prefix_tokens, lengths in _SHAPES:
        prefix, branches = cached + tokens(prefix_tokens), tuple(map(tokens, lengths))
        trees.append(Tree(prefix, branches, cached_tokens, tiles(len(prefix)) if pixels_a_token else ()))
    return Plan(tuple(trees))


def target_of(graphs: Sequence[GraphProto]) -> Target:
    """What these CUDA graphs were built for, as far as it chooses their operators."""
    graph, *towers = graphs
    tunings = ["fused-projections" for tower in towers if find_node(tower, "Split")]
    if (delta_rule := find_node(graph, "GatedDeltaNet")) and not attribute(delta_rule, "qk_l2_norm"):
        tunings.append("exact-norm")
    precision: Precision = (
        "fp16" if any(t.data_type == TensorProto.FLOAT16 for t in graph.initializer) else "fp32"
    )
    return Target("cuda", "int8" if find_node(graph, "MatMulNBits") else precision, tuple(tunings))


class MiniatureCheckpoint:
    """Seeded weights, with which a fault in any one operator reaches the logits.

    fp16 and int8 store its matrices exactly, so one reference in fp32 serves every precision.
    """

    def __contains__(self, name: str) -> bool:
        return True

    def matrix(self, name: str, height: int, width: int) -> Matrix:
        steps = _random(name).randint(-127, 128, (height, width))
        steps[:, ::INT8_BLOCK] = np.where(steps[:, ::INT8_BLOCK] < 0, -127, 127)
        # A power of two, near what keeps a product's variance that of its input.
        step = 2.0 ** np.round(np.log2(_loudness(name, width) / steps.std()))
        values = (steps * step).astype(np.float32)
        return Matrix(name, (range(height),), width, lambda rows: values[rows.start : rows.stop])

    def array(self, name: str, *shape: int) -> Floats:
        if name.endswith("A_log"):
            # Slow decay, so that the prefix's memory reaches a branch's end.
            return np.linspace(-5, -2, prod(shape), dtype=np.float32)
        is_gain = len(shape) == 1 and name.endswith((".weight", ".lambda1"))
        deviation = 0.1 if len(shape) == 1 else 0.5
        return _random(name).normal(is_gain, deviation, shape).astype(np.float16).astype(np.float32)


def _random(name: str) -> np.random.RandomState:
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    return np.random.RandomState(zlib.crc32(name.encode()))


def _loudness(name: str, width: int) -> float:
    if name.endswith(("embed_tokens.weight", "shared.weight", "lm_head.weight")):
        return 1.0
    # Attention averages its values, and a fault with them, unless it is sharp and its output loud.
    # T5 does not scale its scores, so its queries are quieter.
    is_attention = name.endswith(("q_proj.weight", "self_attn.out_proj.weight"))
    gain = 0.25 if name.endswith(".q.weight") else 2.0 if is_attention else 1.0
    return float(gain / np.sqrt(width))
