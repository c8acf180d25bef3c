"""A decoded image, resized and cut into the views that the vision encoder reads."""

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from nimble_worker.families.lfm2.tiling import TileGrid, Tiling
from nimble_worker.images.resizing import BICUBIC, resized
from nimble_worker.images.sizes import Size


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
    if tiling.resample == BICUBIC and picture.width != size.width:
        # Pillow's is a level off now and then, which the pass down can make two.
        picture = resized(picture, Size(size.width, picture.height), BICUBIC)
    for step in (Size(size.width, picture.height), size):
        if picture.size != step:
            picture = picture.resize(step, tiling.resample)
    return picture
