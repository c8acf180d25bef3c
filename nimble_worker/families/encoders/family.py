"""What all encoders share, of text or of images: their sizes, their labels, one graph and two layouts."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from onnx import GraphProto
from pydantic import BaseModel, PositiveFloat, PositiveInt, PrivateAttr, model_validator

from nimble_worker.checkpoints.tensors import Checkpoint, Floats, Matrix
from nimble_worker.core.errors import CorruptModelError, ModelError
from nimble_worker.families.family import GRAPH_FILE, Description, Family
from nimble_worker.families.miniature import VOCABULARY
from nimble_worker.graph.builder import GraphBuilder, Target
from nimble_worker.graph.encoder import Activation, Dense, EncoderGraph, Norm, Pooling
from nimble_worker.graph.inspection import find_node, initializer
from nimble_worker.prompts.encoder import LABEL, Classes, ClassesLayout, EmbeddingLayout, Reader
from nimble_worker.prompts.plan import Layout

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


class EncoderContract(BaseModel):
    format: Literal[1] = 1
    # An embedding's. A checkpoint's own head pools as it was trained to.
    pooling: Pooling = "mean"
    classes: Classes | None = None

    def layout(self, reader: Reader) -> Layout:
        return ClassesLayout(reader, self.classes) if self.classes else EmbeddingLayout(reader)


@dataclass(frozen=True)
class Tensors:
    """A checkpoint whose body may be stored under `prefix`, and its norms under their old names."""

    checkpoint: Checkpoint
    prefix: str
    epsilon: float

    def array(self, name: str, *shape: int) -> Floats:
        values = self.checkpoint.array(self._stored(name), *shape)
        if not np.isfinite(values).all():
            raise CorruptModelError(f"{name} holds a value that is not a finite number")
        return values

    def table(self, name: str, height: int, width: int) -> Matrix:
        return self.checkpoint.matrix(self._stored(f"{name}.weight"), height, width)

    def dense(self, name: str, height: int, width: int, *, bias: bool = True) -> Matrix:
        matrix = self.table(name, height, width)
        return replace(matrix, bias=self.array(f"{name}.bias", height)) if bias else matrix

    def norm(self, name: str, width: int, *, bias: bool = True) -> Norm:
        shift = self.array(f"{name}.bias", width) if bias else np.zeros(width, np.float32)
        return Norm(self.array(f"{name}.weight", width), shift, self.epsilon)

    def _stored(self, name: str) -> str:
        names = [name, *(name.replace(new, old) for new, old in _OLD_NAMES.items())]
        names += [f"{self.prefix}.{each}" for each in names]
        return next((each for each in names if each in self.checkpoint), name)


class EncoderFamily(Family):
    # transformers' `base_model_prefix`, and its class that has a head for labels.
    prefix: ClassVar[str]
    classifier_class: ClassVar[str]

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    hidden_act: Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    pruned_heads: dict[str, list[int]] | None = None
    id2label: dict[int, str | int | float] | None = None
    num_labels: PositiveInt = 2
    problem_type: (
        Literal["single_label_classification", "multi_label_classification", "regression"] | None
    ) = None

    _description: Description | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _heads_are_whole(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.pruned_heads:
            raise ValueError("pruned_heads: a model with pruned heads cannot be read")
        return self

    @property
    def is_classifier(self) -> bool:
        return self.classifier_class.lower() in (name.lower() for name in self.architectures or ())

    @property
    def layouts(self) -> tuple[str, ...]:
        return ("classes", "embedding") if self.is_classifier else ("embedding",)

    @property
    def rough_parameters(self) -> int:
        return 12 * self.hidden_size**2 * self.num_hidden_layers

    @property
    def label_count(self) -> int:
        return len(self.id2label) if self.id2label else self.num_labels

    @property
    def head_pooling(self) -> Pooling:
        return "first"

    def classes(self) -> Classes:
        """One logit is a yes or no, as it is in transformers' pipeline."""
        named = self.id2label or {index: f"LABEL_{index}" for index in range(self.num_labels)}
        if sorted(named) != list(range(len(named))):
            raise ModelError(f"config.json: id2label must number its labels from 0 to {len(named) - 1}")
        if self.problem_type == "regression":
            raise ModelError(
                "config.json: problem_type is regression, so this model gives numbers and not probabilities; "
                "run `nimble-worker train` with it as the encoder and --layout embedding"
            )
        labels = [str(named[index]) for index in range(len(named))]
        while len(counts := Counter(labels)) < len(labels) or "" in counts:
            labels = [
                label if label and counts[label] == 1 else f"{label} ({index})".lstrip()
                for index, label in enumerate(labels)
            ]
        return Classes(
            labels=(LABEL,) if labels == ["LABEL_0"] else tuple(labels),
            multi_label=len(labels) == 1 or self.problem_type == "multi_label_classification",
        )

    def described_as(self, description: Description) -> Self:
        family = self.model_copy()
        family._description = description
        return family

    def graphs(
        self, checkpoint: Checkpoint, target: Target, code_ids: Sequence[int], max_tokens: int
    ) -> dict[str, GraphBuilder]:
        description = self._description or Description(self.layouts[0], max_tokens)
        tensors, graph = Tensors(checkpoint, self.prefix, self.layer_norm_eps), self.new_graph(target)
        if description.layout == "embedding":
            contract = description.contract
            pooling = contract.pooling if isinstance(contract, EncoderContract) else "mean"
            graph.read_out(self.encode(graph, tensors, pooling), ())
        else:
            graph.read_out(self.encode(graph, tensors, self.head_pooling), self.head(tensors))
        return {GRAPH_FILE: graph}

    def new_graph(self, target: Target) -> EncoderGraph:
        return EncoderGraph(target, self.hidden_size, self.num_attention_heads, self.hidden_act)

    @abstractmethod
    def encode(self, graph: EncoderGraph, tensors: Tensors, pooling: Pooling) -> str:
        """From the graph's inputs to a row for each sequence."""

    @abstractmethod
    def head(self, tensors: Tensors) -> Sequence[Dense]:
        """From that row to the classifier's logits."""

    @classmethod
    def miniature_sizes(cls, graph: GraphProto, head_size: int) -> dict[str, Any]:
        """The part of a miniature's config that all encoders have. Only a head's product is unmarked."""
        has_head = any(node.op_type == "Gemm" and not node.doc_string for node in graph.node)
        is_exact = find_node(graph, "BiasGelu") or find_node(graph, "Gelu")
        return {
            "architectures": [cls.classifier_class] if has_head else None,
            "num_labels": VOCABULARY,
            "hidden_size": 2 * head_size,
            "intermediate_size": 4 * head_size,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "hidden_act": "gelu_new" if find_node(graph, "FastGelu") else "gelu" if is_exact else "relu",
        }


def width_of(graph: GraphProto) -> int:
    norm = next(node for node in graph.node if node.op_type == "SkipLayerNormalization")
    return initializer(graph, norm.input[2]).dims[0]
