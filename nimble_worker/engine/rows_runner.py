"""Runs a tree on a graph of Ollaya's contract, which takes whole rows and shares nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nimble_worker.engine.devices import Device
from nimble_worker.engine.runner import Runner, RunnerSpec
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.session import Interrupt, Session
from nimble_worker.prompts.plan import Rows, Tree

ROW_MULTIPLE = 64
_TOKENS_PER_RUN = 2048


@dataclass(frozen=True)
class RowsSpec(RunnerSpec):
    is_foreign = True

    def load(self, device: Device, threads: int, tunings: frozenset[str]) -> Callable[[], Runner]:
        runtime = Runtime(self.path, device, threads, foreign=True)
        return lambda: RowsRunner(runtime.session(), self.max_tokens)


class RowsRunner:
    def __init__(self, session: Session, max_tokens: int) -> None:
        self._session, self._max_tokens = session, max_tokens

    def run(self, trees: Sequence[Tree], interrupt: Interrupt) -> list[Rows]:
        return [self._run_tree(tree, interrupt) for tree in trees]

    def run_largest(self, interrupt: Interrupt) -> None:
        self._run_tree(Tree((0,) * (self._max_tokens - 1), ((0,),)), interrupt)

    def _run_tree(self, tree: Tree, interrupt: Interrupt) -> Rows:
        rows = [tree.prefix + branch for branch in tree.branches]
        width = tree.row_width(ROW_MULTIPLE)
        per_run, logits = max(1, _TOKENS_PER_RUN // width), []
        for start in range(0, len(rows), per_run):
            interrupt.give_way()
            group = rows[start : start + per_run]
            feed = {
                # Any id will do as padding: attention is causal, and the last real token is read.
                "input_ids": np.array([row + (0,) * (width - len(row)) for row in group], np.int64),
                "last_pos": np.array([len(row) - 1 for row in group], np.int64),
            }
            logits += self._session.run(feed, interrupt, output="cand_logits")[0].tolist()
        return logits
