"""Runs a decoder's trees. Each starts from the state of its cached prefix, which was computed at load."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nimble_worker.core.errors import ScoringError
from nimble_worker.engine.devices import Device
from nimble_worker.engine.images import Embeddings, VisionSpec, embed_tiles, with_image_rows
from nimble_worker.engine.memory import run_bytes
from nimble_worker.engine.packing import Arrays, blocks_for, pack_masked, pack_paged
from nimble_worker.engine.runner import Runner, RunnerSpec
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.schedule import Limits, Run, advance, largest_runs, limits_for, schedule
from nimble_worker.engine.session import Interrupt, Tensor
from nimble_worker.graph.builder import CACHE_PREFIX, NEXT_SUFFIX, STATE_PREFIX
from nimble_worker.prompts.plan import Rows, Tokens, Tree

State = Mapping[str, Tensor]


@dataclass(frozen=True)
class DecoderSpec(RunnerSpec):
    cached_prefixes: Sequence[Tokens] = ()
    prefill_tokens: int | None = None
    vision: VisionSpec | None = None

    @property
    def graph_paths(self) -> list[Path]:
        return [self.path, self.vision.path] if self.vision else [self.path]

    def load(self, device: Device, threads: int, tunings: frozenset[str]) -> Callable[[], Runner]:
        runtime = Runtime(self.path, device, threads, replays="cuda-graphs" in tunings)
        tower = Runtime(self.vision.path, device, threads, tower=True) if self.vision else None
        return lambda: DecoderRunner(self, self._limits(device, tunings), runtime, tower)

    def working_bytes(self, device: Device) -> int:
        limits, longest = self._limits(device, frozenset()), self.max_tokens
        prefix, branches = min(longest, limits.prefix_tokens), limits.branch_tokens
        needed = run_bytes(
            self.path,
            rows=prefix + branches,
            queries=branches,
            keys=longest + branches,
            branches=limits.branches,
        )
        return needed + (self.vision.working_bytes() if self.vision else 0)

    def _limits(self, device: Device, tunings: frozenset[str]) -> Limits:
        limits = limits_for(device, tunings)
        if self.prefill_tokens:
            return replace(limits, prefix_tokens=max(limits.block, limits.whole_blocks(self.prefill_tokens)))
        return limits


@dataclass(frozen=True)
class _CachedPrefix:
    state: State
    blocks: range


class DecoderRunner:
    def __init__(self, spec: DecoderSpec, limits: Limits, runtime: Runtime, tower: Runtime | None) -> None:
        self._session, self._limits, self._max_tokens = runtime.session(), limits, spec.max_tokens
        self._paged, self._replays = runtime.device.kind == "cuda", runtime.replays
        self._vision = (spec.vision, tower.session()) if spec.vision and tower else None
        self._blank: Embeddings | None = None
        if self._vision:
            _, width = self._session.input_shape("image_rows")
            self._blank = np.zeros((1, width), np.float16 if self._paged else np.float32)
        stored = dict.fromkeys(p[: limits.whole_blocks(len(p))] for p in ((), *spec.cached_prefixes))
        starts = [*accumulate((len(tokens) // limits.block for tokens in stored), initial=0)]
        self._first_free = starts[-1]
        longest = spec.max_tokens + limits.branch_multiple + limits.branch_tokens
        blocks = self._first_free + blocks_for(longest, limits) + limits.branches
        self._caches = self._session.zeros(CACHE_PREFIX, blocks=blocks, block_size=limits.block)
        self._updated = {name + NEXT_SUFFIX: cache for name, cache in self._caches.items()}
        self._prefixes = {
            tokens: self._prefill(tokens, range(*span))
            for tokens, span in zip(stored, pairwise(starts), strict=True)
        }

    def run(self, trees: Sequence[Tree], interrupt: Interrupt) -> list[Rows]:
        return [self._run_tree(tree, interrupt) for tree in trees]

    def run_largest(self, interrupt: Interrupt) -> None:
        """Each after a past of zeros, which costs nothing to compute."""
        if self._vision:
            vision, tower = self._vision
            vision.run_largest(tower, interrupt)
        for run in largest_runs(self._max_tokens, self._limits):
            self._step(run, self._session.zeros(STATE_PREFIX, past=run.past), range(0), interrupt)

    def _run_tree(self, tree: Tree, interrupt: Interrupt) -> Rows:
        interrupt.give_way()
        tree, embeddings = self._embed(tree, interrupt)
        start = tree.prefix[: self._limits.whole_blocks(tree.cached_tokens)]
        cached, runs = self._prefixes[start], schedule(tree, self._limits)
        if self._replays and len(runs) == 1:
            feed, held = self._feed(runs[0], cached.blocks, embeddings), {**cached.state, **self._caches}
            logits = self._session.replay(start, feed, interrupt, held, self._updated, len(tree.branches))
        else:
            state, read = cached.state, []
            for run in runs:
                if not self._paged:  # another job would overwrite this tree's blocks
                    interrupt.give_way()
                logits, state = self._step(run, state, cached.blocks, interrupt, embeddings)
                read += [] if run.advances else [logits]
            logits = np.concatenate(read)
        if self._paged and not np.isfinite(logits).all():
            # The blocks outlive the job, and a NaN in one survives being multiplied by a mask's zero.
            self._clear_caches()
        rows: Rows = logits.tolist()
        return rows

    def _embed(self, tree: Tree, interrupt: Interrupt) -> tuple[Tree, Embeddings | None]:
        if not tree.tiles:
            return tree, None
        if self._vision is None:
            raise ScoringError("the job has images, and this model has no vision tower")
        return embed_tiles(tree, *self._vision, interrupt)

    def _prefill(self, tokens: Tokens, blocks: range) -> _CachedPrefix:
        state: State = self._session.zeros(STATE_PREFIX, past=0)
        for run in advance(tokens, 0, self._limits):
            _, state = self._step(run, state, blocks, Interrupt())
        return _CachedPrefix(state, blocks)

    def _clear_caches(self) -> None:
        """In place, as recordings hold their addresses. The cached prefixes' blocks are then filled again."""
        for cache in self._caches.values():
            cache.update_inplace(np.zeros(cache.shape(), np.float16))
        for tokens, cached in self._prefixes.items():
            self._prefill(tokens, cached.blocks)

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

    def _feed(self, run: Run, cached_blocks: range, embeddings: Embeddings | None) -> Arrays:
        if self._paged:
            feed = pack_paged(run, self._limits, cached_blocks, self._first_free)
        else:
            feed = pack_masked(run, self._limits)
        if self._blank is None:
            return feed
        return with_image_rows(feed, self._blank if embeddings is None else embeddings)
