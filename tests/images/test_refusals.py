"""A file that is cut off, damaged or too large is refused by name, from its header where possible."""

import struct
import sys
from contextlib import suppress

import PIL.Image
import PIL.ImageFile
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nimble_worker.core.errors import InvalidJobError, PromptTooLongError
from nimble_worker.images import containers, decoding
from tests.images import cases
from tests.images.cases import file_of, job_with, picture, png_chunk, raw_png

SMALL = picture(12, 9)
FILES = {
    "PNG": file_of(SMALL),
    "JPEG": file_of(SMALL, "JPEG", progressive=True),
    "WebP": file_of(SMALL, "WEBP"),
    "GIF": file_of(SMALL, "GIF", save_all=True, append_images=[SMALL.rotate(90)]),
}


@pytest.fixture
def refusal(layout, monkeypatch):
    """The error for some files, with decoding made to fail the test."""
    monkeypatch.setattr(decoding, "decode", lambda _: pytest.fail("an image was decoded"))

    def refuse(*files, **options):
        with pytest.raises(InvalidJobError) as caught:
            layout.plan(job_with(*files, **options))
        return caught.value

    return refuse


def patched(file, at, replacement):
    return file[:at] + replacement + file[at + len(replacement) :]


def claiming(kind, width, height):
    if kind == "PNG":
        return raw_png(width, height)
    if kind == "JPEG":
        return patched(FILES[kind], FILES[kind].index(b"\xff\xc2") + 5, struct.pack(">HH", height, width))
    if kind == "GIF frame":
        file = file_of(PIL.Image.new("P", (1, 1)), "GIF")
        return patched(file, file.index(b",") + 5, struct.pack("<HH", width, height))
    return patched(FILES[kind], 26 if kind == "WebP" else 6, struct.pack("<HH", width, height))


@pytest.mark.parametrize("kind", FILES)
def test_a_file_cut_at_any_byte_is_refused_before_any_is_decoded(refusal, kind):
    for length in range(12, len(FILES[kind])):
        error = refusal(FILES["PNG"], FILES[kind][:length])
        assert str(error) == f"images[1]: is a {kind} file that is cut off after {length} bytes"


def test_the_end_of_a_jpegs_thumbnail_is_not_its_own(refusal):
    file = file_of(SMALL, "JPEG", exif=b"Exif\0\0" + FILES["JPEG"])
    assert "cut off" in refusal(file[:-20]).reason


@pytest.mark.parametrize("kind", [*FILES, "GIF frame"])
def test_too_many_pixels_are_refused_from_the_header(refusal, kind):
    error = refusal(claiming(kind, 16_000, 9000))
    assert (
        str(error)
        == "images[0]: is 16000 x 9000 pixels; an image may have 1 to 67108864, and 65535 on a side"
    )


@pytest.mark.parametrize("size", [(0, 5), (1, 65_536), (2**32 - 1, 1)])
def test_a_side_out_of_range_is_refused(refusal, size):
    assert refusal(raw_png(*size)).reason.startswith("is {} x {} pixels".format(*size))


def test_a_jobs_pixels_are_bounded_however_few_tokens_they_become(refusal):
    error = refusal(*[raw_png(8000, 8000)] * 3, max_side=64)
    assert str(error) == "images[2]: brings the job's images to 192000000 pixels; the limit is 134217728"


def test_images_that_cannot_fit_the_context_are_refused_from_their_headers(refusal):
    error = refusal(raw_png(1920, 1080), raw_png(1920, 1080))
    assert isinstance(error, PromptTooLongError)
    assert error.field == "images[1]"
    assert "the limit is 4096" in error.reason
    assert "fewer or smaller images" in error.reason


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "ICO", "EPS", "PPM"])
def test_pillows_other_formats_are_refused(refusal, kind):
    assert refusal(file_of(picture(32, 32), kind)).reason == "is not a PNG, JPEG, WebP or GIF file"


def test_endless_blocks_and_scans_are_refused(refusal, monkeypatch):
    scans = FILES["JPEG"][:-2] + FILES["JPEG"][FILES["JPEG"].rindex(b"\xff\xda") : -2] * 64 + b"\xff\xd9"
    assert "more than 64 scans" in refusal(scans).reason
    monkeypatch.setattr(containers, "MAX_BLOCKS", 50)
    assert "more than 50 blocks" in refusal(raw_png(1, 1, extra=png_chunk(b"tEXt", b"") * 50)).reason
    assert "more than 50 blocks" in refusal(file_of(SMALL, "GIF", comment=bytes(255 * 50))).reason


def test_a_second_header_cannot_enlarge_a_picture(refusal):
    assert "repeated" in refusal(raw_png(1, 1, extra=raw_png(60_000, 60_000)[8:33])).reason


def test_a_changed_byte_in_a_png_is_found_by_its_checksum(refusal):
    assert (
        refusal(patched(FILES["PNG"], 60, b"\1\2\3")).reason == "is a damaged PNG file: a checksum is wrong"
    )


def test_damage_that_only_decoding_finds_is_the_jobs_error(layout):
    with pytest.raises(InvalidJobError, match=r"images\[0\]: is a PNG file that is damaged"):
        layout.plan(job_with(raw_png(2, 2, rows=[b"\0\0\x09"] * 2)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", FILES)
@given(changes=st.lists(st.tuples(st.integers(0, 2000), st.binary(min_size=1, max_size=2)), max_size=3))
def test_damage_anywhere_gives_pixels_or_the_jobs_error(layout, kind, changes):
    file = FILES[kind]
    for at, replacement in changes:
        file = patched(file, at % len(file), replacement)
    with suppress(InvalidJobError):
        assert layout.plan(job_with(file, max_side=64)).trees[0].tiles[0].pixels.shape[2] == 3


def test_a_host_that_lets_pillow_load_cut_files_changes_nothing(layout, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(InvalidJobError, match="cut off"):
        layout.plan(job_with(FILES["JPEG"][:-30]))


def test_without_pillow_text_works_and_an_image_names_the_extra(layout, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    bare = cases.layout_in(cases.write_processor_files(tmp_path))
    assert bare.plan(job_with()) == layout.plan(job_with())
    with pytest.raises(InvalidJobError, match=r"nimble-worker\[vision\]"):
        bare.plan(job_with(FILES["PNG"]))
