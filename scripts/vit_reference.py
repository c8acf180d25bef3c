"""Holds the image encoders to transformers, which resizes and normalises for itself.

`make reference` records the tiny checkpoints' results for the tests. `make compare-encoders` checks real
weights, on the tests' pictures and on every file in the folder that PHOTOS names.
"""

import io
import json
import os
import tempfile
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from transformers.image_utils import load_image

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.images import local_images
from nimble_worker.core.job import Job
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.devices import choose_device
from nimble_worker.engine.lanes import Engine
from nimble_worker.prompts.plan import Plan
from nimble_worker.store.resolve import open_model
from tests import tiny_vits


def output_of(folder, images):
    """A classifier's logits, or else the class token, for each image."""
    is_classifier = "Classification" in transformers.AutoConfig.from_pretrained(folder).architectures[0]
    kind = transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel
    processor, model = transformers.AutoImageProcessor.from_pretrained(folder), kind.from_pretrained(folder)
    with torch.no_grad():
        outputs = [model(**processor(image, return_tensors="pt")) for image in images]
    return torch.cat([found.logits if is_classifier else found.last_hidden_state[:, 0] for found in outputs])


def pixel_checksums(folder, images):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, do_rescale=False, do_normalize=False)
    squares = (processor(image, return_tensors="pt").pixel_values[0].permute(1, 2, 0) for image in images)
    return [zlib.crc32(square.to(torch.uint8).numpy().tobytes()) for square in squares]


def image_case(name):
    """Yields what it checked, and the largest gap. A class token is compared at its own length."""
    photos = sorted(Path(folder).iterdir()) if (folder := os.environ.get("PHOTOS")) else []
    files = tiny_vits.pictures() + [path.read_bytes() for path in photos]
    images, found = [load_image(PIL.Image.open(io.BytesIO(file))) for file in files], {}
    for precision in ("fp32", "w8a8"):
        model = open_model(model_settings(model=name, precision=precision), "cpu", ignore_progress)
        trees = [model.layout.plan(Job("", (), images=local_images(file))).trees[0] for file in files]
        with closing(Engine(model.spec, choose_device("cpu"), threads=1)) as engine:
            found[precision] = np.array([engine.run(Plan((tree,)))[0][0] for tree in trees])
        with closing(Engine(model.spec, choose_device("cpu"), threads=3)) as engine:
            is_same = np.array(engine.run(Plan(tuple(trees[:2])))).tobytes() == found[precision][:2].tobytes()
        yield f"{precision}, on 3 threads", 0.0 if is_same else np.inf
    pixels = [zlib.crc32(tree.tiles[0].pixels.tobytes()) for tree in trees]
    yield f"the pixels of {len(files)} images", 0.0 if pixels == pixel_checksums(name, images) else np.inf
    yield "fp32, against the reference", np.abs(found["fp32"] - output_of(name, images).numpy()).max()


def main():
    images, recorded = [PIL.Image.open(io.BytesIO(file)) for file in tiny_vits.pictures()], {}
    for name in tiny_vits.CHECKPOINTS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = tiny_vits.write_tiny_vit(Path(scratch), name)
            outputs = output_of(folder, images).double().round(decimals=5).tolist()
            recorded[name] = {"pixels": pixel_checksums(folder, images), "outputs": outputs}
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in recorded.items())
    tiny_vits.FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
