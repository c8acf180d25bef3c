"""LFM2: gated short convolutions, with attention in a few layers. LFM2-VL adds a vision tower."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from nimble_worker.checkpoints.tensors import Checkpoint
from nimble_worker.families.lfm2.vision_tower import VisionTower
from nimble_worker.families.llama import LlamaConfig, TensorNames, projection
from nimble_worker.graph.attention import Attention, HeadNorm
from nimble_worker.graph.decoder import Decoder, Mixer
from nimble_worker.graph.short_conv import ShortConv

_NAMES = TensorNames(
    mixer_norm="operator_norm",
    mlp_norm="ffn_norm",
    gate="feed_forward.w1",
    up="feed_forward.w3",
    down="feed_forward.w2",
    attention_out="out_proj",
    final_norm="embedding_norm",
)
_DEFAULT_ROPE_THETA = 1e6


class Lfm2Config(LlamaConfig):
    """Where a setting has two names, the first wins, as it does in transformers."""

    intermediate_size: PositiveInt = Field(
        12288, validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    rms_norm_eps: PositiveFloat = Field(1e-5, validation_alias="norm_eps")
    num_key_value_heads: PositiveInt = 8
    max_position_embeddings: PositiveInt = 128_000
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: PositiveInt = 256
    taps: int = Field(3, ge=2, validation_alias="conv_L_cache")
    conv_bias: bool = False
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_model(cls, values: dict[str, Any]) -> dict[str, Any]:
        lifted = {"rope_theta": _DEFAULT_ROPE_THETA, **values, **values.get("text_config", {})}
        return lifted | {"model_type": values.get("model_type")}

    @model_validator(mode="after")
    def _every_layer_has_a_type(self) -> "Lfm2Config":
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must name each of num_hidden_layers")
        return self

    @property
    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        size = int(self.block_ffn_dim_multiplier * size)
        return size + -size % self.block_multiple_of

    @property
    def rough_parameters(self) -> int:
        return (4 * self.hidden_size + 3 * self.mlp_size) * self.hidden_size * self.num_hidden_layers

    def read(self, checkpoint: Checkpoint) -> Decoder:
        def mixer(at: str, index: int) -> Mixer:
            if self._is_attention(index):
                return self._normed_attention(checkpoint, f"{at}.self_attn")
            return self._short_conv(checkpoint, f"{at}.conv")

        return self._stack(checkpoint, 0.0, mixer, _NAMES)

    def _is_attention(self, index: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[index] == "full_attention"
        return self.full_attn_idxs is None or index in self.full_attn_idxs

    def _normed_attention(self, checkpoint: Checkpoint, at: str) -> Attention:
        query, key = (checkpoint.array(f"{at}.{part}_layernorm.weight", self.head_size) for part in "qk")
        plain = self._attention(checkpoint, at, names=_NAMES)
        return replace(plain, head_norm=HeadNorm(query, key, self.rms_norm_eps))

    def _short_conv(self, checkpoint: Checkpoint, at: str) -> ShortConv:
        hidden = self.hidden_size
        stacked = projection(checkpoint, f"{at}.in_proj", 3 * hidden, hidden)
        input_gate, output_gate, signal = (
            stacked.select([range(part * hidden, (part + 1) * hidden)]) for part in range(3)
        )
        return ShortConv(
            input_gate=input_gate,
            output_gate=output_gate,
            signal=signal,
            out=projection(checkpoint, f"{at}.out_proj", hidden, hidden),
            kernel=checkpoint.array(f"{at}.conv.weight", hidden, 1, self.taps),
            bias=checkpoint.array(f"{at}.conv.bias", hidden) if self.conv_bias else None,
        )


class Lfm2VlConfig(Lfm2Config, VisionTower):
    """The text model's settings are lifted out of `text_config`, to stand beside the tower's."""

    @property
    def rough_parameters(self) -> int:
        return super().rough_parameters + self.vision_config.rough_parameters
