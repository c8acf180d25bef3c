"""Qwen3.5's text model: gated DeltaNet layers, with gated attention in every few."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt, model_validator

from nimble_worker.checkpoints.tensors import Checkpoint
from nimble_worker.families.llama import LlamaConfig, projection
from nimble_worker.graph.attention import Attention, HeadNorm
from nimble_worker.graph.decoder import Decoder, Mixer
from nimble_worker.graph.delta_net import DeltaNet

# Its norms store the gain less one; only the DeltaNet's own norm stores the gain itself.
_GAIN_OFFSET = 1.0


class Qwen35Config(LlamaConfig):
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    attn_output_gate: Literal[True] = True
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt = 4

    @model_validator(mode="before")
    @classmethod
    def _text_model(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"partial_rotary_factor": 0.25, **values, **values.get("text_config", {})}

    @model_validator(mode="after")
    def _every_layer_has_a_type(self) -> "Qwen35Config":
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must name each of num_hidden_layers")
        return self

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
        gains = [
            checkpoint.array(f"{at}.{part}_norm.weight", size) + np.float32(_GAIN_OFFSET) for part in "qk"
        ]
        return replace(
            plain,
            query=plain.query.select(parts[0::2]),
            gate=plain.query.select(parts[1::2]),
            head_norm=HeadNorm(gains[0], gains[1], self.rms_norm_eps),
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
