"""A model small enough to check a device with, which has the operators of the one that will serve.

It is read off that model's graph, since a built folder has no config. The sizes of heads and the
convolution's taps are the model's own, as they decide which kernel an operator takes.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.families.registry import Architecture, architecture_from
from nimble_worker.graph.builder import CACHE_PREFIX, STATE_PREFIX, Precision, Target
from nimble_worker.graph.weights_file import INT8_BLOCK

VOCABULARY = 64
PATCH, PATCHES_ACROSS_TOKEN = 8, 2

_WIDTH = 128
_QUERY_GAIN_INPUT = 12  # of PagedAttention


@dataclass(frozen=True)
class Miniature:
    architecture: Architecture
    target: Target

    @classmethod
    def of(cls, graph: GraphProto, tower: GraphProto | None = None) -> "Miniature":
        """`graph` and `tower` are of our own making, for CUDA."""
        is_t5 = any(value.name == "picks" for value in graph.input)
        config = _t5(graph) if is_t5 else _decoder(graph)
        tunings = ["fused-projections"] if tower and _node(tower, "Split") else []
        if (delta_rule := _node(graph, "GatedDeltaNet")) and not _attribute(delta_rule, "qk_l2_norm"):
            tunings.append("exact-norm")
        if tower:
            config |= _tower(tower)
        return cls(architecture_from(config), Target("cuda", _precision(graph), tuple(tunings)))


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
        is_gain = len(shape) == 1 and name.endswith(".weight")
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


def _decoder(graph: GraphProto) -> dict[str, Any]:
    cache = _input_shape(graph, CACHE_PREFIX, ".keys")
    memory, window = (_input_shape(graph, STATE_PREFIX, part) for part in (".memory", ".window"))
    attention = _node(graph, "PagedAttention")
    group = _attribute(attention, "num_heads") // _attribute(attention, "kv_num_heads") if attention else 2
    # The table of cosines comes first, with a column for each pair of rotated channels.
    rotated = 2 * graph.initializer[0].dims[1]
    head_size = cache[-1] if cache else rotated
    config: dict[str, Any] = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2 * group,
        "num_key_value_heads": 2,
        "head_dim": head_size,
        # With a half to spare, as the product is rounded down.
        "partial_rotary_factor": (rotated + 0.5) / head_size,
        "tie_word_embeddings": False,
    }
    has_head_norm = bool(attention and attention.input[_QUERY_GAIN_INPUT])
    if memory or (has_head_norm and _node(graph, "Sigmoid")):
        value_size, key_size = memory[-2:] or (_WIDTH, _WIDTH)
        return config | {
            "model_type": "qwen3_5",
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": key_size,
            "linear_value_head_dim": value_size,
            "linear_conv_kernel_dim": window[-1] + 1 if window else 4,
        }
    if window or has_head_norm:
        return config | {
            "model_type": "lfm2",
            "layer_types": ["conv", "full_attention"],
            "conv_L_cache": window[-1] + 1 if window else 3,
            "block_auto_adjust_ff_dim": False,
        }
    return config


def _tower(tower: GraphProto) -> dict[str, Any]:
    attention = next(node for node in tower.node if node.op_type == "MultiHeadAttention")
    # Its bias holds those of the queries, keys and values.
    width = _weights(tower)[attention.input[3]].dims[0] // 3
    return {
        "model_type": "lfm2_vl",
        "downsample_factor": PATCHES_ACROSS_TOKEN,
        "projector_hidden_size": _WIDTH,
        "projector_hidden_act": "gelu" if _node(tower, "Gelu") else "gelu_pytorch_tanh",
        "vision_config": {
            "hidden_size": 2 * width // _attribute(attention, "num_heads"),
            "intermediate_size": _WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "patch_size": PATCH,
            "num_patches": 16,
            "hidden_act": "gelu" if _node(tower, "BiasGelu") else "gelu_pytorch_tanh",
        },
    }


def _t5(graph: GraphProto) -> dict[str, Any]:
    attention = next(node for node in graph.node if node.op_type == "MultiHeadAttention")
    queries = next(node for node in graph.node if attention.input[0] in node.output)
    width = np.frombuffer(_weights(graph)[queries.input[1]].raw_data, np.int64)[-1]
    return {
        "model_type": "t5",
        "vocab_size": VOCABULARY,
        "d_model": _WIDTH,
        "d_ff": _WIDTH,
        "d_kv": int(width) // _attribute(attention, "num_heads"),
        "num_heads": 2,
        "num_layers": 1,
        "feed_forward_proj": "relu" if _node(graph, "Relu") else "gated-gelu",
        "scale_decoder_outputs": True,
    }


def _precision(graph: GraphProto) -> Precision:
    if _node(graph, "MatMulNBits"):
        return "int8"
    return "fp16" if any(t.data_type == TensorProto.FLOAT16 for t in graph.initializer) else "fp32"


def _node(graph: GraphProto, kind: str) -> NodeProto | None:
    return next((node for node in graph.node if node.op_type == kind), None)


def _attribute(node: NodeProto, name: str) -> int:
    return int(next(attribute.i for attribute in node.attribute if attribute.name == name))


def _weights(graph: GraphProto) -> Mapping[str, TensorProto]:
    return {tensor.name: tensor for tensor in graph.initializer}


def _input_shape(graph: GraphProto, prefix: str, suffix: str) -> list[int]:
    """That of the first input so named; empty if there is none."""
    named = (value for value in graph.input if value.name.startswith(prefix) and value.name.endswith(suffix))
    return next(([size.dim_value for size in value.type.tensor_type.shape.dim] for value in named), [])
