"""The Llama family, and the parts of it that other decoders share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from onnx import GraphProto
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

from nimble_worker.checkpoints.tensors import Checkpoint, Floats, Matrix
from nimble_worker.families.decoder import DecoderFamily
from nimble_worker.families.miniature import VOCABULARY, WIDTH
from nimble_worker.graph.attention import Attention, HeadNorm
from nimble_worker.graph.builder import CACHE_PREFIX
from nimble_worker.graph.decoder import Decoder, Layer, Mixer
from nimble_worker.graph.inspection import attribute, find_node, input_shape

# Images' positions have three axes. For text they are all alike, so these change nothing.
_UNUSED_ROPE_KEYS = ("type", "mrope_section", "mrope_interleaved")


class Rope(BaseModel):
    model_config = ConfigDict(extra="forbid")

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
_QUERY_GAIN_INPUT = 12  # of PagedAttention


class Llama(DecoderFamily):
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    model_classes: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)
    _layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention",)
    # Of the rope's settings, where the family's differ from Llama's.
    _defaults: ClassVar[Mapping[str, float]] = {}

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    layer_types: Sequence[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A config may nest its text model. Before transformers 5, rope's settings stood at the top level."""
        values = {**cls._defaults, **values, **values.get("text_config", {})} | {
            key: values.get(key) for key in ("model_type", "architectures")
        }
        rope: dict[str, Any] = {
            key: values[key] for key in ("rope_theta", "partial_rotary_factor") if key in values
        }
        rope |= values.get("rope_scaling") or values.get("rope_parameters") or {}
        used = {key: value for key, value in rope.items() if key not in _UNUSED_ROPE_KEYS}
        return {**values, "rope_parameters": {"rope_type": rope.get("type", "default"), **used}}

    @model_validator(mode="after")
    def _every_layer_has_a_type(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must name each of num_hidden_layers")
        if unknown := set(self.layer_types or ()) - set(self._layer_kinds):
            raise ValueError(f"layer_types: {min(unknown)!a} is not {' or '.join(self._layer_kinds)}")
        return self

    @model_validator(mode="after")
    def _rotates_as_the_family_does(self) -> Self:
        if self.rope_parameters.partial_rotary_factor != 1 and "partial_rotary_factor" not in self._defaults:
            raise ValueError(f"partial_rotary_factor must be 1: {self.model_type} rotates whole heads")
        return self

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

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        graph = graphs[0]
        cache, attention = input_shape(graph, CACHE_PREFIX, ".keys"), find_node(graph, "PagedAttention")
        group = attribute(attention, "num_heads") // attribute(attention, "kv_num_heads") if attention else 2
        return {
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 2,
            "num_attention_heads": 2 * group,
            "num_key_value_heads": 2,
            "head_dim": cache[-1] if cache else rotated_channels(graph),
            "tie_word_embeddings": False,
        }

    def _head_norm(self, checkpoint: Checkpoint, at: str, name: str, gain_offset: float = 0.0) -> HeadNorm:
        query, key = (checkpoint.array(f"{at}.{part}_{name}.weight", self.head_size) for part in "qk")
        return HeadNorm(query + np.float32(gain_offset), key + np.float32(gain_offset), self.rms_norm_eps)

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


def has_head_norm(graph: GraphProto) -> bool:
    attention = find_node(graph, "PagedAttention")
    return bool(attention and attention.input[_QUERY_GAIN_INPUT])


def rotated_channels(graph: GraphProto) -> int:
    """The table of cosines comes first, with a column for each pair of them."""
    return 2 * graph.initializer[0].dims[1]
