"""The `meta.json` of an LFM2-VL export: consistent in itself, and true to a checkpoint."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, model_validator

from nimble_worker.families.lfm2.tiling import Tiling


def image_token_id(config: Mapping[str, Any]) -> object:
    """The first checkpoints call it an index."""
    return config.get("image_token_id", config.get("image_token_index", 396))


class Chunk(BaseModel):
    model_config = ConfigDict(strict=True)

    name: str
    start_layer: NonNegativeInt
    end_layer: PositiveInt
    conv_layer_indices: list[int]
    attention_layer_indices: list[int]


class Meta(BaseModel):
    """The names of the export's Core ML files are not read."""

    model_config = ConfigDict(strict=True)

    context_length: PositiveInt
    prefill_length: PositiveInt
    hidden_size: PositiveInt
    vocab_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    conv_kernel_size: PositiveInt
    bos_token_id: NonNegativeInt
    eos_token_id: NonNegativeInt
    pad_token_id: NonNegativeInt
    image_token_id: NonNegativeInt
    image_start_token_id: NonNegativeInt
    image_end_token_id: NonNegativeInt
    image_thumbnail_token_id: NonNegativeInt
    tile_size: PositiveInt
    encoder_patch_size: PositiveInt
    downsample_factor: PositiveInt
    min_tiles: PositiveInt
    max_tiles: PositiveInt
    use_thumbnail: bool
    min_image_tokens: PositiveInt
    max_image_tokens: PositiveInt
    max_num_patches: PositiveInt
    vision_hidden_size: PositiveInt
    projector_hidden_size: PositiveInt
    vision_position_embedding_size: PositiveInt
    chunk_order: list[str]
    chunks: list[Chunk]
    layer_types: list[Literal["conv", "full_attention"]]
    chat_template: str

    @property
    def tiling(self) -> dict[str, Any]:
        return self.model_dump(include=set(Tiling.model_fields)) | {"do_image_splitting": self.max_tiles > 1}

    @property
    def image_ids(self) -> dict[str, int]:
        return {name: value for name, value in self if name.startswith("image_")}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self._check_chunks()
        for name, value in self:
            if name.endswith("_token_id") and value >= self.vocab_size:
                raise ValueError(f"{name} is {value}, outside the vocabulary of {self.vocab_size}")
        if len(set(self.image_ids.values())) < len(self.image_ids):
            raise ValueError(f"{', '.join(self.image_ids)} must all differ")
        if self.prefill_length > self.context_length:
            raise ValueError("prefill_length is above context_length")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        needed = max(
            (self.tile_size // self.encoder_patch_size) ** 2 if self.max_tiles > 1 else 0,
            self.max_image_tokens * self.downsample_factor**2,
        )
        if self.max_num_patches < needed:
            raise ValueError(f"max_num_patches is {self.max_num_patches}, and a tile can have {needed}")
        return self

    def _check_chunks(self) -> None:
        chunks = {chunk.name: chunk for chunk in self.chunks}
        if len(chunks) < len(self.chunks) or sorted(self.chunk_order) != sorted(chunks):
            raise ValueError("chunk_order must name each of the chunks once")
        covered, layers = 0, len(self.layer_types)
        for chunk in map(chunks.__getitem__, self.chunk_order):
            name = ascii(chunk.name[:48])
            if not covered == chunk.start_layer < chunk.end_layer <= layers:
                raise ValueError(
                    f"chunks: {name} runs from layer {chunk.start_layer} to {chunk.end_layer}; "
                    f"it must start at {covered}, and end after that and by {layers}"
                )
            covered = chunk.end_layer
            for kind, field in (
                ("conv", "conv_layer_indices"),
                ("full_attention", "attention_layer_indices"),
            ):
                expected = [i for i in range(chunk.start_layer, covered) if self.layer_types[i] == kind]
                if sorted(getattr(chunk, field)) != expected:
                    raise ValueError(f"chunks: by layer_types, the {field} of {name} must be {expected}")
        if covered != layers:
            raise ValueError(f"chunks cover {covered} layers, and layer_types has {layers}")

    def disagreements(self, config: Mapping[str, Any]) -> list[str]:
        """With a checkpoint's config.json. What that leaves out has transformers' default."""
        if config.get("model_type") == "lfm2":
            return ["it describes a vision model, and the checkpoint reads text only"]
        text, vision = config.get("text_config") or {}, config.get("vision_config") or {}
        layers, attending = text.get("num_hidden_layers", 32), text.get("full_attn_idxs")
        kinds = ["full_attention" if attending is None or i in attending else "conv" for i in range(layers)]
        hidden, heads = text.get("hidden_size", 2560), text.get("num_attention_heads", 32)
        found = {
            "hidden_size": hidden,
            "vocab_size": text.get("vocab_size", 65536),
            "num_attention_heads": heads,
            "num_key_value_heads": text.get("num_key_value_heads", 8),
            "head_dim": text.get("head_dim") or hidden // heads,
            "conv_kernel_size": text.get("conv_L_cache", 3),
            "layer_types": text.get("layer_types") or kinds,
            "image_token_id": image_token_id(config),
            "encoder_patch_size": vision.get("patch_size", 16),
            "downsample_factor": config.get("downsample_factor", 2),
            "vision_hidden_size": vision.get("hidden_size", 768),
            "projector_hidden_size": config.get("projector_hidden_size", 2560),
            "vision_position_embedding_size": int(vision.get("num_patches", 256) ** 0.5),
        }
        faults = [
            f"{name} is {getattr(self, name)}, and the checkpoint has {value}"
            for name, value in found.items()
            if getattr(self, name) != value
        ]
        if self.context_length > (positions := text.get("max_position_embeddings", 128_000)):
            faults.append(
                f"context_length is {self.context_length}, and the checkpoint has {positions} positions"
            )
        return faults
