"""LFM2: gated short convolutions, with attention in a few layers. LFM2-VL adds a vision tower."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from onnx import GraphProto
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

from nimble_worker.checkpoints.tensors import Checkpoint
from nimble_worker.engine.decoder_runner import DecoderSpec
from nimble_worker.families.family import (
    GRAPH_FILE,
    VISION_GRAPH_FILE,
    VISION_WEIGHTS_FILE,
    Description,
    ModelFiles,
)
from nimble_worker.families.lfm2.contract import Lfm2Contract, chat_layout, read_contract
from nimble_worker.families.lfm2.tiling import Tiling
from nimble_worker.families.lfm2.tower_runner import TowerSpec
from nimble_worker.families.lfm2.vision_tower import VisionTower, build_vision_tower
from nimble_worker.families.llama import Llama, TensorNames, has_head_norm, projection
from nimble_worker.families.miniature import WIDTH, random_plan
from nimble_worker.graph.attention import Attention
from nimble_worker.graph.builder import STATE_PREFIX, GraphBuilder, Target
from nimble_worker.graph.decoder import Decoder, Mixer, build_decoder
from nimble_worker.graph.inspection import attribute, find_node, initializer, input_shape
from nimble_worker.graph.short_conv import ShortConv
from nimble_worker.prompts.plan import Layout, Plan, Tokenizer, Tokens

_NAMES = TensorNames(
    mixer_norm="operator_norm",
    mlp_norm="ffn_norm",
    gate="feed_forward.w1",
    up="feed_forward.w3",
    down="feed_forward.w2",
    attention_out="out_proj",
    final_norm="embedding_norm",
)


class Lfm2(Llama):
    """Where a setting has two names, the first wins, as it does in transformers."""

    model_types: ClassVar[tuple[str, ...]] = ("lfm2",)
    model_classes = ("Lfm2ForCausalLM",)
    contracts: ClassVar[Mapping[str, type[BaseModel]]] = {"chat": Lfm2Contract}
    _layer_kinds = ("conv", "full_attention")
    _defaults: ClassVar[Mapping[str, float]] = {"rope_theta": 1e6}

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
    full_attn_idxs: list[int] | None = None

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

    def _chat_contract(self, files: ModelFiles) -> Lfm2Contract:
        base = ModelFiles(files.weights)
        return read_contract(base, base.json("config.json"))

    @classmethod
    def layout(cls, description: Description, tokenizer: Tokenizer) -> Layout:
        if isinstance(description.contract, Lfm2Contract):
            return chat_layout(description.contract, tokenizer)
        return super().layout(description, tokenizer)

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        window = input_shape(graphs[0], STATE_PREFIX, ".window")
        if not (window or has_head_norm(graphs[0])):
            return None
        return (super().miniature(graphs) or {}) | {
            "layer_types": ["conv", "full_attention"],
            "conv_L_cache": window[-1] + 1 if window else 3,
            "block_auto_adjust_ff_dim": False,
        }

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
        plain = self._attention(checkpoint, at, names=_NAMES)
        return replace(plain, head_norm=self._head_norm(checkpoint, at, "layernorm"))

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


class Lfm2Vl(Lfm2, VisionTower):
    """The text model's settings are lifted out of `text_config`, to stand beside the tower's."""

    model_types = ("lfm2_vl", "lfm2-vl")
    model_classes = ("Lfm2VlForConditionalGeneration",)
    extra_files = (VISION_GRAPH_FILE, VISION_WEIGHTS_FILE)

    @property
    def rough_parameters(self) -> int:
        return super().rough_parameters + self.vision_config.rough_parameters

    def graphs(
        self, checkpoint: Checkpoint, target: Target, code_ids: Sequence[int], max_tokens: int
    ) -> dict[str, GraphBuilder]:
        return {
            GRAPH_FILE: build_decoder(self.read(checkpoint), target, code_ids, max_tokens, images=True),
            VISION_GRAPH_FILE: build_vision_tower(self, checkpoint, target, self.hidden_size),
        }

    @classmethod
    def runner_spec(
        cls, folder: Path, description: Description, cached_prefixes: Sequence[Tokens]
    ) -> DecoderSpec:
        contract = description.contract
        tiling = contract.sight.tiling if isinstance(contract, Lfm2Contract) and contract.sight else Tiling()
        tower = TowerSpec(folder / VISION_GRAPH_FILE, tiling.max_num_patches)
        return replace(super().runner_spec(folder, description, cached_prefixes), vision=tower)

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        tower = graphs[-1]
        if not (
            input_shape(tower, "position_shares") and (attention := find_node(tower, "MultiHeadAttention"))
        ):
            return None
        # Its bias holds those of the queries, keys and values.
        width = initializer(tower, attention.input[3]).dims[0] // 3
        return (super().miniature(graphs) or {}) | {
            "projector_hidden_size": WIDTH,
            "projector_hidden_act": "gelu" if find_node(tower, "Gelu") else "gelu_pytorch_tanh",
            "vision_config": {
                "hidden_size": 2 * width // attribute(attention, "num_heads"),
                "intermediate_size": WIDTH,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "patch_size": 8,
                "num_patches": 16,
                "hidden_act": "gelu" if find_node(tower, "BiasGelu") else "gelu_pytorch_tanh",
            },
        }

    def trial_plan(self, block: int) -> Plan:
        return random_plan(block, self.vision_config.patch_size * self.downsample_factor)
