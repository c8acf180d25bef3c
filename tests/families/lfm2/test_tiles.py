"""Grids, tokens and pixels, against those of transformers' processor."""

import re
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nimble_worker.families.lfm2.tiling import TileGrid, Tiling
from nimble_worker.images.sizes import Size
from tests.images import cases

IMAGE_ID = 396


@pytest.fixture(scope="module")
def reference():
    with np.load(Path(__file__).parents[2] / "fixtures" / "lfm2_pictures.npz") as recorded:
        return dict(recorded)


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return {
        name: cases.layout_in(cases.write_processor_files(tmp_path_factory.mktemp("lfm2-vl"), changes))
        for name, (changes, _) in cases.SETTINGS.items()
    }


def tree_of(layout, *shapes, max_side=None):
    files = [cases.file_of(cases.picture(*shape)) for shape in shapes]
    (tree,) = layout.plan(cases.job_with(*files, max_side=max_side)).trees
    filled = [tile.start + n for tile in tree.tiles for n in range(tile.pixels.size // (3 * 32 * 32))]
    assert filled == [index for index, token in enumerate(tree.prefix) if token == IMAGE_ID]
    return tree


@pytest.mark.parametrize(("name", "shape"), cases.CASES, ids=str)
def test_a_picture_has_the_references_tokens_and_pixels(layouts, reference, name, shape):
    tree, case = tree_of(layouts[name], shape), "{} {}x{}".format(name, *shape)
    assert list(tree.prefix + tree.branches[0]) == reference[f"{case} tokens"].tolist()
    assert [list(tile.pixels.shape[:2]) for tile in tree.tiles] == reference[f"{case} sizes"].tolist()
    found = np.stack([cases.samples(tile.pixels) for tile in tree.tiles])
    assert abs(found.astype(int) - reference[f"{case} pixels"]).max() <= 1


def test_the_bicubic_pass_across_is_exact_so_that_two_passes_stay_within_a_level(layouts, reference):
    firsts = [tree_of(layouts["bicubic"], shape).tiles[0].pixels for shape in cases.ACROSS_ONLY]
    assert [zlib.crc32(view.tobytes()) for view in firsts] == reference["bicubic across checksums"].tolist()


def test_two_pictures_have_the_references_tokens(layout, reference):
    tree = tree_of(layout, (1024, 768), (100, 70))
    assert list(tree.prefix + tree.branches[0]) == reference["pair tokens"].tolist()


@pytest.mark.parametrize("name", ["bilinear", "small tiles"])
def test_thousands_of_sizes_are_cut_as_the_reference_cuts_them(reference, name):
    tiling, compared = Tiling(**cases.SETTINGS[name][0]), 0
    for size, (columns, rows, *whole) in zip(cases.sweep(), reference[f"{name} sweep"].tolist(), strict=True):
        if whole[0] * whole[1] // 16**2 <= tiling.max_num_patches:  # past that, the reference's model fails
            grid = (columns, rows) if columns * rows > 1 else (0, 0)
            assert tiling.cut(Size(*size)) == TileGrid(*grid, Size(*whole)), size
            compared += 1
    assert compared > 2900


@pytest.mark.parametrize("shape", [(1, 2000), (65_535, 1), (40, 60_000)])
def test_a_sliver_is_squeezed_into_what_the_encoder_takes(layout, shape):
    assert sorted(tree_of(layout, shape).tiles[-1].pixels.shape) == [3, 32, 8192]


def test_the_longer_side_is_bounded_before_tiling(layout, reference):
    tree = tree_of(layout, (1600, 1200), max_side=640)
    assert list(tree.prefix + tree.branches[0]) == reference["bilinear 640x480 tokens"].tolist()
    assert tree_of(layout, (3, 3000), max_side=1).tiles[0].pixels.shape == (256, 256, 3)


def test_a_bound_that_shrinks_a_picture_is_never_silent(layout):
    job = cases.job_with(cases.file_of(cases.picture(400, 300)))
    assert layout.plan(replace(job, max_image_side=400)).warnings == ()
    assert layout.plan(replace(job, max_image_side=399)).warnings == (
        "images[0]: was scaled down to 399 pixels on its longer side, by image_resize_to_fit",
    )


def test_a_bound_never_enlarges_a_picture(layout):
    bounded, free = (tree_of(layout, (400, 300), max_side=side).tiles for side in (1024, None))
    assert np.array_equal(bounded[0].pixels, free[0].pixels)


def test_the_manuals_token_counts_are_right(layout):
    page = (Path(__file__).parents[3] / "docs" / "images.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\d+) x (\d+) \|.*\| (\d+) \| (\d+) \|$", page.replace(",", ""), re.MULTILINE)
    assert len(rows) == 6

    def length(*files, max_side=None):
        return len(layout.prompts(cases.job_with(*files, max_side=max_side))[0][1])

    for width, height, *counts in (map(int, row) for row in rows):
        file = cases.raw_png(width, height)
        assert [length(file, max_side=side) - length() for side in (None, 1024)] == counts
