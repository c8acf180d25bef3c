"""Ordinary pictures of every kind come out upright, in RGB and on white."""

import io
import struct

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from tests.images.cases import file_of, job_with, picture, png_chunk, raw_png

# A picture of this size is one view, and is not resized.
SIZE = (320, 256)
RED, WHITE, GREY = (200, 30, 40), (255, 255, 255), (100, 100, 100)


def seen(layout, file):
    (tile,) = layout.plan(job_with(file)).trees[0].tiles
    return tile.pixels


def filled(mode, colour):
    return PIL.Image.new(mode, SIZE, colour)


def paletted():
    image = filled("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


def one_pixel(depth, colour, values, clear=()):
    row = struct.pack(f">{len(values)}{'H' if depth == 16 else 'B'}", *values)
    extra = png_chunk(b"tRNS", struct.pack(f">{len(clear)}H", *clear)) if clear else b""
    return raw_png(1, 1, depth, colour, [row], extra)


KINDS = {
    "PNG": (file_of(filled("RGB", RED)), RED),
    "JPEG": (file_of(filled("RGB", RED), "JPEG"), RED),
    "progressive JPEG": (file_of(filled("RGB", RED), "JPEG", progressive=True), RED),
    "JPEG with restarts": (file_of(filled("RGB", RED), "JPEG", restart_marker_rows=1), RED),
    "JPEG with a video after it": (file_of(filled("RGB", RED), "JPEG") + b"\0\0\0\x18ftypmp42\xff\xc0", RED),
    "JPEG with a second view": (
        file_of(filled("RGB", RED), "MPO", save_all=True, append_images=[filled("RGB", GREY)]),
        RED,
    ),
    "JPEG coded as RGB": (file_of(filled("RGB", RED), "JPEG", keep_rgb=True), RED),
    "grey JPEG": (file_of(filled("L", 100), "JPEG"), GREY),
    "CMYK JPEG": (file_of(filled("CMYK", (55, 225, 215, 0)), "JPEG"), RED),
    "CMYK JPEG in black ink": (file_of(filled("CMYK", (0, 0, 0, 155)), "JPEG"), GREY),
    "lossy WebP": (file_of(filled("RGB", RED), "WEBP", quality=95), RED),
    "lossless WebP": (file_of(filled("RGB", RED), "WEBP", lossless=True), RED),
    "clear WebP": (file_of(filled("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    "GIF": (file_of(paletted(), "GIF", comment=b"x" * 1000), RED),
    "clear GIF": (file_of(paletted(), "GIF", transparency=1), WHITE),
    "palette": (file_of(paletted()), RED),
    "clear palette": (file_of(paletted(), transparency=1), WHITE),
    "half-clear palette": (file_of(paletted(), transparency=b"\xff\x80"), (227, 142, 147)),
    "one bit": (file_of(filled("1", 1)), WHITE),
    "grey": (file_of(filled("L", 100)), GREY),
    "half-clear grey": (file_of(filled("LA", (0, 155))), GREY),
    "half-clear colour": (file_of(filled("RGBA", (*RED, 128))), (227, 142, 147)),
    "colour named as clear": (file_of(filled("RGB", RED), transparency=RED), WHITE),
    "2-bit grey named as clear": (one_pixel(2, 0, [0b01000000], clear=[1]), WHITE),
    "16-bit grey": (one_pixel(16, 0, [100 * 257]), GREY),
    "16-bit grey named as clear": (one_pixel(16, 0, [0x1234], clear=[0x1234]), WHITE),
    "16-bit half-clear grey": (one_pixel(16, 4, [0, 155 * 257]), GREY),
    "16-bit colour": (one_pixel(16, 2, [level * 257 for level in RED]), RED),
    "16-bit colour named as clear": (one_pixel(16, 2, [0x1234] * 3, clear=[0x1234] * 3), WHITE),
    "16-bit clear colour": (one_pixel(16, 6, [0, 0, 0, 0]), WHITE),
    "PNG with a huge profile": (file_of(filled("RGB", RED), icc_profile=bytes(2**21)), RED),
    "damaged EXIF": (file_of(filled("RGB", RED), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"), RED),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_file_shows_its_colour(layout, kind):
    file, colour = KINDS[kind]
    pixels = seen(layout, file)
    assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)
    assert abs(pixels.astype(int) - colour).max() <= (
        2 if "JPEG" in kind or "lossy" in kind or "EXIF" in kind else 0
    )


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_picture_as_pillows_own_reader_does(layout, kind, orientation):
    exif = PIL.Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif.update({0x010F: "A maker", 0x0112: orientation})
    file = file_of(picture(*SIZE), kind, exif=exif.tobytes(), method=0)
    assert np.array_equal(seen(layout, file), PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP"])
def test_an_animation_shows_its_first_frame_and_warns(layout, kind):
    file = file_of(
        filled("RGB", RED), kind, save_all=True, append_images=[filled("RGB", GREY)], lossless=True
    )
    assert (seen(layout, file) == RED).all()
    assert layout.plan(job_with(file)).warnings == (
        "images[0]: is animated, and only its first frame was read",
    )
    assert layout.plan(job_with(file_of(filled("RGB", RED), kind))).warnings == ()
