"""An LFM2 checkpoint's contract: its limits, its prompt's frame and how it takes images.

A `meta.json` beside the weights is the model's card. What it does not say, or all if there is none,
comes from the checkpoint's own files.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from nimble_worker.checkpoints.files import read_validated, validated
from nimble_worker.checkpoints.sources import FolderSource, Source
from nimble_worker.core.errors import CorruptModelError, ModelError
from nimble_worker.families.chat_contract import MOST_TOKENS, ChatContract, read_frame, special_tokens
from nimble_worker.families.family import ModelFiles
from nimble_worker.families.lfm2.meta import Meta, image_token_id
from nimble_worker.families.lfm2.pictures import IMAGE_TOKEN, ImageConfig, TiledPictures
from nimble_worker.families.lfm2.tiling import Tiling
from nimble_worker.prompts.chat import ChatLayout
from nimble_worker.prompts.chat_template import render_frame
from nimble_worker.prompts.plan import Tokenizer

META_FILE = "meta.json"

_PREFILL_LENGTH = 256
_TOKENS = {"bos_token": "<|startoftext|>", "eos_token": "<|im_end|>", "pad_token": "<|pad|>"}
# The graph scales pixels from 0..255 to -1..1, and the layout puts markers around an image.
_FIXED_SETTINGS = {
    "use_image_special_tokens": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


class Lfm2Contract(ChatContract):
    token_ids: dict[str, int] = Field(default_factory=dict)
    sight: ImageConfig | None = None


def chat_layout(contract: Lfm2Contract, tokenizer: Tokenizer) -> ChatLayout:
    for text, stated in contract.token_ids.items():
        if tokenizer.encode_template(text) != (stated,):
            raise ModelError(f"{META_FILE} gives {text!a} the id {stated}, and tokenizer.json does not")
    pictures = TiledPictures(contract.sight, tokenizer) if contract.sight else None
    return ChatLayout(tokenizer, contract.frame, contract.context_length, pictures)


def refuse_core_ml_export(source: Source) -> None:
    """Call it before looking for config.json, which an export may lack."""
    if not isinstance(source, FolderSource) or any(source.folder.glob("*.safetensors")):
        return
    is_bare_card = not source.find("config.json") and "chunk_order" in ModelFiles(source).json(META_FILE)
    if is_bare_card or any(source.folder.glob("*.mlpackage")):
        raise ModelError(
            f"{source.label} is a Core ML export, and its .mlpackage files are not run here. Name the "
            "safetensors checkpoint that it was made from, such as --model LiquidAI/LFM2.5-VL-1.6B or "
            f"LiquidAI/LFM2-VL-1.6B; to keep the export's limits, put {META_FILE} beside its weights"
        )


def read_contract(files: ModelFiles, config: Mapping[str, Any]) -> Lfm2Contract:
    """`config` is the checkpoint's config.json, already accepted as `lfm2` or `lfm2_vl`."""
    meta = _meta(files, config)
    images = _image_config(files, config, meta) if config.get("model_type") != "lfm2" else None
    stated, image_token = special_tokens(files), IMAGE_TOKEN if images else None
    tokens = {name: stated.get(name) or text for name, text in _TOKENS.items()}
    if meta:
        return Lfm2Contract(
            context_length=meta.context_length,
            prefill_length=meta.prefill_length,
            frame=render_frame(meta.chat_template, tokens, f"{files.weights.label}/{META_FILE}", image_token),
            token_ids={text: getattr(meta, f"{name}_id") for name, text in tokens.items()},
            sight=images,
        )
    positions = (config.get("text_config") or config).get("max_position_embeddings", MOST_TOKENS)
    return Lfm2Contract(
        context_length=min(positions, MOST_TOKENS),
        prefill_length=_PREFILL_LENGTH,
        frame=read_frame(files, tokens, image_token),
        sight=images,
    )


def _meta(files: ModelFiles, config: Mapping[str, Any]) -> Meta | None:
    path = files.find(META_FILE)
    if path is None:
        return None
    meta = read_validated(Meta, path)
    validated(Tiling, meta.tiling, str(path))
    if faults := meta.disagreements(config):
        raise CorruptModelError(f"{path} is not this checkpoint's card: {'; '.join(faults)}")
    return meta


def _image_config(files: ModelFiles, config: Mapping[str, Any], meta: Meta | None) -> ImageConfig:
    processor = files.json("processor_config.json")
    nested = processor.get("image_processor")
    own = nested if isinstance(nested, dict) else files.json("preprocessor_config.json")
    # The first releases keep the tiling among the processor's settings, not the image processor's.
    settings = {name: value for part in (processor, own) for name, value in part.items() if value is not None}
    at = f"{files.weights.label}: the image processor"
    for name, expected in _FIXED_SETTINGS.items():
        if settings.get(name, expected) != expected:
            raise ModelError(f"{at}: {name} is {settings[name]!a}; only {expected} is supported")
    fixed = {
        "encoder_patch_size": (config.get("vision_config") or {}).get("patch_size", 16),
        "downsample_factor": config.get("downsample_factor", 2),
    }
    ids = meta.image_ids if meta else {"image_token_id": image_token_id(config)}
    tiling = validated(Tiling, fixed | settings | (meta.tiling if meta else {}), at)
    for name, expected in fixed.items():
        if (found := getattr(tiling, name)) != expected:
            raise CorruptModelError(f"{at}: {name} is {found}, and config.json has {expected}")
    return validated(ImageConfig, {"tiling": tiling, **ids}, at)
