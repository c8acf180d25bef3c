"""The checkpoints and jobs whose logits scripts/lfm2_reference.py records from transformers."""

import io
import json
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from nimble_worker.core.images import local_images
from nimble_worker.core.job import job_from
from tests.reference_jobs import JOBS, TICKET
from tests.support import largest_gap
from tests.tiny_lfm2 import TEXT_CONFIG, VL_CONFIG, write_tiny_lfm2, write_tiny_lfm2_vl

FIXTURE = Path(__file__).with_name("fixtures") / "lfm2_logits.json"

# A job, and the width and height of each of its images.
CASES = {
    "ticket": (TICKET, []),
    "long state": (JOBS["long state"], []),
    "many questions": (JOBS["many questions"], []),
    "one image": (TICKET, [(512, 512)]),
    # The learned grid of positions is 16 x 16: this one shrinks it one way and stretches it the other.
    "a strip": (TICKET, [(1216, 96)]),
    "tiled image": (TICKET, [(1100, 620)]),
    "several images": (TICKET, [(320, 256), (600, 1000), (50, 90)]),
}

write_variant = partial(
    write_tiny_lfm2_vl,
    tower="model.vision_tower",
    projector_use_layernorm=False,
    projector_bias=False,
    projector_hidden_act="gelu_pytorch_tanh",
    text_config=TEXT_CONFIG | {"conv_bias": True, "conv_L_cache": 4},
    vision_config=VL_CONFIG["vision_config"] | {"hidden_act": "gelu"},
)

# How each checkpoint is written, and its cases.
CHECKPOINTS = {
    "text": (write_tiny_lfm2, ["ticket", "long state", "many questions"]),
    "vision": (write_tiny_lfm2_vl, ["ticket", "one image", "a strip", "tiled image", "several images"]),
    "variant": (write_variant, ["a strip"]),
}


@cache
def picture(width, height):
    """A PNG of coloured blocks, none like another, whose edges fall inside patches."""
    colours = np.random.RandomState(width).randint(0, 256, (height // 11 + 1, width // 7 + 1, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours.repeat(11, 0).repeat(7, 1)[:height, :width]).save(file, "PNG", compress_level=1)
    return file.getvalue()


def job_of(case):
    document, sizes = CASES[case]
    return replace(
        job_from(document | {"logits": True}), images=local_images(picture(*size) for size in sizes)
    )


def logits_for(classifier, case):
    answers = classifier.submit(job_of(case)).result().answers
    return {key: list(answer.logits.values()) for key, answer in answers.items()}


def gap_to_transformers(classifier, checkpoint, case):
    return largest_gap(logits_for(classifier, case), json.loads(FIXTURE.read_text())[checkpoint][case])
