"""Pictures for the tests, and the cases that scripts/reference_pictures.py records from transformers."""

import io
import json
import struct
import zlib
from dataclasses import replace

import numpy as np
import PIL.Image

from nimble_worker.checkpoints.sources import FolderSource
from nimble_worker.core.images import local_images
from nimble_worker.core.job import job_from
from nimble_worker.families.family import ModelFiles
from nimble_worker.families.lfm2.contract import chat_layout, read_contract
from nimble_worker.prompts.tokenizer import FileTokenizer
from tests import tiny_lfm2

# Width and height: tiny, either side of each threshold, screens, photographs, tied grids and strips.
SHAPES = [
    (1, 1), (3, 200), (16, 16), (48, 80), (100, 70), (255, 257), (256, 256), (400, 300), (512, 512),
    (640, 480), (719, 719), (720, 721), (721, 721), (800, 600), (1024, 512), (1024, 768), (1087, 1086),
    (1280, 720), (1280, 1024), (1500, 1500), (1920, 1080), (750, 1334), (2016, 1512), (2400, 600),
    (2800, 800), (4000, 20), (5000, 300), (360, 9000), (120, 24000),
]  # fmt: skip
_FEW = [(100, 70), (640, 480), (1280, 1024), (360, 9000)]

# Changes to the checkpoint's processor settings, and the shapes tried with each.
SETTINGS = {
    "bilinear": ({}, SHAPES),
    "bicubic": ({"resample": 3}, [*_FEW, (1, 1), (1920, 1080), (5000, 300)]),
    "no thumbnail": ({"use_thumbnail": False}, _FEW[1:3]),
    "no splitting": ({"do_image_splitting": False}, _FEW[2:]),
    "small tiles": ({"tile_size": 256, "max_tiles": 4, "min_image_tokens": 8, "max_image_tokens": 32}, _FEW),
}
CASES = [(name, shape) for name, (_, shapes) in SETTINGS.items() for shape in shapes]
# Their first view is resized across only: enlarged, reduced, and as a tile of a sheet.
ACROSS_ONLY = [(310, 256), (330, 256), (1100, 512)]

JOB = {
    "state": "The export button shows this.",
    "questions": {
        "team": {"type": "choice", "instructions": "Who takes it?", "criteria": {"web": "Pages", "ops": None}}
    },
}


def write_processor_files(folder, changes=None):
    """All of a tiny checkpoint that a layout or a processor reads."""
    files = {
        "config.json": tiny_lfm2.VL_CONFIG,
        "tokenizer.json": tiny_lfm2.lfm2_tokenizer(),
        "preprocessor_config.json": tiny_lfm2.PREPROCESSOR_CONFIG | (changes or {}),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return tiny_lfm2.write_chat_files(folder)


def picture(width, height):
    """Noise, sharp blocks and a slope, one to a channel: each shows another fault of a resize."""
    random = np.random.RandomState(width * 31 + height)
    noise = random.randint(0, 256, (height, width), np.uint8)
    blocks = random.randint(0, 2, (height // 23 + 1, width // 23 + 1), np.uint8) * 255
    slope = np.add.outer(np.arange(height) // 5, np.arange(width) // 3).astype(np.uint8)
    return PIL.Image.fromarray(np.dstack([noise, blocks.repeat(23, 0).repeat(23, 1)[:height, :width], slope]))


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **({"compress_level": 0} if kind == "PNG" else {}) | options)
    return file.getvalue()


def samples(view):
    """20 x 20 pixels of a view, its edges among them. All of them would take a hundred megabytes."""
    rows, columns = (np.linspace(0, side - 1, 20).astype(int) for side in view.shape[:2])
    return view[np.ix_(rows, columns)]


def sweep():
    """Sizes for the arithmetic alone: random ones, and round ones, where grids tie and halves round."""
    random = np.random.RandomState(7)
    spread = np.exp(random.uniform(np.log(24), np.log(6000), (1500, 2))).astype(int)
    return np.concatenate([spread, random.randint(1, 50, (1500, 2)) * 80]).tolist()


def layout_in(folder):
    config = json.loads((folder / "config.json").read_text())
    return chat_layout(
        read_contract(ModelFiles(FolderSource(folder)), config), FileTokenizer(folder / "tokenizer.json")
    )


def job_with(*files, max_side=None):
    return replace(job_from(JOB, local_images(files)), max_image_side=max_side)


def png_chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def raw_png(width, height, depth=8, colour=0, rows=(), extra=b""):
    """For the kinds that Pillow cannot write, and for headers that promise more than the file holds."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + png_chunk(b"IEND", b"")
