"""ViT and DINOv2: pre-norm encoders of a class token and a square's patches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isqrt
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto
from pydantic import BaseModel, PositiveFloat, PositiveInt

from nimble_worker.checkpoints.files import read_json_object
from nimble_worker.checkpoints.sources import require
from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.core.errors import ModelError, SettingsError
from nimble_worker.engine.devices import Device
from nimble_worker.engine.encoder_runner import EncoderSpec, Member
from nimble_worker.engine.packing import Arrays
from nimble_worker.engine.runner import Runner
from nimble_worker.families.encoders.family import EncoderContract, EncoderFamily, Tensors, width_of
from nimble_worker.families.encoders.image_reader import ImageReader
from nimble_worker.families.encoders.preprocessing import PREPROCESSOR_FILE, Preprocessing, read_preprocessing
from nimble_worker.families.family import GRAPH_FILE, Description, ModelFiles
from nimble_worker.graph.builder import Target
from nimble_worker.graph.encoder import Block, Dense, EncoderGraph, Pooling
from nimble_worker.graph.inspection import attribute, find_node, input_shape, read_graph
from nimble_worker.prompts.plan import Layout, Plan, Tile, Tokenizer, Tokens, Tree


class ImageContract(EncoderContract):
    image: Preprocessing


@dataclass(frozen=True)
class ImageSpec(EncoderSpec):
    def load(self, device: Device, threads: int, tunings: frozenset[str]) -> Callable[[], Runner]:
        _ = self._grid_and_patch  # now, as the graph's file may be gone by the first job
        return super().load(device, threads, tunings)

    def packed_tokens(self, device: Device) -> int:
        """One image fills a run, and the next is decoded meanwhile."""
        return 0

    def working_bytes(self, device: Device) -> None:
        """With no bound, a start tries the largest job, which is one image. A text could not stand in."""

    def largest(self) -> Tree:
        grid, patch = self._grid_and_patch
        return _tree(np.zeros((grid * patch, grid * patch, 3), np.uint8), grid)

    def feed(self, run: Sequence[Member], length: int) -> Arrays:
        """The class token's patch is black. As in a convolution, only whole patches are read."""
        if not all(tree.tiles for tree, _ in run):
            raise SettingsError("--shape: this model reads images, not token ids")
        grid, patch = self._grid_and_patch
        squares = np.stack([tree.tiles[0].pixels[: grid * patch, : grid * patch] for tree, _ in run])
        patches = squares.reshape(-1, grid, patch, grid, patch, 3).transpose(0, 1, 3, 5, 2, 4)
        return {"patches": np.insert(patches.reshape(len(run), -1, 3, patch, patch), 0, 0, axis=1)}

    @cached_property
    def _grid_and_patch(self) -> tuple[int, int]:
        _, length, *_, patch = input_shape(read_graph(self.path).graph, "patches")
        return isqrt(length), patch


class Vit(EncoderFamily):
    model_types: ClassVar[tuple[str, ...]] = ("vit",)
    model_classes: ClassVar[tuple[str, ...]] = ("ViTModel", "ViTForImageClassification")
    contracts: ClassVar[Mapping[str, type[BaseModel]]] = {
        "embedding": ImageContract,
        "classes": ImageContract,
    }
    has_tokenizer = False
    prefix: ClassVar[str] = "vit"
    classifier_class: ClassVar[str] = model_classes[1]
    _processor: ClassVar[str] = "ViT"
    _norms: ClassVar[tuple[str, str]] = ("layernorm_before", "layernorm_after")

    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    num_channels: Literal[3] = 3
    qkv_bias: bool = True

    def describe(self, files: ModelFiles, layout: str) -> Description:
        path = files.find(PREPROCESSOR_FILE) or require(files.weights, PREPROCESSOR_FILE)
        image = read_preprocessing(read_json_object(path), self._processor)
        if not self._reads(image.side):
            raise ModelError(
                f"{PREPROCESSOR_FILE} makes squares of {image.side} pixels, which do not suit config.json's "
                f"image_size of {self.image_size} and patch_size of {self.patch_size}"
            )
        classes = self.classes() if layout == "classes" else None
        contract = ImageContract(pooling="first", classes=classes, image=image)
        return Description(layout, 1 + (image.side // self.patch_size) ** 2, contract)

    def new_graph(self, target: Target) -> EncoderGraph:
        length = 1 + self._grid**2
        return EncoderGraph(target, self.hidden_size, self.num_attention_heads, self.hidden_act, length)

    def encode(self, graph: EncoderGraph, tensors: Tensors, pooling: Pooling) -> str:
        return self._stack(graph, tensors, "first")

    def head(self, tensors: Tensors) -> Sequence[Dense]:
        return [Dense(tensors.dense("classifier", self.label_count, self.hidden_size))]

    @classmethod
    def layout(cls, description: Description, tokenizer: Tokenizer) -> Layout:
        contract = description.required_contract(ImageContract)
        return contract.layout(ImageReader(contract.image, description.max_prompt_tokens))

    @classmethod
    def runner_spec(
        cls, folder: Path, description: Description, cached_prefixes: Sequence[Tokens]
    ) -> ImageSpec:
        return ImageSpec(folder / GRAPH_FILE, description.max_prompt_tokens)

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        """DINOv2's classifier has all of its operators."""
        return None

    def trial_plan(self, block: int) -> Plan:
        squares = np.random.RandomState(0).randint(256, size=(3, *[self.image_size] * 2, 3), dtype=np.uint8)
        return Plan(tuple(_tree(pixels, self._grid) for pixels in squares))

    @property
    def _image(self) -> Preprocessing:
        """With no description, as in a miniature, images come at the size of the learned positions."""
        if self._description and isinstance(self._description.contract, ImageContract):
            return self._description.contract.image
        return read_preprocessing({"size": self.image_size}, "ViT")

    @property
    def _grid(self) -> int:
        return self._image.side // self.patch_size

    def _reads(self, side: int) -> bool:
        return self.patch_size <= side == self.image_size

    def _stack(self, graph: EncoderGraph, tensors: Tensors, pooling: Pooling | None) -> str:
        width, (before, between) = self.hidden_size, self._norms
        layers = [f"encoder.layer.{index}" for index in range(self.num_hidden_layers)]
        first_norm, *next_norms = (
            tensors.norm(name, width) for name in (*(f"{at}.{before}" for at in layers), "layernorm")
        )
        blocks = []
        for at, next_norm in zip(layers, next_norms, strict=True):
            query, key, value = (
                tensors.dense(f"{at}.attention.attention.{part}", width, width, bias=self.qkv_bias)
                for part in ("query", "key", "value")
            )
            out, up, down = self._matrices(tensors, at)
            blocks.append(
                Block(query, key, value, out, tensors.norm(f"{at}.{between}", width), up, down, next_norm)
            )
        residual = self._embed(graph, tensors)
        return graph.stack(graph.layer_norm(residual, first_norm), blocks, pooling, residual)

    def _matrices(self, tensors: Tensors, at: str) -> tuple[Matrix, Matrix, Matrix]:
        """Attention's output, and the MLP's two."""
        width, inner = self.hidden_size, self.intermediate_size
        return (
            tensors.dense(f"{at}.attention.output.dense", width, width),
            tensors.dense(f"{at}.intermediate.dense", inner, width),
            tensors.dense(f"{at}.output.dense", width, inner),
        )

    def _embed(self, graph: EncoderGraph, tensors: Tensors) -> str:
        """One product of the pixels' levels, and one table to add: the normalisation is folded into both."""
        width, patch, at = self.hidden_size, self.patch_size, "embeddings.patch_embeddings.projection"
        gain, shift = (values[:, None, None] for values in self._image.gain_and_shift())
        kernel = tensors.array(f"{at}.weight", width, 3, patch, patch)
        bias = tensors.array(f"{at}.bias", width) + (kernel * shift).sum(axis=(1, 2, 3))
        scaled = (kernel * gain).reshape(width, -1).astype(np.float32)
        matrix = Matrix(at, (range(width),), 3 * patch**2, lambda rows: scaled[rows.start : rows.stop])

        learned = self.image_size // patch
        (positions,) = tensors.array("embeddings.position_embeddings", 1, 1 + learned**2, width)
        (class_token,) = tensors.array("embeddings.cls_token", 1, 1, width)
        cells = _interpolated(positions[1:].reshape(learned, learned, width), self._grid)
        table = np.concatenate([class_token + positions[0], cells.reshape(-1, width) + bias])

        levels = graph.input("patches", np.uint8, ["sequences", len(table), 3, patch, patch])
        x = graph.reshape(graph.cast(levels, graph.dtype), -1, matrix.width)
        x = graph.op(
            "Add", graph.batched(graph.exact_linear(x, matrix), width), graph.constant(table, np.float32)
        )
        return graph.unbatched(x if graph.dtype == np.float32 else graph.cast(x, graph.dtype))


class Dinov2(Vit):
    model_types = ("dinov2",)
    model_classes = ("Dinov2Model", "Dinov2ForImageClassification")
    prefix = "dinov2"
    classifier_class = model_classes[1]
    _processor = "Bit"
    _norms = ("norm1", "norm2")

    patch_size: PositiveInt = 14
    mlp_ratio: PositiveFloat = 4
    layer_norm_eps: PositiveFloat = 1e-6
    use_swiglu_ffn: Literal[False] = False

    @property
    def head_pooling(self) -> Pooling:
        return "mean"

    def encode(self, graph: EncoderGraph, tensors: Tensors, pooling: Pooling) -> str:
        """Its head reads the class token beside the mean of the patches."""
        if pooling == "first":
            return super().encode(graph, tensors, pooling)
        x, patches = graph.batched(self._stack(graph, tensors, None), self.hidden_size), self._grid**2
        mean = graph.op("MatMul", graph.constant(np.array([[0] + [1 / patches] * patches])), x)
        both = graph.op("Concat", graph.op("Gather", x, graph.ints(0), axis=1), mean, axis=2)
        return graph.reshape(both, -1, 2 * self.hidden_size)

    def head(self, tensors: Tensors) -> Sequence[Dense]:
        return [Dense(tensors.dense("classifier", self.label_count, 2 * self.hidden_size))]

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        """It has as many patches as the model, since their number can decide attention's kernel."""
        graph = graphs[0]
        if not (
            (shape := input_shape(graph, "patches")) and (attention := find_node(graph, "MultiHeadAttention"))
        ):
            return None
        sizes = cls.miniature_sizes(graph, width_of(graph) // attribute(attention, "num_heads"))
        return sizes | {
            "architectures": [cls.classifier_class],
            "patch_size": 2,
            "image_size": 2 * isqrt(shape[1]),
        }

    def _reads(self, side: int) -> bool:
        return self.patch_size <= min(side, self.image_size)

    def _matrices(self, tensors: Tensors, at: str) -> tuple[Matrix, Matrix, Matrix]:
        """Each half's layer scale is folded into its last matrix."""
        width, inner = self.hidden_size, int(self.hidden_size * self.mlp_ratio)
        first, second = (tensors.array(f"{at}.layer_scale{half}.lambda1", width) for half in (1, 2))
        return (
            _scaled(tensors.dense(f"{at}.attention.output.dense", width, width), first),
            tensors.dense(f"{at}.mlp.fc1", inner, width),
            _scaled(tensors.dense(f"{at}.mlp.fc2", width, inner), second),
        )


def _tree(pixels: NDArray[np.uint8], grid: int) -> Tree:
    return Tree((0,) * (1 + grid**2), ((),), tiles=(Tile(pixels, 0),))


def _scaled(matrix: Matrix, scales: Floats) -> Matrix:
    return replace(
        matrix,
        read=lambda rows: matrix.read(rows) * scales[rows.start : rows.stop, None],
        bias=None if matrix.bias is None else matrix.bias * scales,
    )


def _interpolated(cells: NDArray[Any], size: int) -> NDArray[Any]:
    """PyTorch's bicubic, without antialiasing. No BLAS takes part, so every machine builds the same bytes."""
    centres = (np.arange(size)[:, None] + 0.5) * (len(cells) / size) - 0.5
    taps = np.floor(centres).astype(np.intp) + np.arange(-1, 3)
    x = np.abs(taps - centres)
    weights = np.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
    taps = taps.clip(0, len(cells) - 1)
    for _ in range(2):
        cells = (cells[taps] * weights[..., None, None]).sum(axis=1).swapaxes(0, 1)
    return cells
