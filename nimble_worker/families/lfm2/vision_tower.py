"""LFM2-VL's vision tower, SigLIP2 and a projector: one tile's pixels in, its tokens' embeddings out.

Patches come grouped by the token that they become. Attention is blind to their order, so the pixel
unshuffle is then only a reshape.
"""

from dataclasses import replace
from math import isqrt
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from nimble_worker.checkpoints.tensors import Checkpoint, Matrix
from nimble_worker.core.errors import ModelError
from nimble_worker.families.family import VISION_WEIGHTS_FILE
from nimble_worker.graph.builder import GraphBuilder, Target

Activation = Literal["gelu", "gelu_pytorch_tanh"]

_TOWER, _PROJECTOR = "model.vision_tower", "model.multi_modal_projector"
_PROJECTOR_EPSILON = 1e-5
_CHANNELS = 3
_MID_GREY = 127.5


class SiglipConfig(BaseModel):
    model_type: Literal["siglip2_vision_model"] = "siglip2_vision_model"
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    patch_size: PositiveInt = 16
    num_patches: PositiveInt = 256
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    @model_validator(mode="after")
    def _sizes_divide(self) -> "SiglipConfig":
        if isqrt(self.num_patches) ** 2 != self.num_patches:
            raise ValueError("num_patches must be a square")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @property
    def rough_parameters(self) -> int:
        return 12 * self.hidden_size**2 * self.num_hidden_layers


class VisionTower(BaseModel):
    """The vision half of an LFM2-VL `config.json`."""

    model_type: str
    vision_config: SiglipConfig
    vision_feature_layer: int = Field(-1, lt=0)
    downsample_factor: PositiveInt = 2
    projector_hidden_size: PositiveInt = 2560
    projector_hidden_act: Activation = "gelu"
    projector_bias: bool = True
    projector_use_layernorm: bool = True

    def depth(self, checkpoint: Checkpoint) -> int:
        """The first releases, `lfm2-vl`, stop at `vision_feature_layer` and store no layer beyond it.

        transformers' `lfm2_vl` ignores that key, so there it counts only if those layers are absent.
        """
        layers = self.vision_config.num_hidden_layers
        is_whole = f"{_TOWER}.encoder.layers.{layers - 1}.layer_norm1.weight" in checkpoint
        if is_whole and self.model_type != "lfm2-vl":
            return layers
        if layers + self.vision_feature_layer < 0:
            raise ModelError(f"config.json: vision_feature_layer is beyond the tower's {layers} layers")
        return layers + self.vision_feature_layer + 1


def build_vision_tower(
    tower: VisionTower, checkpoint: Checkpoint, target: Target, width: int
) -> GraphBuilder:
    """`width` is the decoder's."""
    graph, depth = _TowerGraph(tower, checkpoint, target), tower.depth(checkpoint)
    layers = [f"{_TOWER}.encoder.layers.{index}" for index in range(depth)]
    first_norm, *next_norms = [*(f"{at}.layer_norm1" for at in layers), f"{_TOWER}.post_layernorm"]
    residual = graph.embed_patches()
    x = graph.layer_norm(residual, first_norm, graph.width, tower.vision_config.layer_norm_eps)
    for at, next_norm in zip(layers, next_norms, strict=True):
        x, residual = graph.add_layer_norm(*graph.attend(x, f"{at}.self_attn"), residual, f"{at}.layer_norm2")
        x, residual = graph.add_layer_norm(*graph.mlp(x, f"{at}.mlp"), residual, next_norm)
    graph.output("embeddings", graph.project(x, width), graph.dtype, ["tokens", width])
    return graph


class _TowerGraph(GraphBuilder):
    """A product's bias is added by the fused operator that follows it, which saves a pass over memory."""

    def __init__(self, tower: VisionTower, checkpoint: Checkpoint, target: Target) -> None:
        super().__init__(target, half_arithmetic=target.device == "cuda", weights_file=VISION_WEIGHTS_FILE)
        self._tower, self._config, self._checkpoint = tower, tower.vision_config, checkpoint
        self.width = self._config.hidden_size

    def embed_patches(self) -> str:
        config, at, factor = self._config, f"{_TOWER}.embeddings", self._tower.downsample_factor
        side, grid = config.patch_size, isqrt(config.num_patches)
        pixels = self.input("pixels", np.uint8, ["tokens", factor, factor, side, side, _CHANNELS])
        patches = self.reshape(self.cast(pixels, np.float32), -1, side * side * _CHANNELS)
        middle = self.constant(np.array([_MID_GREY]), np.float32)
        patches = self.op("Div", self.op("Sub", patches, middle), middle)
        matrix = self._biased(f"{at}.patch_embedding", self.width, side * side * _CHANNELS)
        embedded = self.linear(self.cast(patches, self.dtype), matrix)

        # Resizing the learned grid is linear: each patch's position is a weighted sum of its cells.
        shares = self.input("position_shares", np.float32, ["patches", grid, grid])
        table = self._checkpoint.array(f"{at}.position_embedding.weight", grid**2, self.width)
        positions = self.op("MatMul", self.reshape(shares, -1, grid**2), self.constant(table, np.float32))
        return self.op("Add", embedded, self.cast(positions, self.dtype))

    def attend(self, x: str, at: str) -> tuple[str, str]:
        """The output projection's product, and its bias."""
        width = self.width
        products = self.linears(x, *([self._matrix(f"{at}.{part}_proj", width, width)] for part in "qkv"))
        biases = np.concatenate([self._checkpoint.array(f"{at}.{part}_proj.bias", width) for part in "qkv"])
        attended = self.op(
            "ms.MultiHeadAttention",
            *(self.reshape(product, 1, -1, width) for product in products),
            self.constant(biases),
            num_heads=self._config.num_attention_heads,
        )
        return self._product(self.reshape(attended, -1, width), f"{at}.out_proj", width, width)

    def mlp(self, x: str, at: str) -> tuple[str, str]:
        inner = self._config.intermediate_size
        kind = "ms.BiasGelu" if self._config.hidden_act == "gelu" else "ms.FastGelu"
        hidden = self.op(kind, *self._product(x, f"{at}.fc1", inner, self.width))
        return self._product(hidden, f"{at}.fc2", self.width, inner)

    def project(self, x: str, width: int) -> str:
        tower = self._tower
        joined, inner = self.width * tower.downsample_factor**2, tower.projector_hidden_size
        x = self.reshape(x, -1, joined)
        if tower.projector_use_layernorm:
            x = self.layer_norm(x, f"{_PROJECTOR}.layer_norm", joined, _PROJECTOR_EPSILON)
        read = self._biased if tower.projector_bias else self._matrix
        x = self.linear(x, read(f"{_PROJECTOR}.linear_1", inner, joined))
        x = self.op("ms.Gelu" if tower.projector_hidden_act == "gelu" else "ms.FastGelu", x)
        return self.linear(x, read(f"{_PROJECTOR}.linear_2", width, inner))

    def layer_norm(self, x: str, name: str, size: int, epsilon: float) -> str:
        return self.op("LayerNormalization", x, *self._gain_and_shift(name, size), axis=-1, epsilon=epsilon)

    def add_layer_norm(self, product: str, bias: str, residual: str, name: str) -> tuple[str, str]:
        inputs = (product, residual, *self._gain_and_shift(name, self.width), bias)
        return self.skip_norm("ms.SkipLayerNormalization", *inputs, epsilon=self._config.layer_norm_eps)

    def _gain_and_shift(self, name: str, size: int) -> list[str]:
        return [self.constant(self._checkpoint.array(f"{name}.{part}", size)) for part in ("weight", "bias")]

    def _product(self, x: str, name: str, height: int, width: int) -> tuple[str, str]:
        bias = self.constant(self._checkpoint.array(f"{name}.bias", height))
        return self.linear(x, self._matrix(name, height, width)), bias

    def _matrix(self, name: str, height: int, width: int) -> Matrix:
        return self._checkpoint.matrix(f"{name}.weight", height, width)

    def _biased(self, name: str, height: int, width: int) -> Matrix:
        return replace(self._matrix(name, height, width), bias=self._checkpoint.array(f"{name}.bias", height))
