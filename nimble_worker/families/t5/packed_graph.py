"""T5 on several of a job's trees at once, so that each matrix is read once for all their questions.

The products take the trees' rows end to end. Attention alone takes them as a padded batch: an input
`SIDE_rows` names the row in each of its slots, and `SIDE_slots` the slot of each row.
"""

import numpy as np

from nimble_worker.checkpoints.tensors import Checkpoint
from nimble_worker.families.t5.graph import T5Config, T5Graph
from nimble_worker.graph.builder import GraphBuilder, Target
from nimble_worker.graph.w8a8 import Rotation


def build_packed_t5(config: T5Config, checkpoint: Checkpoint, target: Target) -> GraphBuilder:
    """`tokens` has every prompt, and then every trie's nodes, with -1 for the decoder's start."""
    graph = _PackedGraph(config, checkpoint, target)
    tokens = graph.input("tokens", np.int32, ["tokens"])
    zero, start = (graph.constant(np.array([n]), np.int32) for n in (0, config.decoder_start_token_id))
    embedded = graph.embed(
        graph.embedding(), graph.op("Where", graph.op("Less", tokens, zero), start, tokens)
    )
    prompts, nodes = graph.ops(2, "Split", embedded, graph.input("split", np.int64, [2]), axis=0)

    graph.rows = "prefix"
    bias = graph.position_bias("encoder", graph.input("positions", np.int64, ["encoder_length"]))
    bias = graph.op("Add", bias, graph.input("prompt_mask", np.float32, ["trees", 1, 1, "encoder_length"]))
    encoded = graph.stack("encoder", config.num_layers, prompts, bias)

    graph.rows = "branches"
    layers = config.num_decoder_layers or config.num_layers
    decoded = graph.stack("decoder", layers, nodes, graph.decoder_bias(), encoded)
    graph.output("logits", graph.likelihoods(graph.scaled(decoded)), np.float32, ["picks"])
    return graph


class _PackedGraph(T5Graph):
    def __init__(self, config: T5Config, checkpoint: Checkpoint, target: Target) -> None:
        super().__init__(config, checkpoint, target)
        self._part_rows: dict[tuple[str, int], list[str]] = {}

    def decoder_bias(self) -> str:
        depths = self.input("depths", np.int64, ["trees", "decoder_length"])
        by_head = self.position_bias(
            "decoder", self.reshape(depths, 0, 1, -1), self.reshape(depths, 0, -1, 1)
        )
        by_tree = self.op("Transpose", self.op("Squeeze", by_head, self.ints(0)), perm=[1, 0, 2, 3])
        mask = self.input("ancestor_mask", np.float32, ["trees", 1, "decoder_length", "decoder_length"])
        return self.op("Add", by_tree, mask)

    def likelihoods(self, decoded: str) -> str:
        """The logits that are read are computed again in fp32.

        In integers, the head would cause two fifths of the whole model's error. The other tokens'
        logits only add to the softmax's sum.
        """
        head, picks = self.head(), self.input("picks", np.int64, ["picks", 2])
        nodes, tokens = (
            self.reshape(part, -1) for part in self.ops(2, "Split", picks, axis=1, num_outputs=2)
        )
        terms = self.op("Mul", self.op("Gather", decoded, nodes, axis=0), self.embed(head, tokens))
        exact = self.op("ReduceSum", terms, self.ints(1), keepdims=0)
        logits = self.op("ScatterND", self.linear(decoded, head), picks, exact)
        return self.op("GatherND", self.op("LogSoftmax", logits, axis=-1), picks)

    def _rotation(self, width: int) -> Rotation:
        """T5's large outliers are inside its MLPs. Elsewhere, mixing across parts gains little."""
        widest = super()._rotation(width)
        return widest if width == self._config.d_ff else widest._replace(parts=1)

    def _attention(self, at: str, x: str, context: str, bias: str) -> str:
        config, side = self._config, at.partition(".")[0]
        if context == x:
            parts = self._batched(at, "qkv", x, side)
        else:
            parts = self._batched(at, "q", x, side) + self._batched(at, "kv", context, "encoder")
            bias = self.input("cross_mask", np.float32, ["trees", 1, "decoder_length", "encoder_length"])
        attended = self.op(
            "ms.MultiHeadAttention", *parts, "", "", bias, num_heads=config.num_heads, scale=1.0
        )
        inner, slots = (
            config.num_heads * config.d_kv,
            self.input(f"{side}_slots", np.int64, [f"{side}_total"]),
        )
        packed = self.op("Gather", self.reshape(attended, -1, inner), slots, axis=0)
        return self.linear(packed, self._matrix(f"{at}.o", config.d_model, inner))

    def _batched(self, at: str, parts: str, x: str, side: str) -> list[str]:
        """One product for all these projections. Padding its rows takes them apart at no further cost."""
        inner = self._config.num_heads * self._config.d_kv
        matrices = (self._matrix(f"{at}.{part}", inner, self._config.d_model) for part in parts)
        rows, self.rows = self.rows, "prefix" if side == "encoder" else "branches"
        product = self.reshape(self.linear(x, *matrices), -1, inner)
        self.rows = rows
        return [self.op("Gather", product, rows, axis=0) for rows in self._rows_of_parts(side, len(parts))]

    def _rows_of_parts(self, side: str, count: int) -> list[str]:
        if (side, count) not in self._part_rows:
            rows = self.input(f"{side}_rows", np.int64, ["trees", f"{side}_length"])
            first = self.op("Mul", rows, self.ints(count))
            self._part_rows[side, count] = [self.op("Add", first, self.ints(part)) for part in range(count)]
        return self._part_rows[side, count]
