"""Causal grouped-query attention, in which a branch sees the prefix and itself."""

from dataclasses import dataclass

import numpy as np

from nimble_worker.checkpoints.tensors import Floats, Matrix
from nimble_worker.graph.builder import Shape
from nimble_worker.graph.decoder import DecoderGraph


@dataclass(frozen=True)
class HeadNorm:
    query_gain: Floats
    key_gain: Floats
    epsilon: float


@dataclass(frozen=True)
class Attention:
    query: Matrix
    key: Matrix
    value: Matrix
    out: Matrix
    head_size: int
    head_norm: HeadNorm | None = None
    gate: Matrix | None = None

    def mix(self, graph: DecoderGraph, x: str, name: str) -> str:
        gate = [[self.gate]] if self.gate else []
        if graph.target.device == "cuda":
            packed, *gates = graph.linears(x, [self.query, self.key, self.value], *gate)
            attended = self._paged(graph, packed, name)
        else:
            query, key, value, *gates = graph.linears(x, [self.query], [self.key], [self.value], *gate)
            attended = self._in_two_passes(graph, query, key, value, name)
        return graph.op("Mul", attended, graph.op("Sigmoid", gates[0])) if gates else attended

    @property
    def _heads(self) -> dict[str, int]:
        return {
            "num_heads": self.query.height // self.head_size,
            "kv_num_heads": self.key.height // self.head_size,
        }

    def _paged(self, graph: DecoderGraph, packed: str, name: str) -> str:
        """One call for all sequences: each branch's block table starts with the prefix's blocks."""
        shape: Shape = ["blocks", "block_size", self._heads["kv_num_heads"], self.head_size]
        caches = [graph.cache(f"{name}.{part}", shape) for part in ("keys", "values")]
        norm = self.head_norm
        gains = [graph.constant(norm.query_gain), graph.constant(norm.key_gain)] if norm else ["", ""]
        attended, *updated = graph.ops(
            3, "ms.PagedAttention", packed, "", "", *caches,
            graph.input("sequence_offsets", np.int32, ["sequences_and_end"]),
            graph.input("past_lengths", np.int32, ["sequences"]),
            graph.input("block_table", np.int32, ["sequences", "blocks_per_sequence"]),
            graph.cos, graph.sin, "", "", *gains, "", "",
            graph.input("length_bounds", np.int32, [2]),
            do_rotary=1, qk_norm_epsilon=norm.epsilon if norm else None, **self._heads,
        )  # fmt: skip
        for cache, value in zip(caches, updated, strict=True):
            graph.carry(cache, value, graph.dtype, shape)
        return attended

    def _in_two_passes(self, graph: DecoderGraph, query: str, key: str, value: str, name: str) -> str:
        """The prefix, then all branches as one sequence, kept apart by a mask."""
        norm = self.head_norm
        query = self._rotated(graph, query, self.query.height, norm.query_gain if norm else None)
        key = self._rotated(graph, key, self.key.height, norm.key_gain if norm else None)
        value = graph.reshape(value, 1, -1, self.value.height)
        prefix, branches = zip(*(graph.halves(part, axis=1) for part in (query, key, value)), strict=True)

        def lengths(part: str) -> list[str]:
            return [graph.input(f"{part}_last", np.int32, [1]), graph.input(f"{part}_total", np.int32, [])]

        kv_heads, kind = self._heads["kv_num_heads"], "ms.GroupQueryAttention"
        past = [
            graph.state(f"{name}.{part}", np.float32, [1, kv_heads, "past", self.head_size])
            for part in ("keys", "values")
        ]
        on_prefix, *present = graph.ops(3, kind, *prefix, *past, *lengths("prefix"), **self._heads)
        for state, value in zip(past, present, strict=True):
            graph.carry(state, value, np.float32, [1, kv_heads, "present", self.head_size])
        mask = graph.input("branch_mask", np.float32, [1, 1, "branch_tokens", "visible_tokens"])
        on_branches, *_ = graph.ops(
            3, kind, *branches, *present, *lengths("branch"), "", "", "", mask, **self._heads
        )
        return graph.reshape(graph.op("Concat", on_prefix, on_branches, axis=1), -1, self.query.height)

    def _rotated(self, graph: DecoderGraph, x: str, width: int, gain: Floats | None) -> str:
        if self.head_norm and gain is not None:
            x = graph.norm(graph.reshape(x, -1, self.head_size), gain, self.head_norm.epsilon)
        return graph.op(
            "RotaryEmbedding", graph.reshape(x, 1, -1, width), graph.cos, graph.sin,
            graph.input("positions", np.int64, [1, "tokens"]),
            num_heads=width // self.head_size, rotary_embedding_dim=graph.rotary_width,
        )  # fmt: skip
