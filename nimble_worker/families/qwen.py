"""Qwen2, Qwen2.5 and dense Qwen3: Llama's layers, with biases or with a norm on each head."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import BaseModel, PositiveInt

from nimble_worker.checkpoints.tensors import Checkpoint
from nimble_worker.families.chat_contract import ChatContract
from nimble_worker.families.llama import Llama
from nimble_worker.graph.attention import Attention
from nimble_worker.graph.decoder import Decoder
from nimble_worker.prompts.nimble import Contract


class Qwen2(Llama):
    """Qwen2.5 has this model_type too."""

    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    model_classes: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM",)
    contracts: ClassVar[Mapping[str, type[BaseModel]]] = {"chat": ChatContract, "nimble": Contract}

    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: Literal[False] = False

    @property
    def rough_parameters(self) -> int:
        return (4 * self.hidden_size + 3 * self.mlp_size) * self.hidden_size * self.num_hidden_layers


class Qwen3(Qwen2):
    model_types = ("qwen3",)
    model_classes = ("Qwen3ForCausalLM",)

    head_dim: PositiveInt = 128

    def read(self, checkpoint: Checkpoint) -> Decoder:
        def attention(at: str, _: int) -> Attention:
            at += ".self_attn"
            return replace(self._attention(checkpoint, at), head_norm=self._head_norm(checkpoint, at, "norm"))

        return self._stack(checkpoint, 0.0, attention)
