"""An LFM2 checkpoint's contract: its limits, its prompt's frame and how it takes images.

A `meta.json` beside the weights is the model's card. What it does not say, or all if there is none,
comes from the checkpoint's own files.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from nimble_worker.checkpoints.files import Record, read_json_object
from nimble_worker.checkpoints.sources import FolderSource, Source
from nimble_worker.core.errors import CorruptModelError, ModelAccessError, ModelError
from nimble_worker.families.lfm2.meta import Meta, image_token_id
from nimble_worker.families.lfm2.pictures import ImageConfig, TiledPictures
from nimble_worker.families.lfm2.tiling import Tiling
from nimble_worker.prompts.chat import ChatLayout, Frame
from nimble_worker.prompts.chat_template import render_frame
from nimble_worker.prompts.plan import Tokenizer

META_FILE = "meta.json"

# Without a card. A config's own 128,000 positions would have every worker hold memory for them.
_CONTEXT_LENGTH = 8192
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


class Lfm2Contract(BaseModel):
    """The template is kept as the frame that it rendered, so a built model never runs it again."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    context_length: PositiveInt
    prefill_length: PositiveInt
    frame: Frame
    token_ids: dict[str, int] = {}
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
    is_bare_card = not source.find("config.json") and "chunk_order" in _optional(source, META_FILE)
    if is_bare_card or any(source.folder.glob("*.mlpackage")):
        raise ModelError(
            f"{source.label} is a Core ML export, and its .mlpackage files are not run here. Name the "
            "safetensors checkpoint that it was made from, such as --model LiquidAI/LFM2.5-VL-1.6B or "
            f"LiquidAI/LFM2-VL-1.6B; to keep the export's limits, put {META_FILE} beside its weights"
        )


def read_contract(source: Source, config: Mapping[str, Any]) -> Lfm2Contract:
    """`config` is the source's config.json, already accepted as `lfm2` or `lfm2_vl`."""
    meta = _meta(source, config)
    sight = _sight(source, config, meta) if config.get("model_type") != "lfm2" else None
    tokenizer_config = _optional(source, "tokenizer_config.json")
    tokens = {name: _token(tokenizer_config.get(name)) or text for name, text in _TOKENS.items()}
    origin, template = (META_FILE, meta.chat_template) if meta else _template(source, tokenizer_config)
    frame = render_frame(template, tokens, f"{source.label}/{origin}", images=sight is not None)
    if meta:
        return Lfm2Contract(
            context_length=meta.context_length,
            prefill_length=meta.prefill_length,
            frame=frame,
            token_ids={text: getattr(meta, f"{name}_id") for name, text in tokens.items()},
            sight=sight,
        )
    positions = (config.get("text_config") or config).get("max_position_embeddings", _CONTEXT_LENGTH)
    return Lfm2Contract(
        context_length=min(positions, _CONTEXT_LENGTH),
        prefill_length=_PREFILL_LENGTH,
        frame=frame,
        sight=sight,
    )


def _meta(source: Source, config: Mapping[str, Any]) -> Meta | None:
    path = source.find(META_FILE)
    if path is None:
        return None
    meta = _validated(Meta, read_json_object(path), str(path))
    _validated(Tiling, meta.tiling, str(path))
    if faults := meta.disagreements(config):
        raise CorruptModelError(f"{path} is not this checkpoint's card: {'; '.join(faults)}")
    return meta


def _sight(source: Source, config: Mapping[str, Any], meta: Meta | None) -> ImageConfig:
    processor = _optional(source, "processor_config.json")
    nested = processor.get("image_processor")
    own = nested if isinstance(nested, dict) else _optional(source, "preprocessor_config.json")
    # The first releases keep the tiling among the processor's settings, not the image processor's.
    settings = {name: value for part in (processor, own) for name, value in part.items() if value is not None}
    at = f"{source.label}: the image processor"
    for name, expected in _FIXED_SETTINGS.items():
        if settings.get(name, expected) != expected:
            raise ModelError(f"{at}: {name} is {settings[name]!a}; only {expected} is supported")
    fixed = {
        "encoder_patch_size": (config.get("vision_config") or {}).get("patch_size", 16),
        "downsample_factor": config.get("downsample_factor", 2),
    }
    ids = meta.image_ids if meta else {"image_token_id": image_token_id(config)}
    tiling = _validated(Tiling, fixed | settings | (meta.tiling if meta else {}), at)
    sight = _validated(ImageConfig, {"tiling": tiling, **ids}, at)
    for name, expected in fixed.items():
        if (found := getattr(sight.tiling, name)) != expected:
            raise CorruptModelError(f"{at}: {name} is {found}, and config.json has {expected}")
    return sight


def _template(source: Source, tokenizer_config: Mapping[str, Any]) -> tuple[str, str]:
    if path := source.find("chat_template.jinja"):
        return path.name, _read_text(path)
    holders = {
        "chat_template.json": _optional(source, "chat_template.json"),
        "tokenizer_config.json": tokenizer_config,
    }
    for name, holder in holders.items():
        template = holder.get("chat_template")
        if isinstance(template, list):
            named = (
                entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default"
            )
            template = next(named, {}).get("template")
        if isinstance(template, str):
            return name, template
    raise ModelError(
        f"{source.label} has no chat template in {META_FILE}, chat_template.jinja or tokenizer_config.json"
    )


def _validated(shape: type[Record], document: Mapping[str, Any], at: str) -> Record:
    try:
        return shape.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        parts = [at, ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")]
        raise CorruptModelError(": ".join(filter(None, parts))) from None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelAccessError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CorruptModelError(f"{path} is not UTF-8 text") from error


def _optional(source: Source, name: str) -> dict[str, Any]:
    path = source.find(name)
    return read_json_object(path) if path else {}


def _token(value: object) -> str | None:
    """Older files hold a token as an object."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None
