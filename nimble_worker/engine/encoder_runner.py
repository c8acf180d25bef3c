"""Runs an encoder. Each branch, after its tree's prefix, is one sequence and gives one row.

A sequence is padded to a length that its own length decides, and shares a run only with others padded
alike. So each of its sums has the same terms in the same order, whatever its company.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from nimble_worker.engine.devices import Device
from nimble_worker.engine.memory import run_bytes
from nimble_worker.engine.packing import Arrays
from nimble_worker.engine.runner import Runner, RunnerSpec
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.session import Interrupt, Session
from nimble_worker.graph.inspection import read_graph
from nimble_worker.prompts.plan import Plan, Rows, Tokens, Tree

_PADDING_STEP = 16
# Slots in a run. On a CPU, more no longer fit in its cache and run slower.
_RUN_SLOTS = {"cpu": 512, "cuda": 8192}
_PACKED_TOKENS = 2048

Member = tuple[Tree, Tokens]
"""A sequence of a run: a tree, and one of its branches."""


@dataclass(frozen=True)
class EncoderSpec(RunnerSpec):
    """`max_tokens` is the longest sequence, not the longest job."""

    def load(self, device: Device, threads: int, tunings: frozenset[str]) -> Callable[[], Runner]:
        runtime = Runtime(self.path, device, threads, tower=True)
        return lambda: EncoderRunner(self, runtime.session(), _RUN_SLOTS[device.kind])

    def packed_tokens(self, device: Device) -> int:
        return _PACKED_TOKENS if device.kind == "cpu" and self._has_fp32_or_w8a8_products else 0

    def working_bytes(self, device: Device) -> int | None:
        length = padded(self.max_tokens)
        rows = max(length, _RUN_SLOTS[device.kind])
        return run_bytes(self.path, rows=rows, queries=rows, keys=length)

    def product_rows(self, plan: Plan) -> list[dict[str, int]]:
        lengths = [len(tree.prefix) + len(branch) for tree in plan.trees for branch in tree.branches]
        return [{"all": sum(lengths), "branches": len(lengths)}]

    def largest(self) -> Tree:
        return Tree((0,) * self.max_tokens, ((),))

    def feed(self, run: Sequence[Member], length: int) -> Arrays:
        """The inputs of a run whose sequences are padded to `length`. A graph need not take them all."""
        counts = np.array([(len(tree.prefix), len(tree.prefix) + len(branch)) for tree, branch in run])
        columns, sizes = np.arange(length), counts[:, 1:]
        is_token = columns < sizes
        owners, positions = is_token.nonzero()
        return {
            "tokens": np.fromiter(
                chain.from_iterable(tree.prefix + branch for tree, branch in run), np.int64
            ),
            "positions": positions.copy(),
            "types": (positions >= counts[owners, 0]).astype(np.int64),
            "columns": columns,
            "rows": sizes.cumsum(axis=0) - sizes + columns * is_token,
            "slots": owners * length + positions,
            "mask": np.where(is_token, np.float32(0), np.float32(-np.inf))[:, None, None],
        }

    @cached_property
    def _has_fp32_or_w8a8_products(self) -> bool:
        """The other precisions' kernels sum in an order that the number of rows decides."""
        graph = read_graph(self.path).graph
        stored = {tensor.name for tensor in graph.initializer}
        products = (node for node in graph.node if node.doc_string)
        return all(node.op_type != "MatMulNBits" and node.input[1] in stored for node in products)


class EncoderRunner:
    def __init__(self, spec: EncoderSpec, session: Session, run_slots: int) -> None:
        self._spec, self._session, self._run_slots = spec, session, run_slots

    def run(self, trees: Sequence[Tree], interrupt: Interrupt) -> list[Rows]:
        members = [(tree, branch) for tree in trees for branch in tree.branches]
        rows: dict[int, Any] = {}
        for length, run in self._runs(members):
            interrupt.give_way()
            interrupt.running = [members[index][0] for index in run]
            found, _ = self._session.run(self._spec.feed([members[i] for i in run], length), interrupt)
            rows.update(zip(run, found, strict=True))
        in_order = (rows[index] for index in range(len(members)))
        return [[next(in_order) for _ in tree.branches] for tree in trees]

    def run_largest(self, interrupt: Interrupt) -> None:
        count = max(1, self._run_slots // padded(self._spec.max_tokens))
        self.run([self._spec.largest()] * count, interrupt)

    def _runs(self, members: Sequence[Member]) -> Iterator[tuple[int, list[int]]]:
        """Each run's padded length, and its members by their index."""
        alike = defaultdict(list)
        for index, (tree, branch) in enumerate(members):
            alike[padded(len(tree.prefix) + len(branch))].append(index)
        for length, indices in alike.items():
            count = max(1, self._run_slots // length)
            for start in range(0, len(indices), count):
                yield length, indices[start : start + count]


def padded(length: int) -> int:
    return length + -length % _PADDING_STEP
