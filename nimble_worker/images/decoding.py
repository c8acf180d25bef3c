"""A checked file's pixels, upright and in RGB. Only four decoders are used, and no setting is changed."""

import io

import numpy as np
import PIL.features
import PIL.Image
from PIL import GifImagePlugin, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.Image import Transpose

from nimble_worker.core.errors import InvalidJobError, ScoringError
from nimble_worker.images.containers import Container, Format
from nimble_worker.images.headers import Header

# A lossy file's pixels also depend on the libraries that Pillow was built with.
DECODERS_VERSION = " ".join(
    f"{name} {PIL.features.version(name)}" for name in ("pil", "jpg", "libjpeg_turbo", "webp")
)

_DECODERS: dict[Format, type[ImageFile.ImageFile]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "GIF": GifImagePlugin.GifImageFile,
}
_TRANSPOSES = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_PNG_DEPTH_BYTE = 24


def decode(header: Header) -> PIL.Image.Image:
    container = header.container
    try:
        picture = _on_white(_loaded(container))
    except MemoryError:
        raise ScoringError("there is not enough memory to decode an image", retryable=True) from None
    except Exception as error:  # Pillow raises many kinds for a bad file
        raise InvalidJobError(
            header.location,
            f"is a {container.format} file that is damaged, or of a kind that cannot be decoded",
        ) from error
    transpose = _TRANSPOSES.get(container.orientation)
    return picture if transpose is None else picture.transpose(transpose)


def _loaded(container: Container) -> PIL.Image.Image:
    picture = _DECODERS[container.format](io.BytesIO(container.stripped))
    if picture.size != container.size:
        raise ValueError("the decoder reads another size than the one that was checked")
    picture.load()
    return _in_8_bits(picture, container.stripped[_PNG_DEPTH_BYTE]) if container.format == "PNG" else picture


def _in_8_bits(picture: PIL.Image.Image, depth: int) -> PIL.Image.Image:
    """Pillow would clip 16-bit grey to white, and leaves a PNG's transparent colour in the file's depth."""
    transparent = picture.info.get("transparency")
    if picture.mode == "I;16":
        levels = np.asarray(picture)
        grey = (levels >> 8).astype(np.uint8)
        return PIL.Image.fromarray(
            grey if transparent is None else np.where(levels == transparent, np.uint8(255), grey)
        )
    if transparent is not None and picture.mode == "L":
        picture.info["transparency"] = transparent * (255 // (2**depth - 1))
    elif transparent is not None and picture.mode == "RGB" and depth == 16:
        picture.info["transparency"] = tuple(level >> 8 for level in transparent)
    return picture


def _on_white(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Dropping the alpha instead would hide dark text on a transparent background."""
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    background = PIL.Image.new("RGB", picture.size, "white")
    background.paste(layer, mask=layer)
    return background
