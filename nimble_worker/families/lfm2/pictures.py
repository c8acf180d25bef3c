"""An image as LFM2-VL reads it: its tiles row by row, then a thumbnail, each after its marker."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from nimble_worker.core.errors import InvalidJobError, ModelError
from nimble_worker.core.images import Image
from nimble_worker.families.lfm2.tiling import TileGrid, Tiling
from nimble_worker.images.headers import Header, read_headers
from nimble_worker.images.sizes import Size, within
from nimble_worker.prompts.plan import Tile, Tokenizer, Tokens

IMAGE_TOKEN = "<image>"


class ImageConfig(BaseModel):
    """How a model takes images. An id that is stated here must be the tokenizer's."""

    model_config = ConfigDict(frozen=True)

    tiling: Tiling = Tiling()
    image_token_id: NonNegativeInt
    image_start_token_id: NonNegativeInt | None = None
    image_end_token_id: NonNegativeInt | None = None
    image_thumbnail_token_id: NonNegativeInt | None = None


@dataclass(frozen=True, slots=True)
class TiledPicture:
    header: Header
    size: Size
    tiling: Tiling
    cut: TileGrid
    tokens: Tokens
    offsets: tuple[int, ...]
    text: str = IMAGE_TOKEN

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.size == self.header.size:
            return self.header.warnings
        # The bound is not in the fingerprint, so the result has to say that it moved the answer.
        reason = f"was scaled down to {max(self.size)} pixels on its longer side, by image_resize_to_fit"
        return (*self.header.warnings, str(InvalidJobError(self.header.location, reason)))

    def tiles(self, start: int) -> list[Tile]:
        from nimble_worker.families.lfm2.resizing import views
        from nimble_worker.images.decoding import decode

        found = views(decode(self.header), self.size, self.cut, self.tiling)
        return [Tile(pixels, start + offset) for pixels, offset in zip(found, self.offsets, strict=True)]


class TiledPictures:
    """Pillow is needed for the first image, not before: the model answers jobs of text without it."""

    def __init__(self, config: ImageConfig, tokenizer: Tokenizer) -> None:
        self._tiling = config.tiling
        self._image = _marker(tokenizer, IMAGE_TOKEN, config.image_token_id)
        self._start = _marker(tokenizer, "<|image_start|>", config.image_start_token_id)
        self._end = _marker(tokenizer, "<|image_end|>", config.image_end_token_id)
        self._thumbnail = _marker(tokenizer, "<|img_thumbnail|>", config.image_thumbnail_token_id)
        self._place_markers = {
            (row, column): tokenizer.encode_template(f"<|img_row_{row + 1}_col_{column + 1}|>")
            for row, column in {place for grid in config.tiling.grids() for place in _places(*grid)}
        }

    @property
    def version(self) -> str:
        return f"tiled-2 {self._tiling.model_dump_json()}"

    @property
    def libraries(self) -> str | None:
        if find_spec("PIL") is None:
            return None
        from nimble_worker.images.decoding import DECODERS_VERSION

        return DECODERS_VERSION

    def open(self, images: Sequence[Image], max_side: int | None) -> list[TiledPicture]:
        if images and find_spec("PIL") is None:
            raise InvalidJobError(
                images[0].location,
                "is an image, which needs Pillow where the model runs: pip install 'nimble-worker[vision]'",
            )
        return [self._picture(header, max_side) for header in read_headers(images)]

    def _picture(self, header: Header, max_side: int | None) -> TiledPicture:
        size = within(header.size, max_side)
        cut = self._tiling.cut(size)
        tile = Size(self._tiling.tile_size, self._tiling.tile_size)
        views = [(self._place_markers[place], tile) for place in _places(cut.columns, cut.rows)]
        if cut.whole:
            views.append((self._thumbnail if views else (), cut.whole))
        tokens, offsets = self._start, []
        for marker, view in views:
            offsets.append(len(tokens) + len(marker))
            tokens += marker + self._image * self._tiling.tokens_in(view)
        return TiledPicture(header, size, self._tiling, cut, tokens + self._end, tuple(offsets))


def _places(columns: int, rows: int) -> list[tuple[int, int]]:
    return [(row, column) for row in range(rows) for column in range(columns)]


def _marker(tokenizer: Tokenizer, text: str, stated: int | None) -> Tokens:
    tokens = tokenizer.encode_template(text)
    if len(tokens) != 1:
        raise ModelError(f"tokenizer.json has no token {text}, which an LFM2-VL model needs")
    if stated not in (None, tokens[0]):
        raise ModelError(f"tokenizer.json gives {text} the id {tokens[0]}, and the model gives it {stated}")
    return tokens
