"""Finds the rows that nearly coincide. Held out apart, each would be answered from its copy."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from nimble_worker.batch.columns import normalized
from nimble_worker.evaluation.graded import Integers
from nimble_worker.tasks.head import Matrix, unit

_REPLY_MARK = re.compile(r"\b(re|fwd?|aw|wg|sv):")
# A copy adds up to so many words at each end, such as a greeting, and is still mostly its original.
_MAX_ADDED_WORDS, _MIN_SHARE = 4, 0.6
# Between centred vectors. Below it, texts that were written apart are commoner than copies.
_MIN_COSINE = 0.98
# More texts than this, or than a tenth of all, are a template or a class, which new rows will match too.
_MAX_GROUP = 10
_PIVOTS, _WINDOW, _PASSES = 128, 256, 2


def cores_of(text: str) -> Integers:
    """Hashes of its words, and then of what it could be a copy of. Only their equality is stable."""
    words = re.findall(r"\w+", _REPLY_MARK.sub(" ", normalized(text)))
    ends, least = range(min(len(words), _MAX_ADDED_WORDS + 1)), _MIN_SHARE * len(" ".join(words))
    cores = (" ".join(words[start : len(words) - end]) for start in ends for end in ends)
    return np.array([hash(core) for core in cores if len(core) >= least], np.int64)


def near_groups(groups: Integers, cores: Sequence[Integers], embeddings: Matrix) -> Integers:
    """Merges the rows' groups. Each joins one original and never a copy, so there are no chains."""
    first_with: dict[int, int] = {}
    firsts = np.unique(groups, return_index=True)[1].tolist()
    alike = [first_with.setdefault(int(cores[row][0]), row) if len(cores[row]) else row for row in firsts]
    rows = list(dict.fromkeys(alike))
    originals, sizes = dict(zip(rows, rows, strict=True)), dict.fromkeys(rows, 1)
    most = min(_MAX_GROUP, len(rows) // 10)
    pairs = [(row, first_with[c]) for row in rows for c in cores[row][1:].tolist() if c in first_with]
    copies = {copy for copy, _ in pairs}
    # Those that copy nothing are joined first.
    pairs.sort(key=lambda pair: pair[1] in copies)
    # The bits of a matrix product depend on how many threads share it.
    with threadpool_limits(1, "blas"):
        pairs += [(rows[copy], rows[original]) for copy, original in _close_pairs(embeddings[rows])]
    for copy, original in pairs:
        if sizes[copy] == 1 and 0 < sizes[original] < most:
            originals[copy], sizes[copy], sizes[original] = original, 0, sizes[original] + 1
    return groups[[originals[row] for row in alike]][groups]


def _close_pairs(vectors: Matrix) -> Iterator[tuple[int, int]]:
    """In linear time: sorted by their nearest pivot, close vectors mostly fall in one window."""
    vectors -= vectors.mean(axis=0)
    vectors = unit(vectors)
    for offset in range(min(_PASSES, len(vectors))):
        cosines = vectors @ vectors[offset :: len(vectors) // _PIVOTS + 1].T
        order = np.lexsort((cosines.max(axis=1), cosines.argmax(axis=1)))
        for start in range(0, len(order), _WINDOW // 2):
            rows = np.sort(order[start : start + _WINDOW])
            window = vectors[rows]
            is_close = np.tril(window @ window.T >= _MIN_COSINE, -1)
            copies = is_close.any(axis=1)
            yield from zip(rows[copies].tolist(), rows[is_close[copies].argmax(axis=1)].tolist(), strict=True)
