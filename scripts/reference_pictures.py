"""Records the tokens and pixels that transformers' LFM2-VL processor gives, for the tests.

    make reference

It applies the chat template and tokenizes by itself. The fixture keeps a sample of each view's pixels,
so this also compares every pixel with nimble-worker's, and prints the gaps.
"""

import tempfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import PIL
import torch
import transformers

from nimble_worker.families.lfm2.resizing import views
from nimble_worker.families.lfm2.tiling import Tiling
from nimble_worker.images.sizes import Size
from tests.images import cases

FIXTURE = Path(cases.__file__).parents[1] / "fixtures" / "lfm2_pictures.npz"

SYSTEM = "Answer each multiple-choice question with the letter of the best option, and nothing else."
ASKED = (
    "The export button shows this.\n\nQuestion: Who takes it?\nA. web: Pages\nB. ops\nAnswer with the letter."
)
IMAGE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def load_processor(changes):
    with tempfile.TemporaryDirectory() as scratch:
        return transformers.Lfm2VlProcessor.from_pretrained(
            cases.write_processor_files(Path(scratch), changes)
        )


def processed(processor, parts, pictures):
    """The prompt's tokens, and each view's pixels, put together again from their patches."""
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": parts}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    found = processor(text=[prompt], images=[pictures], truncation=False, return_tensors="np")
    pixels = []
    for patches, (down, across) in zip(found["pixel_values"], found["spatial_shapes"], strict=True):
        grid = patches[: down * across].reshape(down, across, 16, 16, 3).swapaxes(1, 2)
        pixels.append(np.rint((grid.reshape(down * 16, across * 16, 3) + 1) * 127.5).astype(np.uint8))
    return found["input_ids"][0].astype(np.int16), pixels


def layouts(processor):
    """For each size of the sweep: columns, rows, and the width and height of the view of the whole."""
    images = processor.image_processor
    names = (
        "downsample_factor", "min_tiles", "max_tiles", "min_image_tokens", "max_image_tokens",
        "encoder_patch_size", "tile_size", "max_pixels_tolerance",
    )  # fmt: skip
    settings = {name: getattr(images, name) for name in names}
    found = (images._get_split_layout(height, width, **settings) for width, height in cases.sweep())
    return np.array([(columns, rows, width, height) for _, rows, columns, height, width in found], np.int16)


def main():
    versions = [f"{module.__name__} {module.__version__}" for module in (torch, transformers, PIL)]
    recorded = {"made with": np.array(versions)}
    for name, (changes, shapes) in cases.SETTINGS.items():
        processor, tiling, gaps = load_processor(changes), Tiling(**changes), Counter()
        for shape in shapes:
            picture, case = cases.picture(*shape), "{} {}x{}".format(name, *shape)
            recorded[f"{case} tokens"], pixels = processed(processor, [IMAGE, text(ASKED)], [picture])
            recorded[f"{case} sizes"] = np.array([view.shape[:2] for view in pixels])
            recorded[f"{case} pixels"] = np.stack([cases.samples(view) for view in pixels])
            ours = views(picture, Size(*shape), tiling.cut(Size(*shape)), tiling)
            for found, expected in zip(ours, pixels, strict=True):
                gaps.update(dict(enumerate(np.bincount(abs(found.astype(int) - expected).ravel()).tolist())))
        print(f"{name}: values by their gap in levels: {dict(gaps)}")
        if name in ("bilinear", "small tiles"):
            recorded[f"{name} sweep"] = layouts(processor)
    bicubic = load_processor(cases.SETTINGS["bicubic"][0])
    firsts = (processed(bicubic, [IMAGE], [cases.picture(*shape)])[1][0] for shape in cases.ACROSS_ONLY)
    recorded["bicubic across checksums"] = np.array([zlib.crc32(view.tobytes()) for view in firsts])
    parts = [text("Image 1:"), IMAGE, text("Image 2:"), IMAGE, text(ASKED)]
    pair = [cases.picture(1024, 768), cases.picture(100, 70)]
    recorded["pair tokens"], _ = processed(load_processor({}), parts, pair)
    np.savez_compressed(FIXTURE, **recorded)


if __name__ == "__main__":
    main()
