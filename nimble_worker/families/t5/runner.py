"""Runs T5's trees: each prefix through the encoder, and its branches as one trie."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from nimble_worker.engine.devices import Device
from nimble_worker.engine.memory import run_bytes
from nimble_worker.engine.packing import Arrays
from nimble_worker.engine.runner import Runner, RunnerSpec
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.session import Interrupt, Session
from nimble_worker.families.t5.tries import Trie, pack_one, pack_together, runs_of
from nimble_worker.graph.inspection import input_shape, read_graph
from nimble_worker.prompts.plan import Plan, Rows, Tree

_PACKED_INPUT = "encoder_slots"


@dataclass(frozen=True)
class T5Spec(RunnerSpec):
    def load(self, device: Device, threads: int, tunings: frozenset[str]) -> Callable[[], Runner]:
        runtime = Runtime(self.path, device, threads)
        return lambda: T5Runner(runtime.session(), self.max_tokens)

    def working_bytes(self, device: Device) -> int:
        return run_bytes(self.path, rows=self.max_tokens, queries=self.max_tokens, keys=self.max_tokens)

    def product_rows(self, plan: Plan) -> list[dict[str, int]]:
        prompts, tries = [tree.prefix for tree in plan.trees], [Trie.of(t.branches) for t in plan.trees]
        is_packed = input_shape(read_graph(self.path).graph, _PACKED_INPUT)
        return [
            {"prefix": sum(len(prompts[i]) for i in run), "branches": sum(tries[i].nodes for i in run)}
            for run in (runs_of(prompts, tries) if is_packed else ([i] for i in range(len(tries))))
        ]


class T5Runner:
    def __init__(self, session: Session, max_tokens: int) -> None:
        self._session, self._max_tokens = session, max_tokens

    def run(self, trees: Sequence[Tree], interrupt: Interrupt) -> list[Rows]:
        rows: dict[int, Rows] = {}
        for run, feed in self._runs(trees):
            interrupt.give_way()
            picked = iter(self._session.run(feed, interrupt)[0].tolist())
            for index in run:
                rows[index] = [[*islice(picked, len(branch))] for branch in trees[index].branches]
        return [rows[index] for index in range(len(trees))]

    def run_largest(self, interrupt: Interrupt) -> None:
        """The prompt lists every reply, so together they are no longer than it is."""
        longest = (0,) * self._max_tokens
        self.run([Tree(longest, (longest,))], interrupt)

    def _runs(self, trees: Sequence[Tree]) -> Iterator[tuple[list[int], Arrays]]:
        """Each run's trees, by their index, and its inputs."""
        prompts, tries = [tree.prefix for tree in trees], [Trie.of(tree.branches) for tree in trees]
        if self._session.takes(_PACKED_INPUT):
            for run in runs_of(prompts, tries):
                yield run, pack_together([prompts[index] for index in run], [tries[index] for index in run])
        else:
            for index, (prompt, trie) in enumerate(zip(prompts, tries, strict=True)):
                yield [index], pack_one(prompt, trie)
