"""The Llama family, and the parts of it that other decoders share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt, model_validator

from nimble_worker.checkpoints.tensors import Checkpoint, Floats, Matrix
from nimble_worker.graph.attention import Attention
from nimble_worker.graph.decoder import Decoder, Layer, Mixer


class Rope(BaseModel):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: PositiveFloat = 1.0
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    def frequencies(self, head_size: int) -> Floats:
        width = int(head_size * self.partial_rotary_factor)
        plain = self.rope_theta ** -(np.arange(0, width, 2) / width)
        kept = np.full_like(plain, self.rope_type == "default")
        if self.rope_type == "llama3":
            # Fast channels keep their pace, slow ones are stretched, and those between are blended.
            turns = self.original_max_position_embeddings * plain / (2 * np.pi)
            kept = np.clip(
                (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1
            )
        return np.asarray(plain * (kept + (1 - kept) / self.factor), dtype=np.float32)


@dataclass(frozen=True)
class TensorNames:
    """What a family calls the tensors that every decoder has."""

    mixer_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    attention_out: str = "o_proj"
    final_norm: str = "norm"


_NAMES = TensorNames()


class LlamaConfig(BaseModel):
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    rope_parameters: Rope

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Before transformers 5, these stood at the top level and under `rope_scaling`."""
        rope: dict[str, Any] = {
            key: values[key] for key in ("rope_theta", "partial_rotary_factor") if key in values
        }
        rope |= values.get("rope_parameters") or values.get("rope_scaling") or {}
        return {**values, "rope_parameters": {"rope_type": rope.get("type", "default"), **rope}}

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def mlp_size(self) -> int:
        return self.intermediate_size

    @property
    def rough_parameters(self) -> int:
        return 12 * self.hidden_size**2 * self.num_hidden_layers

    def read(self, checkpoint: Checkpoint) -> Decoder:
        return self._stack(checkpoint, 0.0, lambda at, _: self._attention(checkpoint, f"{at}.self_attn"))

    def _attention(
        self, checkpoint: Checkpoint, at: str, query_parts: int = 1, names: TensorNames = _NAMES
    ) -> Attention:
        queries = self.num_attention_heads * self.head_size
        keys = (self.num_key_value_heads or self.num_attention_heads) * self.head_size
        return Attention(
            query=projection(checkpoint, f"{at}.q_proj", queries * query_parts, self.hidden_size),
            key=projection(checkpoint, f"{at}.k_proj", keys, self.hidden_size),
            value=projection(checkpoint, f"{at}.v_proj", keys, self.hidden_size),
            out=projection(checkpoint, f"{at}.{names.attention_out}", self.hidden_size, queries),
            head_size=self.head_size,
        )

    def _stack(
        self,
        checkpoint: Checkpoint,
        gain_offset: float,
        mixer: Callable[[str, int], Mixer],
        names: TensorNames = _NAMES,
    ) -> Decoder:
        hidden, inner = self.hidden_size, self.mlp_size

        def gain(name: str) -> Floats:
            return checkpoint.array(f"{name}.weight", hidden) + np.float32(gain_offset)

        def layer(index: int) -> Layer:
            at = f"model.layers.{index}"
            return Layer(
                mixer_gain=gain(f"{at}.{names.mixer_norm}"),
                mixer=mixer(at, index),
                mlp_gain=gain(f"{at}.{names.mlp_norm}"),
                gate=projection(checkpoint, f"{at}.{names.gate}", inner, hidden),
                up=projection(checkpoint, f"{at}.{names.up}", inner, hidden),
                down=projection(checkpoint, f"{at}.{names.down}", hidden, inner),
            )

        embedding = checkpoint.matrix("model.embed_tokens.weight", self.vocab_size, hidden)
        tied = self.tie_word_embeddings and "lm_head.weight" not in checkpoint
        return Decoder(
            embedding=embedding,
            layers=[layer(index) for index in range(self.num_hidden_layers)],
            final_gain=gain(f"model.{names.final_norm}"),
            head=embedding if tied else checkpoint.matrix("lm_head.weight", self.vocab_size, hidden),
            epsilon=self.rms_norm_eps,
            rotary_frequencies=self.rope_parameters.frequencies(self.head_size),
        )


def projection(checkpoint: Checkpoint, name: str, height: int, width: int) -> Matrix:
    matrix = checkpoint.matrix(f"{name}.weight", height, width)
    return (
        replace(matrix, bias=checkpoint.array(f"{name}.bias", height))
        if f"{name}.bias" in checkpoint
        else matrix
    )
