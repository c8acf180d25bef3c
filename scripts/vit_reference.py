"""Records what transformers' processors and models give for the tiny image encoders, for the tests.

make reference
"""

import io
import json
import tempfile
import zlib
from pathlib import Path

import PIL.Image
import torch
import transformers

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
