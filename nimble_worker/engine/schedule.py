"""Cuts a tree into runs of bounded size. The cuts depend on the tree and the limits alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nimble_worker.layouts.plan import Tokens, Tree

# A graph takes no empty part, so a run that only advances the prefix gets a branch nobody reads.
_UNREAD = ((0,),)


@dataclass(frozen=True)
class Limits:
    """`block`: what branches share must be a multiple of it. The rest bound one run's memory."""

    block: int
    prefix_tokens: int
    branch_tokens: int = 1024
    branches: int = 32
    visible_tokens: int = 2**17  # summed over the branches, as CUDA copies the prefix's keys for each
    branch_multiple: int = 1

    def whole_blocks(self, tokens: int) -> int:
        return tokens - tokens % self.block

    def padded(self, tokens: int) -> int:
        return tokens + -tokens % self.branch_multiple


@dataclass(frozen=True)
class Run:
    """`past` tokens are in the state already. A run that `advances` keeps its state, not its logits."""

    past: int
    prefix: Tokens
    branches: tuple[Tokens, ...]
    advances: bool = False


def advance(tokens: Tokens, past: int, limits: Limits) -> Iterator[Run]:
    """Runs that take the state from `past` to the end of `tokens`."""
    for start in range(past, len(tokens), limits.prefix_tokens):
        yield Run(start, tokens[start : start + limits.prefix_tokens], _UNREAD, advances=True)


def schedule(tree: Tree, limits: Limits) -> list[Run]:
    """An ordinary job is one run, starting where the stored opening ends."""
    past, fork = limits.whole_blocks(tree.opening), limits.whole_blocks(len(tree.prefix))
    if fork == past:
        # No whole block is left to share. A lone branch can go on in its prefix's last one.
        return [Run(past, tree.prefix[past:], (branch,)) for branch in tree.branches]
    shared, rest = tree.prefix[:fork], tree.prefix[fork:]
    pieces = list(_pieces([rest + branch for branch in tree.branches], fork, limits))
    # Several pieces each repeat the last block, as no prefix may be empty.
    last = (fork - past - 1) % limits.prefix_tokens + 1 if len(pieces) == 1 else limits.block
    resume = fork - last
    return [
        *advance(shared[:resume], past, limits),
        *(Run(resume, shared[resume:], piece) for piece in pieces),
    ]


def _pieces(branches: Sequence[Tokens], fork: int, limits: Limits) -> Iterator[tuple[Tokens, ...]]:
    most = min(limits.branches, max(1, limits.visible_tokens // fork))
    piece: list[Tokens] = []
    tokens = 0
    for branch in branches:
        length = limits.padded(len(branch))
        if piece and (len(piece) == most or tokens + length > limits.branch_tokens):
            yield tuple(piece)
            piece, tokens = [], 0
        piece.append(branch)
        tokens += length
    yield tuple(piece)
