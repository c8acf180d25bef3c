"""A decoded image, resized and cut into the views that the vision encoder reads."""

import math

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from nimble_worker.families.lfm2.tiling import TileGrid, Tiling
from nimble_worker.images.sizes import Size

# Small enough for a strip's arithmetic to stay in the processor's cache.
_PIXELS_IN_A_STRIP = 2**18
_BICUBIC = int(PIL.Image.Resampling.BICUBIC)
_TRANSPOSE = PIL.Image.Transpose.TRANSPOSE


def views(picture: PIL.Image.Image, size: Size, grid: TileGrid, tiling: Tiling) -> list[NDArray[np.uint8]]:
    """The picture is first brought to `size`, as if it had been sent so."""
    picture, found = _resized(picture, size, tiling), []
    if grid.rows:
        stretched = _resized(
            picture, Size(grid.columns * tiling.tile_size, grid.rows * tiling.tile_size), tiling
        )
        rows = np.vsplit(np.asarray(stretched), grid.rows)
        found = [np.ascontiguousarray(tile) for row in rows for tile in np.hsplit(row, grid.columns)]
    if grid.whole:
        found.append(np.asarray(_resized(picture, grid.whole, tiling)))
    return found


def _resized(picture: PIL.Image.Image, size: Size, tiling: Tiling) -> PIL.Image.Image:
    """Across, then down, like the reference. Pillow picks its own order, which moves pixels by 20 levels."""
    if tiling.resample == _BICUBIC and picture.width != size.width:
        picture = _bicubic_horizontal(picture, size.width)
    for step in (Size(size.width, picture.height), size):
        if picture.size != step:
            picture = picture.resize(step, tiling.resample)
    return picture


def _bicubic_horizontal(picture: PIL.Image.Image, width: int) -> PIL.Image.Image:
    """In PyTorch's integers. Pillow's are a level off now and then, which the pass down can make two."""
    columns, weights, bits = _bicubic_taps(picture.width, width)
    resized = PIL.Image.new("RGB", (width, picture.height))
    rows = max(16, _PIXELS_IN_A_STRIP // max(picture.width, width))
    for top in range(0, picture.height, rows):
        strip = picture.crop((0, top, picture.width, min(top + rows, picture.height)))
        by_column = np.asarray(strip.transpose(_TRANSPOSE)).reshape(picture.width, -1)
        sums = np.einsum("ct,ctv->cv", weights, by_column[columns])
        levels = ((sums + (1 << bits - 1)) >> bits).clip(0, 255).astype(np.uint8)
        resized.paste(PIL.Image.fromarray(levels.reshape(width, -1, 3)).transpose(_TRANSPOSE), (0, top))
    return resized


def _bicubic_taps(before: int, after: int) -> tuple[NDArray[np.intp], NDArray[np.int32], int]:
    """For each new column, the old ones that it sums and their weights; and the weights' fractional bits."""
    step = before / after
    filter_scale, centres = max(step, 1), (np.arange(after)[:, None] + 0.5) * step
    first = np.maximum(centres - 2 * filter_scale + 0.5, 0).astype(np.intp)
    columns = first + np.arange(min(math.ceil(4 * filter_scale), before))
    x = np.abs(columns + 0.5 - centres) / filter_scale
    kernel = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    kernel *= (x < 2) & (columns < before)
    kernel /= kernel.sum(axis=1, keepdims=True)
    # As many as let the largest weight fit 16 bits.
    bits = max(bits for bits in range(23) if kernel.max() * 2**bits + 0.5 < 2**15)
    weights = kernel * 2**bits + np.copysign(0.5, kernel)
    return np.minimum(columns, before - 1), weights.astype(np.int32), bits
