"""A decoder's run as the arrays that its graph takes."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nimble_worker.engine.schedule import Limits, Run

Arrays = dict[str, NDArray[Any]]


def pack_masked(run: Run, limits: Limits) -> Arrays:
    """For the CPU, where the branches form one sequence and a mask keeps them apart."""
    arrays, lengths = _pack(run, limits)
    fork = run.past + len(run.prefix)
    total = fork + sum(lengths)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    mask = np.zeros((1, 1, len(owners), total), np.float32)
    mask[0, 0, :, fork:][owners[:, None] != owners] = -np.inf
    positions = chain(range(run.past, fork), *(range(fork, fork + length) for length in lengths))
    return arrays | {
        "positions": np.fromiter(positions, np.int64)[None],
        "prefix_last": _ints([fork - 1]),
        "prefix_total": _ints(fork),
        "branch_last": _ints([total - 1]),
        "branch_total": _ints(total),
        "branch_mask": mask,
    }


def pack_paged(run: Run, limits: Limits, cached_blocks: Sequence[int], first_free: int) -> Arrays:
    """For CUDA. The prefix lies in its cached blocks and then in those from `first_free` on."""
    arrays, lengths = _pack(run, limits)
    fork = run.past + len(run.prefix)
    free = first_free + blocks_for(fork, limits) - len(cached_blocks)
    shared = [*cached_blocks, *range(first_free, free)]
    tables = [shared]
    for length in lengths:
        own = blocks_for(fork + length, limits) - len(shared)
        tables.append([*shared, *range(free, free + own)])
        free += own
    width = max(map(len, tables))
    return arrays | {
        "sequence_offsets": _offsets([len(run.prefix), *lengths]),
        "past_lengths": _ints([run.past, *[fork] * len(lengths)]),
        "block_table": _ints([table + [-1] * (width - len(table)) for table in tables]),
        "length_bounds": _ints([max(len(run.prefix), *lengths), width * limits.block]),
    }


def blocks_for(tokens: int, limits: Limits) -> int:
    return -(-tokens // limits.block)


def _pack(run: Run, limits: Limits) -> tuple[Arrays, list[int]]:
    """Padding follows a branch's last token, which is read before it and so cannot see it."""
    lengths = [limits.padded(len(branch)) for branch in run.branches]
    padded = [branch + (0,) * (n - len(branch)) for branch, n in zip(run.branches, lengths, strict=True)]
    offsets = _offsets(lengths)
    arrays: Arrays = {
        "tokens": np.fromiter(chain(run.prefix, *padded), np.int32),
        "split": np.array([len(run.prefix), sum(lengths)], np.int64),
        "prefix_offsets": _offsets([len(run.prefix)]),
        "branch_offsets": offsets,
        "branch_parents": np.zeros(len(lengths), np.int32),
        "branch_ends": offsets[:-1] + _ints([len(run.prefix) + len(branch) - 1 for branch in run.branches]),
    }
    return arrays, lengths


def _offsets(lengths: Sequence[int]) -> NDArray[np.int32]:
    return _ints([*accumulate(lengths, initial=0)])


def _ints(values: object) -> NDArray[np.int32]:
    return np.array(values, np.int32)
