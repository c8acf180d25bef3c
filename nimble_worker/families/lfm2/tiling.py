"""The sizes to which LFM2-VL's processor brings an image. Arithmetic only."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from nimble_worker.images.sizes import Size


@dataclass(frozen=True, slots=True)
class TileGrid:
    """A grid of tiles, if the image is large, and the size of the view that shows all of it, if any."""

    columns: int
    rows: int
    whole: Size | None


class Tiling(BaseModel):
    """The names and defaults are those of transformers' `Lfm2VlImageProcessor`."""

    model_config = ConfigDict(frozen=True)

    tile_size: Annotated[int, Field(ge=1, le=2048)] = 512
    encoder_patch_size: Annotated[int, Field(ge=1, le=64)] = 16
    downsample_factor: Annotated[int, Field(ge=1, le=8)] = 2
    do_image_splitting: bool = True
    min_tiles: Annotated[int, Field(ge=1)] = 2
    max_tiles: Annotated[int, Field(ge=1, le=64)] = 10
    use_thumbnail: bool = True
    min_image_tokens: Annotated[int, Field(ge=1)] = 64
    max_image_tokens: Annotated[int, Field(ge=1, le=4096)] = 256
    max_pixels_tolerance: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2.0
    # Pillow's numbers for bilinear and bicubic.
    resample: Literal[2, 3] = 2

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.splits and self.min_tiles > self.max_tiles:
            raise ValueError("min_tiles is above max_tiles")
        if self.min_image_tokens > self.max_image_tokens:
            raise ValueError("min_image_tokens is above max_image_tokens")
        if self.tile_size % self.token_side:
            raise ValueError("tile_size is not a multiple of encoder_patch_size x downsample_factor")
        return self

    @property
    def splits(self) -> bool:
        return self.do_image_splitting and not self.min_tiles == self.max_tiles == 1

    @property
    def token_side(self) -> int:
        """A token stands for a square of this many pixels a side."""
        return self.encoder_patch_size * self.downsample_factor

    @property
    def max_num_patches(self) -> int:
        """The most that the vision encoder is given at once."""
        in_a_tile = (self.tile_size // self.encoder_patch_size) ** 2 if self.do_image_splitting else 0
        return max(in_a_tile, self.max_image_tokens * self.downsample_factor**2)

    def tokens_in(self, size: Size) -> int:
        return size.width * size.height // self.token_side**2

    def grids(self) -> list[tuple[int, int]]:
        """Every (columns, rows) that an image may be cut into, fewest tiles first."""
        sides = range(1, self.max_tiles + 1) if self.splits else ()
        grids = [(a, b) for a in sides for b in sides if self.min_tiles <= a * b <= self.max_tiles]
        return sorted(grids, key=math.prod)

    def cut(self, size: Size) -> TileGrid:
        area = math.prod(max(self.encoder_patch_size, self._rounded(side)) for side in size)
        if not self.splits or area <= self.max_image_tokens * self.token_side**2 * self.max_pixels_tolerance:
            return TileGrid(0, 0, self._whole(size))
        columns, rows = self._closest_grid(size)
        if columns == rows == 1:
            return TileGrid(0, 0, Size(self.tile_size, self.tile_size))
        return TileGrid(columns, rows, self._whole(size) if self.use_thumbnail else None)

    def _rounded(self, side: int) -> int:
        return round(side / self.token_side) * self.token_side

    def _closest_grid(self, size: Size) -> tuple[int, int]:
        """Of grids equally close in shape, a later one wins if the image would fill over half of it."""
        best, least = (1, 1), math.inf
        for columns, rows in self.grids():
            gap = abs(size.width / size.height - columns / rows)
            if gap < least or (gap == least and 2 * math.prod(size) > columns * rows * self.tile_size**2):
                best, least = (columns, rows), gap
        return best

    def _whole(self, size: Size) -> Size:
        """Whole tokens a side, near the image's own shape. The order of operations decides the rounding."""
        step, area = self.token_side, math.prod(size)
        sides = [max(1, round(side / step)) for side in size]
        if math.prod(sides) > self.max_image_tokens:
            shrink = math.sqrt(area / (self.max_image_tokens * step**2))
            sides = [max(1, math.floor(side / shrink / step)) for side in size]
        elif math.prod(sides) < self.min_image_tokens:
            grow = math.sqrt(self.min_image_tokens * step**2 / area)
            sides = [math.ceil(side * grow / step) for side in size]
        # The reference gives a sliver more patches than its own encoder takes; here it is squeezed to fit.
        longest = max(1, self.max_num_patches // self.downsample_factor**2 // min(sides))
        across, down = sides
        across, down = (min(across, longest), down) if across >= down else (across, min(down, longest))
        return Size(across * step, down * step)
