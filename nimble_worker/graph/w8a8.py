"""The arithmetic of `w8a8`: how a product's weights become bytes, and the rotation of both its operands.

Inputs and weights are multiplied by the same orthogonal matrix. That leaves the product alone, and
spreads an outlier over up to 256 inputs, so that it no longer sets the scale of a whole row.
"""

from collections.abc import Iterable
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nimble_worker.checkpoints.tensors import Floats
from nimble_worker.core.errors import CorruptModelError

LARGEST_STEP = 127
ZERO_POINT = 128

# Two Hadamard matrices of this size cost as much as one of 32, and mix as well as one of 256.
_LARGEST_HADAMARD = 16


class Rotation(NamedTuple):
    """A row is mixed within each `block` of inputs, and then across its equal `parts`."""

    block: int
    parts: int

    @classmethod
    def widest(cls, width: int) -> "Rotation":
        block = gcd(width, _LARGEST_HADAMARD)
        return cls(block, gcd(width // block, _LARGEST_HADAMARD))


def hadamard(size: int) -> Floats:
    """It mixes the rows of whatever it multiplies from the left."""
    matrix = np.eye(size, dtype=np.float32)
    _mix(matrix, size, 1)
    return matrix


def quantized_columns(
    name: str, blocks: Iterable[Floats], height: int, width: int, rotation: Rotation
) -> tuple[NDArray[np.int8], Floats]:
    """A matrix given by rows, rotated and transposed to [width, height], and a scale for each output.

    Without VNNI, x86 adds the products of each two neighbouring inputs in 16 bits, and saturates. An
    input is at most 255, so the scale keeps each such pair of weights' sum within 128. That costs half
    a bit, where 7-bit weights would cost a whole one, and every CPU then gets the exact sums.
    """
    (block, parts), done = rotation, 0
    steps, scales = np.empty((width, height), np.int8), np.empty(height, np.float32)
    for rows in blocks:
        if not np.isfinite(rows).all():
            # As a byte it would pass for a number.
            raise CorruptModelError(f"{name} holds a value that is not a finite number")
        columns, outputs = rows.T.copy(), slice(done, done + len(rows))
        _mix(columns, block, 1)
        _mix(columns, parts, width // parts)
        pairs = columns[: width - 1 : 2] + columns[1::2]
        largest = np.maximum(np.abs(columns).max(axis=0), np.abs(pairs).max(axis=0, initial=0))
        step = np.maximum(largest / np.float32(LARGEST_STEP), np.finfo(np.float32).tiny)
        steps[:, outputs], scales[outputs] = np.rint(columns / step), step / np.float32(block * parts)
        done += len(rows)
    return steps, scales


def _mix(values: Floats, size: int, stride: int) -> None:
    """In place, each `size` rows that lie `stride` apart.

    By additions alone: a BLAS rounds by the machine, and every machine must build the same bytes.
    """
    span = stride * values.shape[1]
    # The Rudin-Shapiro sequence. Without these signs, the rows' mean would become an outlier.
    signs = np.array([(-1) ** (index & index >> 1).bit_count() for index in range(size)], np.float32)
    groups = values.reshape(-1, size, span)
    groups *= signs[:, None]
    for level in range(size.bit_length() - 1):
        first, second = values.reshape(-1, 2, span << level).swapaxes(0, 1)
        difference = first - second
        first += second
        second[...] = difference
