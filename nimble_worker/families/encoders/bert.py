"""BERT and its kin: RoBERTa, XLM-R, DistilBERT and MPNet. All normalise after each residual sum."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from onnx import GraphProto
from pydantic import NonNegativeInt, PositiveInt, model_validator

from nimble_worker.checkpoints.tensors import Matrix
from nimble_worker.families.encoders.family import Tensors, width_of
from nimble_worker.families.encoders.text import TextEncoder
from nimble_worker.families.miniature import VOCABULARY
from nimble_worker.families.t5.graph import relative_buckets
from nimble_worker.graph.encoder import Block, Dense, EncoderGraph, Pooling
from nimble_worker.graph.inspection import attribute, find_node, input_shape

_MPNET_REACH = 128


class BlockNames(NamedTuple):
    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    out: str = "attention.output.dense"
    after_attention: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    after_mlp: str = "output.LayerNorm"


def _classes(*stems: str) -> tuple[str, ...]:
    ends = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
    return tuple(stem + end for stem in stems for end in ends)


class Bert(TextEncoder):
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    model_classes: ClassVar[tuple[str, ...]] = _classes("Bert")
    classifier_class: ClassVar[str] = "BertForSequenceClassification"
    prefix: ClassVar[str] = "bert"
    names: ClassVar[BlockNames] = BlockNames()
    # The head's hidden layer, its activation, and its last layer.
    head_names: ClassVar[tuple[str, str, str]] = ("pooler.dense", "Tanh", "classifier")

    type_vocab_size: NonNegativeInt = 2
    position_embedding_type: Literal["absolute"] = "absolute"

    def encode(self, graph: EncoderGraph, tensors: Tensors, pooling: Pooling) -> str:
        def table(name: str, height: int) -> Matrix:
            return tensors.table(f"embeddings.{name}_embeddings", height, self.hidden_size)

        stored = self.max_position_embeddings
        positions = table("position", stored).select([range(stored - self.positions, stored)])
        x = graph.lookup(table("word", self.vocab_size), "tokens")
        if self.type_vocab_size:
            types = table("token_type", self.type_vocab_size)
            # With a single type, the second text of a pair has it too.
            x = graph.op(
                "Add", x, graph.lookup(types.select([range(1), range(types.height)[:2][-1:]]), "types")
            )
        x = graph.op("Add", x, graph.lookup(positions, "positions"))
        x = graph.layer_norm(x, tensors.norm("embeddings.LayerNorm", self.hidden_size))
        return graph.stack(x, self.blocks(tensors), pooling)

    def blocks(self, tensors: Tensors) -> list[Block]:
        width, inner, names = self.hidden_size, self.intermediate_size, self.names
        return [
            Block(
                query=tensors.dense(f"{at}.{names.query}", width, width),
                key=tensors.dense(f"{at}.{names.key}", width, width),
                value=tensors.dense(f"{at}.{names.value}", width, width),
                out=tensors.dense(f"{at}.{names.out}", width, width),
                after_attention=tensors.norm(f"{at}.{names.after_attention}", width),
                up=tensors.dense(f"{at}.{names.up}", inner, width),
                down=tensors.dense(f"{at}.{names.down}", width, inner),
                after_mlp=tensors.norm(f"{at}.{names.after_mlp}", width),
            )
            for at in (f"{names.layers}.{index}" for index in range(self.num_hidden_layers))
        ]

    def head(self, tensors: Tensors) -> Sequence[Dense]:
        (hidden, activation, last), width = self.head_names, self.hidden_size
        return [
            Dense(tensors.dense(hidden, width, width), activation),
            Dense(tensors.dense(last, self.label_count, width)),
        ]

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        graph = graphs[0]
        attention = find_node(graph, "MultiHeadAttention")
        if not (attention and input_shape(graph, "slots") and cls._has_own_inputs(graph)):
            return None
        head_size = width_of(graph) // attribute(attention, "num_heads")
        return cls.miniature_sizes(graph, head_size) | {"vocab_size": VOCABULARY}

    @classmethod
    def _has_own_inputs(cls, graph: GraphProto) -> bool:
        """Whether these, beside the tokens and their places in the batch, are the graph's."""
        has_types = bool(cls.model_fields["type_vocab_size"].default)
        found = [bool(input_shape(graph, name)) for name in ("positions", "types", "columns")]
        return found == [True, has_types, cls is MpNet]


class Roberta(Bert):
    model_types: ClassVar[tuple[str, ...]] = ("roberta",)
    model_classes: ClassVar[tuple[str, ...]] = _classes("Roberta")
    classifier_class: ClassVar[str] = "RobertaForSequenceClassification"
    prefix: ClassVar[str] = "roberta"
    head_names = ("classifier.dense", "Tanh", "classifier.out_proj")

    pad_token_id: NonNegativeInt = 1

    @property
    def positions(self) -> int:
        """They are counted from after the padding token's id."""
        return self.max_position_embeddings - self.pad_token_id - 1


class XlmRoberta(Roberta):
    model_types = ("xlm-roberta",)
    model_classes = _classes("XLMRoberta")
    classifier_class = "XLMRobertaForSequenceClassification"


class DistilBert(Bert):
    model_types = ("distilbert",)
    model_classes = _classes("DistilBert")
    classifier_class = "DistilBertForSequenceClassification"
    prefix = "distilbert"
    names = BlockNames(
        "transformer.layer",
        *("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    )
    head_names = ("pre_classifier", "Relu", "classifier")

    num_hidden_layers: PositiveInt = 6
    type_vocab_size: NonNegativeInt = 0

    @model_validator(mode="before")
    @classmethod
    def _renamed(cls, values: dict[str, Any]) -> dict[str, Any]:
        """transformers fixes its epsilon, and gives it no token types, whatever the config says."""
        own = ("dim", "hidden_dim", "n_layers", "n_heads", "activation")
        usual = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "hidden_act")
        renamed = {new: values[old] for old, new in zip(own, usual, strict=True) if old in values}
        return values | renamed | {"layer_norm_eps": 1e-12, "type_vocab_size": 0}


class MpNet(Roberta):
    model_types = ("mpnet",)
    model_classes = _classes("MPNet")
    classifier_class = "MPNetForSequenceClassification"
    prefix = "mpnet"
    names = BlockNames(
        "encoder.layer",
        *("attention.attn.q", "attention.attn.k", "attention.attn.v", "attention.attn.o"),
        "attention.LayerNorm",
    )

    type_vocab_size: Literal[0] = 0
    # transformers uses these values whatever the config says.
    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32

    def encode(self, graph: EncoderGraph, tensors: Tensors, pooling: Pooling) -> str:
        """Every layer adds the same bias, learnt for each distance as in T5."""
        buckets, farthest = self.relative_attention_num_buckets, self.positions - 1
        learnt = tensors.array("encoder.relative_attention_bias.weight", buckets, self.num_attention_heads)
        by_offset = learnt[relative_buckets(np.arange(-farthest, farthest + 1), buckets, _MPNET_REACH, True)]
        places = graph.op("Add", graph.offsets(), graph.ints(farthest))
        bias = graph.op("Gather", graph.constant(by_offset.T[None]), places, axis=2)
        graph.attention_bias = graph.op("Add", bias, graph.attention_bias)
        return super().encode(graph, tensors, pooling)
