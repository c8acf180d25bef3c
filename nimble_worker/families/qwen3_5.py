"""Qwen3.5's text model: gated DeltaNet layers, with gated attention in every few."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from onnx import GraphProto
from pydantic import PositiveInt

from nimble_worker.checkpoints.tensors import Checkpoint
from nimble_worker.core.settings import GRAPH_TUNINGS
from nimble_worker.families.llama import Llama, has_head_norm, projection, rotated_channels
from nimble_worker.families.miniature import WIDTH
from nimble_worker.graph.attention import Attention
from nimble_worker.graph.builder import STATE_PREFIX, Device, Precision, Target
from nimble_worker.graph.decoder import Decoder, Mixer
from nimble_worker.graph.delta_net import DeltaNet
from nimble_worker.graph.inspection import find_node, input_shape

# Its norms store the gain less one; only the DeltaNet's own norm stores the gain itself.
_GAIN_OFFSET = 1.0


class Qwen35(Llama):
    model_types = ("qwen3_5", "qwen3_5_text")
    model_classes = ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM")
    _layer_kinds = ("linear_attention", "full_attention")
    _defaults: ClassVar[Mapping[str, float]] = {"partial_rotary_factor": 0.25}

    full_attention_interval: PositiveInt = 4
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt = 4

    def target(
        self, device: Device, precision: Precision | Literal["auto"], tunings: Sequence[str]
    ) -> Target:
        if device == "cuda":
            # GatedDeltaNet's own normalising has another epsilon than the model's. The CPU never uses it.
            tunings = [name for name in GRAPH_TUNINGS if name in (*tunings, "exact-norm")]
        return super().target(device, precision, tunings)

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        memory, window = (input_shape(graphs[0], STATE_PREFIX, part) for part in (".memory", ".window"))
        if not (memory or (has_head_norm(graphs[0]) and find_node(graphs[0], "Sigmoid"))):
            return None
        value_size, key_size = memory[-2:] or (WIDTH, WIDTH)
        plain = super().miniature(graphs) or {}
        return plain | {
            # With a half to spare, as the product is rounded down.
            "partial_rotary_factor": (rotated_channels(graphs[0]) + 0.5) / plain["head_dim"],
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": key_size,
            "linear_value_head_dim": value_size,
            "linear_conv_kernel_dim": window[-1] + 1 if window else 4,
        }

    def read(self, checkpoint: Checkpoint) -> Decoder:
        def mixer(at: str, index: int) -> Mixer:
            if self._is_attention(index):
                return self._gated_attention(checkpoint, f"{at}.self_attn")
            return self._delta_net(checkpoint, f"{at}.linear_attn")

        return self._stack(checkpoint, _GAIN_OFFSET, mixer)

    def _is_attention(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval == 0
        return self.layer_types[index] == "full_attention"

    def _gated_attention(self, checkpoint: Checkpoint, at: str) -> Attention:
        plain, size = self._attention(checkpoint, at, query_parts=2), self.head_size
        # q_proj holds, head after head, the query's rows and then the gate's.
        parts = [range(start, start + size) for start in range(0, plain.query.height, size)]
        return replace(
            plain,
            query=plain.query.select(parts[0::2]),
            gate=plain.query.select(parts[1::2]),
            head_norm=self._head_norm(checkpoint, at, "norm", _GAIN_OFFSET),
        )

    def _delta_net(self, checkpoint: Checkpoint, at: str) -> DeltaNet:
        hidden, heads = self.hidden_size, self.linear_num_value_heads
        values = heads * self.linear_value_head_dim
        channels = 2 * self.linear_num_key_heads * self.linear_key_head_dim + values
        return DeltaNet(
            qkv=projection(checkpoint, f"{at}.in_proj_qkv", channels, hidden),
            decay=projection(checkpoint, f"{at}.in_proj_a", heads, hidden),
            rate=projection(checkpoint, f"{at}.in_proj_b", heads, hidden),
            gate=projection(checkpoint, f"{at}.in_proj_z", values, hidden),
            out=projection(checkpoint, f"{at}.out_proj", hidden, values),
            kernel=checkpoint.array(f"{at}.conv1d.weight", channels, 1, self.linear_conv_kernel_dim),
            a_log=checkpoint.array(f"{at}.A_log", heads),
            dt_bias=checkpoint.array(f"{at}.dt_bias", heads),
            norm_gain=checkpoint.array(f"{at}.norm.weight", self.linear_value_head_dim),
            key_size=self.linear_key_head_dim,
            epsilon=self.rms_norm_eps,
        )
