"""Tiny image encoders with the real tensor names, and the pictures whose results transformers recorded."""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.lfm2_jobs import picture

FIXTURE = Path(__file__).with_name("fixtures") / "vit_reference.json"

WIDTH, INNER, PATCH = 64, 128, 4
_SHARED = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": PATCH}
VIT = _SHARED | {"model_type": "vit", "intermediate_size": INNER, "image_size": 24}
# Its learned grid is 9 x 9, which the first processor below shrinks and the second enlarges.
DINOV2 = _SHARED | {"model_type": "dinov2", "mlp_ratio": 2, "image_size": 36, "layer_norm_eps": 1e-3}
CROPPING = {
    "image_processor_type": "BitImageProcessor",
    "size": {"shortest_edge": 28},
    "crop_size": {"height": 24, "width": 24},
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}
LABELS = {"id2label": {"0": "crane", "1": "hat", "2": "crane", "3": "shoe"}}

# Each one's config.json and preprocessor_config.json.
CHECKPOINTS = {
    "vit": (
        VIT | {"architectures": ["ViTModel"], "qkv_bias": False, "hidden_act": "gelu_pytorch_tanh"},
        {"feature_extractor_type": "ViTFeatureExtractor", "size": 24, "resample": 3, "do_normalize": False},
    ),
    "vit-classifier": (VIT | LABELS | {"architectures": ["ViTForImageClassification"]}, {"size": 24}),
    "dinov2": (DINOV2 | {"architectures": ["Dinov2Model"]}, CROPPING),
    # Its side is no multiple of a patch's.
    "dinov2-classifier": (
        DINOV2 | LABELS | {"architectures": ["Dinov2ForImageClassification"]},
        {"size": 50, "crop_size": 46, "resample": 2, "do_pad": None},
    ),
}
# Shrunk, enlarged, left alone, and both at once.
SIZES = [(333, 200), (75, 210), (9, 13), (24, 24), (28, 41), (1, 1), (700, 3)]


def pictures():
    return [picture(*size) for size in SIZES]


def write_tiny_vit(folder, name, processor=None, **changes):
    config, own_processor = CHECKPOINTS[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "preprocessor_config.json").write_text(json.dumps(own_processor | (processor or {})))
    save_file(
        {key: _noise(key, shape) for key, shape in _shapes(config).items()}, folder / "model.safetensors"
    )
    return folder


def _shapes(config):
    is_vit = config["model_type"] == "vit"
    norms = ("layernorm_before", "layernorm_after") if is_vit else ("norm1", "norm2")
    up, down = ("intermediate.dense", "output.dense") if is_vit else ("mlp.fc1", "mlp.fc2")
    layer = {f"attention.attention.{part}": (WIDTH, WIDTH) for part in ("query", "key", "value")}
    layer |= {"attention.output.dense": (WIDTH, WIDTH), up: (INNER, WIDTH), down: (WIDTH, INNER)}
    layer |= dict.fromkeys(norms, (WIDTH,))
    modules = {f"encoder.layer.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    modules |= {"embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH), "layernorm": (WIDTH,)}
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 1 + (config["image_size"] // PATCH) ** 2, WIDTH),
    }
    for name, shape in modules.items():
        shapes[f"{name}.weight"] = shape
        if config.get("qkv_bias", True) or "attention.attention" not in name:
            shapes[f"{name}.bias"] = shape[:1]
    if not is_vit:
        shapes |= {f"encoder.layer.{i}.layer_scale{n}.lambda1": (WIDTH,) for i in range(2) for n in (1, 2)}
    if "id2label" not in config:
        return shapes
    count = len(config["id2label"])
    head = {"classifier.weight": (count, WIDTH if is_vit else 2 * WIDTH), "classifier.bias": (count,)}
    return {f"{config['model_type']}.{name}": shape for name, shape in shapes.items()} | head


def _noise(name, shape):
    is_gain = len(shape) == 1 and not name.endswith(".bias")
    deviation = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 and name.endswith(".weight") else 0.3
    return (
        np.random.RandomState(zlib.crc32(name.encode())).normal(is_gain, deviation, shape).astype(np.float32)
    )
