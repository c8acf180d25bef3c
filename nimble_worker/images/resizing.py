"""Resizing with the pixels of PyTorch's antialiased filters, which round otherwise than Pillow's."""

import math
from typing import NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from nimble_worker.images.sizes import Size

BICUBIC = int(PIL.Image.Resampling.BICUBIC)

# Small enough for a strip's arithmetic to stay in the processor's cache.
_PIXELS_IN_A_STRIP = 2**18
_TRANSPOSE = PIL.Image.Transpose.TRANSPOSE


class _Taps(NamedTuple):
    """For each new column, the old ones that it sums and their weights, which have `bits` fractional bits."""

    columns: NDArray[np.intp]
    weights: NDArray[np.int32]
    bits: int


def resized(picture: PIL.Image.Image, size: Size, resample: int, crop: Size | None = None) -> PIL.Image.Image:
    """Bicubic or else bilinear. Only the central `crop` is computed: a thin image's `size` is huge."""
    across, down = (_taps(*sides, resample) for sides in zip(picture.size, size, crop or size, strict=True))
    top, bottom = int(down.columns.min()), int(down.columns.max()) + 1
    turned = _across_and_transposed(picture, range(top, bottom), across)
    return _across_and_transposed(turned, range(turned.height), down._replace(columns=down.columns - top))


def _across_and_transposed(picture: PIL.Image.Image, rows: range, taps: _Taps) -> PIL.Image.Image:
    width = len(taps.columns)
    result = PIL.Image.new("RGB", (len(rows), width))
    step = max(16, _PIXELS_IN_A_STRIP // max(picture.width, width))
    for top in rows[::step]:
        strip = picture.crop((0, top, picture.width, min(top + step, rows.stop)))
        by_column = np.asarray(strip.transpose(_TRANSPOSE)).reshape(picture.width, -1)
        sums = np.einsum("ct,ctv->cv", taps.weights, by_column[taps.columns])
        levels = ((sums + (1 << taps.bits - 1)) >> taps.bits).clip(0, 255).astype(np.uint8)
        result.paste(PIL.Image.fromarray(levels.reshape(width, -1, 3)), (top - rows.start, 0))
    return result


def _taps(before: int, after: int, kept: int, resample: int) -> _Taps:
    middle = np.arange(kept) + (after - kept) // 2
    if before == after:
        return _Taps(middle[:, None], np.full((kept, 1), 2, np.int32), 1)
    # The largest weight of all sets the bits. In an enlargement, the first column's needs as many as any.
    wanted = np.r_[0 if after > before else np.arange(after), middle]
    step, reach = before / after, 2 if resample == BICUBIC else 1
    filter_scale, centres = max(step, 1), (wanted[:, None] + 0.5) * step
    first = np.maximum(centres - reach * filter_scale + 0.5, 0).astype(np.intp)
    columns = first + np.arange(min(math.ceil(2 * reach * filter_scale), before))
    x = np.abs(columns + 0.5 - centres) / filter_scale
    cubic = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    kernel = (cubic if resample == BICUBIC else 1 - x) * ((x < reach) & (columns < before))
    kernel /= kernel.sum(axis=1, keepdims=True)
    # As many as let the largest weight fit 16 bits.
    bits = max(bits for bits in range(23) if kernel.max() * 2**bits + 0.5 < 2**15)
    weights = kernel * 2**bits + np.copysign(0.5, kernel)
    return _Taps(np.minimum(columns[-kept:], before - 1), weights[-kept:].astype(np.int32), bits)
