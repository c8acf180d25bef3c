"""Runs a decoder's trees. Each starts from its opening's state, which was computed at load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from nimble_worker.core.errors import ScoringError
from nimble_worker.engine.images import Embeddings, ImageEncoder, with_image_rows
from nimble_worker.engine.packing import Arrays, blocks_for, pack_masked, pack_paged
from nimble_worker.engine.schedule import Limits, Run, advance, largest_runs, schedule
from nimble_worker.engine.session import Interrupt, Session, Tensor
from nimble_worker.graph.builder import CACHE_PREFIX, NEXT_SUFFIX, STATE_PREFIX
from nimble_worker.prompts.plan import Rows, Tokens, Tree

State = Mapping[str, Tensor]


@dataclass(frozen=True)
class _Opening:
    state: State
    blocks: range


class DecoderRunner:
    def __init__(
        self,
        session: Session,
        openings: Sequence[Tokens],
        max_tokens: int,
        limits: Limits,
        *,
        paged: bool,
        replays: bool = False,
        images: ImageEncoder | None = None,
    ) -> None:
        self._session, self._limits, self._max_tokens = session, limits, max_tokens
        self._paged, self._replays, self._images = paged, replays, images
        self._blank: Embeddings | None = None
        if images:
            _, width = session.input_shape("image_rows")
            self._blank = np.zeros((1, width), np.float16 if paged else np.float32)
        stored = dict.fromkeys(opening[: limits.whole_blocks(len(opening))] for opening in ((), *openings))
        starts = [*accumulate((len(tokens) // limits.block for tokens in stored), initial=0)]
        self._first_free = starts[-1]
        longest = max_tokens + limits.branch_multiple + limits.branch_tokens
        blocks = self._first_free + blocks_for(longest, limits) + limits.branches
        self._caches = session.zeros(CACHE_PREFIX, blocks=blocks, block_size=limits.block)
        self._updated = {name + NEXT_SUFFIX: cache for name, cache in self._caches.items()}
        self._openings = {
            tokens: self._open(tokens, range(*span))
            for tokens, span in zip(stored, pairwise(starts), strict=True)
        }

    def run(self, trees: Sequence[Tree], interrupt: Interrupt) -> list[Rows]:
        return [self._run_tree(tree, interrupt) for tree in trees]

    def try_largest(self, interrupt: Interrupt) -> None:
        """Each after a past of zeros, which costs nothing to compute."""
        if self._images:
            self._images.try_largest(interrupt)
        for run in largest_runs(self._max_tokens, self._limits):
            self._step(run, self._session.zeros(STATE_PREFIX, past=run.past), range(0), interrupt)

    def _run_tree(self, tree: Tree, interrupt: Interrupt) -> Rows:
        tree, embeddings = self._embed(tree, interrupt)
        start = tree.prefix[: self._limits.whole_blocks(tree.opening)]
        opening, runs = self._openings[start], schedule(tree, self._limits)
        if self._replays and len(runs) == 1:
            feed, held = self._feed(runs[0], opening.blocks, embeddings), {**opening.state, **self._caches}
            logits = self._session.replay(start, feed, interrupt, held, self._updated, len(tree.branches))
        else:
            state, read = opening.state, []
            for run in runs:
                logits, state = self._step(run, state, opening.blocks, interrupt, embeddings)
                read += [] if run.advances else [logits]
            logits = np.concatenate(read)
        if self._paged and not np.isfinite(logits).all():
            # The blocks outlive the job, and a NaN in one survives being multiplied by a mask's zero.
            self._clear_caches()
        reading: Rows = logits.tolist()
        return reading

    def _embed(self, tree: Tree, interrupt: Interrupt) -> tuple[Tree, Embeddings | None]:
        if not tree.tiles:
            return tree, None
        if self._images is None:
            raise ScoringError("the job has images, and this model has no vision tower")
        return self._images.embed(tree, interrupt)

    def _open(self, tokens: Tokens, blocks: range) -> _Opening:
        state: State = self._session.zeros(STATE_PREFIX, past=0)
        for run in advance(tokens, 0, self._limits):
            _, state = self._step(run, state, blocks, Interrupt())
        return _Opening(state, blocks)

    def _clear_caches(self) -> None:
        """In place, as recordings hold their addresses. The openings' blocks are then filled again."""
        for cache in self._caches.values():
            cache.update_inplace(np.zeros(cache.shape(), np.float16))
        for tokens, opening in self._openings.items():
            self._open(tokens, opening.blocks)

    def _step(
        self,
        run: Run,
        state: State,
        blocks: range,
        interrupt: Interrupt,
        embeddings: Embeddings | None = None,
    ) -> tuple[NDArray[np.float32], State]:
        logits, kept = self._session.run(
            self._feed(run, blocks, embeddings),
            interrupt,
            held={**state, **self._caches},
            in_place=self._updated,
            keep=[name + NEXT_SUFFIX for name in state] if run.advances else (),
        )
        return logits, dict(zip(state, kept, strict=True)) if run.advances else state

    def _feed(self, run: Run, opening_blocks: range, embeddings: Embeddings | None) -> Arrays:
        if self._paged:
            feed = pack_paged(run, self._limits, opening_blocks, self._first_free)
        else:
            feed = pack_masked(run, self._limits)
        if self._blank is None:
            return feed
        return with_image_rows(feed, self._blank if embeddings is None else embeddings)
