"""T5's trees as the arrays that its graph takes. A tree's branches become one trie."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from nimble_worker.engine.packing import Arrays
from nimble_worker.prompts.plan import Tokens

# Softmax then sums whole vectors, so that further padding changes no bit.
_SLOT_MULTIPLE = 8
# A longer run gains nothing more from reading each matrix once.
_MOST_SLOTS = 1024
# The pairs of a query and a key that take about as long as a run of one's own would add.
_MOST_PADDED_PAIRS = 128**2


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

    @property
    def nodes(self) -> int:
        return len(self.steps) + 1

    def depths(self) -> list[int]:
        depths = [0]
        for parent in self.parents:
            depths.append(depths[parent] + 1)
        return depths

    def ancestor_mask(self, size: int) -> NDArray[np.float32]:
        """Each node sees itself and its ancestors. Any padding sees itself alone."""
        mask = np.full((size, size), -np.inf, np.float32)
        np.fill_diagonal(mask, 0)
        for node, parent in enumerate(self.parents, start=1):
            mask[node] = mask[parent]
            mask[node, node] = 0
        return mask


def pack_one(prompt: Tokens, trie: Trie) -> Arrays:
    return {
        "tokens": np.array(prompt, np.int32),
        "steps": np.array(trie.steps, np.int32),
        "split": np.array([len(prompt), trie.nodes], np.int64),
        "positions": np.arange(len(prompt), dtype=np.int64),
        "depths": np.array(trie.depths(), np.int64),
        "ancestor_mask": trie.ancestor_mask(trie.nodes),
        "picks": np.array(trie.picks, np.int64),
    }


def pack_together(prompts: Sequence[Tokens], tries: Sequence[Trie]) -> Arrays:
    """For `packed_graph`."""
    token_rows, has_token = _slots([len(prompt) for prompt in prompts])
    node_rows, has_node = _slots([trie.nodes for trie in tries])
    depths = np.zeros(has_node.shape, np.int64)
    depths[has_node] = [*chain.from_iterable(trie.depths() for trie in tries)]
    picks = [np.add(trie.picks, (first, 0)) for trie, first in zip(tries, node_rows[:, 0], strict=True)]
    prompt_mask = np.where(has_token, np.float32(0), np.float32(-np.inf))[:, None, None]
    return {
        "tokens": np.fromiter(chain(*prompts, *((-1, *trie.steps) for trie in tries)), np.int32),
        "split": np.array([has_token.sum(), has_node.sum()], np.int64),
        "encoder_rows": token_rows,
        "encoder_slots": np.flatnonzero(has_token),
        "decoder_rows": node_rows,
        "decoder_slots": np.flatnonzero(has_node),
        "positions": np.arange(has_token.shape[1], dtype=np.int64),
        "depths": depths,
        "prompt_mask": prompt_mask,
        "cross_mask": prompt_mask.repeat(has_node.shape[1], axis=2),
        "ancestor_mask": np.stack([trie.ancestor_mask(has_node.shape[1]) for trie in tries])[:, None],
        "picks": np.concatenate(picks, dtype=np.int64),
    }


def runs_of(prompts: Sequence[Tokens], tries: Sequence[Trie]) -> Iterator[list[int]]:
    """Which trees share a run: those of like size, since attention pads each to the largest."""

    def size(*trees: int) -> int:
        return max(len(prompts[tree]) for tree in trees) + max(tries[tree].nodes for tree in trees)

    first, *others = sorted(range(len(prompts)), key=size, reverse=True)
    run = [first]
    for tree in others:
        padded = size(*run, tree)
        if (len(run) + 1) * padded > _MOST_SLOTS or padded**2 - size(tree) ** 2 > _MOST_PADDED_PAIRS:
            yield run
            run = []
        run.append(tree)
    yield run


def _slots(lengths: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """A line of slots for each sequence: the packed row in each, and which are its own and not padding."""
    longest = max(lengths)
    filled = np.arange(longest + -longest % _SLOT_MULTIPLE) < np.array(lengths)[:, None]
    return filled.cumsum(dtype=np.int64).reshape(filled.shape) - 1, filled
