"""Cuts a tree into runs of bounded size. The cuts depend on the tree and the limits alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nimble_worker.engine.devices import Device
from nimble_worker.prompts.plan import Tokens, Tree

# A graph takes no empty part, so a run that only advances the prefix gets a branch nobody reads.
_UNREAD = ((0,),)


@dataclass(frozen=True)
class Limits:
    """`block`: what branches share must be a multiple of it. The rest bound one run's memory."""

    block: int
    prefix_tokens: int
    branch_tokens: int = 1024
    branches: int = 32
    # CUDA's attention copies keys and values for every sequence, each as long as the longest.
    copied_tokens: int = 2**16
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
    """An ordinary job is one run, starting where the cached prefix ends."""
    past, fork = limits.whole_blocks(tree.cached_tokens), limits.whole_blocks(len(tree.prefix))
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


def largest_runs(max_tokens: int, limits: Limits) -> Iterator[Run]:
    """The run with the longest prefix, and the one with the most branches."""
    branch = (0,) * (limits.branch_tokens // limits.branches)
    widest = min(max_tokens, limits.copied_tokens // (limits.branches + 1))
    for row, computed in ((max_tokens, limits.prefix_tokens), (widest, limits.block)):
        fork = limits.whole_blocks(max(0, limits.whole_blocks(row) - len(branch)))
        if fork:
            past = max(0, fork - computed)
            yield Run(past, (0,) * (fork - past), next(_pieces([branch] * limits.branches, fork, limits)))


def _pieces(branches: Sequence[Tokens], fork: int, limits: Limits) -> Iterator[tuple[Tokens, ...]]:
    def fits(piece: Sequence[Tokens]) -> bool:
        lengths = [limits.padded(len(branch)) for branch in piece]
        longest = fork + limits.whole_blocks(max(lengths) + limits.block - 1)
        return (
            len(piece) <= limits.branches
            and sum(lengths) <= limits.branch_tokens
            and (1 + len(piece)) * longest <= limits.copied_tokens
        )

    piece: tuple[Tokens, ...] = ()
    for branch in branches:
        if piece and not fits((*piece, branch)):
            yield piece
            piece = ()
        piece += (branch,)
    yield piece


def limits_for(device: Device, tunings: frozenset[str]) -> Limits:
    if device.kind == "cpu":
        # No part is then one token long: attention splits such a query's sum by the thread count.
        return Limits(block=2, prefix_tokens=2048)
    return Limits(
        # PagedAttention takes its flash kernel only with large blocks; how large depends on the heads.
        block=256 if "blocks-256" in tunings else 64 if "blocks-64" in tunings else 16,
        prefix_tokens=8192,
        # GatedDeltaNet's fast kernel needs a mean of 32 tokens; recordings need few distinct shapes.
        branch_multiple=32 if tunings & {"long-branches", "cuda-graphs"} else 1,
    )
