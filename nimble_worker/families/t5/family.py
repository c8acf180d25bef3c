"""T5 and FLAN-T5: an option's logit is the likelihood of its words as the reply."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from onnx import GraphProto

from nimble_worker.checkpoints.tensors import Checkpoint
from nimble_worker.families.family import GRAPH_FILE, Description, Family, ModelFiles
from nimble_worker.families.miniature import VOCABULARY, WIDTH, random_plan
from nimble_worker.families.t5.graph import T5Config, build_t5
from nimble_worker.families.t5.packed_graph import build_packed_t5
from nimble_worker.families.t5.runner import T5Spec
from nimble_worker.graph.builder import Device, GraphBuilder, Target
from nimble_worker.graph.inspection import attribute, find_node, initializer, input_shape
from nimble_worker.prompts.labels import MAX_PROMPT_TOKENS, LabelsLayout
from nimble_worker.prompts.plan import Layout, Plan, Tokenizer, Tokens


class T5(T5Config, Family):
    model_types = ("t5",)
    model_classes = ("T5ForConditionalGeneration", "T5WithLMHeadModel")
    contracts: ClassVar[Mapping[str, None]] = {"labels": None}

    @property
    def rough_parameters(self) -> int:
        return 28 * self.d_model**2 * self.num_layers

    def _runs_in_fp32(self, device: Device) -> bool:
        return device == "cuda" or super()._runs_in_fp32(device)

    def describe(self, files: ModelFiles, layout: str) -> Description:
        return Description(layout, MAX_PROMPT_TOKENS)

    def graphs(
        self, checkpoint: Checkpoint, target: Target, code_ids: Sequence[int], max_tokens: int
    ) -> dict[str, GraphBuilder]:
        # The other precisions keep their graph, and so the bits that stored results have.
        build = build_packed_t5 if target.precision == "w8a8" else build_t5
        return {GRAPH_FILE: build(self, checkpoint, target)}

    @classmethod
    def layout(cls, description: Description, tokenizer: Tokenizer) -> Layout:
        return LabelsLayout(tokenizer)

    @classmethod
    def runner_spec(cls, folder: Path, description: Description, cached_prefixes: Sequence[Tokens]) -> T5Spec:
        return T5Spec(folder / GRAPH_FILE, description.max_prompt_tokens)

    @classmethod
    def miniature(cls, graphs: Sequence[GraphProto]) -> dict[str, Any] | None:
        graph = graphs[0]
        if not (input_shape(graph, "picks") and (attention := find_node(graph, "MultiHeadAttention"))):
            return None
        queries = next(node for node in graph.node if attention.input[0] in node.output)
        width = np.frombuffer(initializer(graph, queries.input[1]).raw_data, np.int64)[-1]
        return {
            "vocab_size": VOCABULARY,
            "d_model": WIDTH,
            "d_ff": WIDTH,
            "d_kv": int(width) // attribute(attention, "num_heads"),
            "num_heads": 2,
            "num_layers": 1,
            "feed_forward_proj": "relu" if find_node(graph, "Relu") else "gated-gelu",
            "scale_decoder_outputs": True,
        }

    def trial_plan(self, block: int) -> Plan:
        return random_plan(cached_tokens=0)
