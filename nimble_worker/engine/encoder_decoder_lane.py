"""Runs an encoder-decoder's trees: the prefix through the encoder, the branches as one trie."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nimble_worker.engine.packing import Arrays
from nimble_worker.engine.session import Interrupt, Session
from nimble_worker.layouts.plan import Reading, Tokens, Tree


@dataclass
class Trie:
    """The distinct beginnings of some branches. Node 0 is the empty one: the decoder's start."""

    steps: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    picks: list[tuple[int, int]] = field(default_factory=list)

    @classmethod
    def of(cls, branches: Sequence[Tokens]) -> "Trie":
        """`picks` has, for each token of each branch, the node that predicts it and the token."""
        trie, children = cls(), dict[tuple[int, int], int]()
        for branch in branches:
            node = 0
            for token in branch[:-1]:
                trie.picks.append((node, token))
                if (node, token) not in children:
                    trie.steps.append(token)
                    trie.parents.append(node)
                    children[node, token] = len(trie.steps)
                node = children[node, token]
            trie.picks.append((node, branch[-1]))
        return trie


class EncoderDecoderLane:
    def __init__(self, session: Session, max_tokens: int) -> None:
        self._session, self._max_tokens = session, max_tokens

    def run(self, tree: Tree, interrupt: Interrupt) -> Reading:
        picked, _ = self._session.run(_pack(tree.prefix, Trie.of(tree.branches)), interrupt)
        ends = np.cumsum([len(branch) for branch in tree.branches])
        return [row.tolist() for row in np.split(picked, ends[:-1])]

    def try_largest(self, interrupt: Interrupt) -> None:
        """The prompt lists every reply, so together they are no longer than it is."""
        longest = (0,) * self._max_tokens
        self.run(Tree(longest, (longest,)), interrupt)


def _pack(prompt: Tokens, trie: Trie) -> Arrays:
    nodes = len(trie.steps) + 1
    mask = np.full((nodes, nodes), -np.inf, np.float32)
    mask[0, 0] = 0
    depths = [0]
    for node, parent in enumerate(trie.parents, start=1):
        mask[node] = mask[parent]
        mask[node, node] = 0
        depths.append(depths[parent] + 1)
    return {
        "tokens": np.array(prompt, np.int32),
        "steps": np.array(trie.steps, np.int32),
        "split": np.array([len(prompt), nodes], np.int64),
        "positions": np.arange(len(prompt), dtype=np.int64),
        "depths": np.array(depths, np.int64),
        "ancestor_mask": mask,
        "picks": np.array(trie.picks, np.int64),
    }
