"""Merges a PEFT LoRA into a checkpoint as its rows are read."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nimble_worker.checkpoints.tensors import Checkpoint, Floats, Matrix, SafetensorsCheckpoint
from nimble_worker.core.errors import CorruptModelError, ModelError

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(rf"{re.escape(_PEFT_PREFIX)}(.+)\.lora_[AB]\.weight")
# No job reaches these parts of a model, so an adapter's changes to them do not matter.
_NEVER_RUN = ("model.visual.", "mtp.")
# The settings that may have any value while the adapter stays W + scale * B A on the published weights.
_ACCEPTED = {
    # Labels.
    "peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping",
    # The scale.
    "lora_alpha", "alpha_pattern", "use_rslora",
    # These show in the tensors, each of which is merged or refused.
    "r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "bias", "modules_to_save",
    # Read only in training, or only under a setting that is refused.
    "inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size",
    "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config",
}  # fmt: skip
# peft's other initialisations rewrite the base weights.
_ACCEPTED_INITS = ("true", "gaussian", "eva", "orthogonal", "mica", "nora")


class MergedCheckpoint:
    def __init__(self, base: Checkpoint, adapter: SafetensorsCheckpoint, config: Mapping[str, Any]) -> None:
        check_adapter(config)
        self._base, self._adapter, self._config = base, adapter, config
        self._shapes = adapter.shapes
        self._modules = set()
        for name in self._shapes:
            if (factor := _FACTOR.fullmatch(name)) is None:
                raise ModelError(f"the adapter's tensor {name} is not a LoRA factor of a linear layer")
            if not factor[1].startswith(_NEVER_RUN):
                self._modules.add(factor[1])
        if not self._modules:
            raise ModelError("the adapter changes none of the text model's layers")
        self._unmerged = set(self._modules)

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def array(self, name: str, *shape: int) -> Floats:
        return self._base.array(name, *shape)

    def matrix(self, name: str, height: int, width: int) -> Matrix:
        base, module = self._base.matrix(name, height, width), name.removesuffix(".weight")
        if module not in self._modules:
            return base
        self._unmerged.discard(module)
        down_name, up_name = (f"{_PEFT_PREFIX}{module}.lora_{factor}.weight" for factor in "AB")
        rank = self._shapes.get(down_name, (0,))[0]
        down, up = self._adapter.matrix(down_name, rank, width), self._adapter.matrix(up_name, height, rank)
        scale = self._alpha(module) / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

        def read(rows: range) -> Floats:
            # In float64, so that the order in which this machine's BLAS sums is lost in the rounding.
            change = up.read(rows).astype(np.float64) @ down.read(range(rank)).astype(np.float64)
            return (base.read(rows) + scale * change).astype(np.float32)

        return replace(base, read=read, stored_as=np.float32)

    def check_all_merged(self) -> None:
        if self._unmerged:
            raise ModelError(
                f"the adapter changes {min(self._unmerged)}, which this model cannot merge: "
                "it was probably trained on another base model"
            )

    def _alpha(self, module: str) -> float:
        names = (
            module,
            module.replace("model.", "model.language_model.", 1),
            module.replace("vision_tower.", "vision_tower.vision_model.", 1),
        )
        try:
            for pattern, alpha in (self._config.get("alpha_pattern") or {}).items():
                if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
                    return float(alpha)
            return float(self._config["lora_alpha"])
        except (KeyError, TypeError, ValueError, re.error) as error:
            raise CorruptModelError(
                "adapter_config.json has no usable lora_alpha or alpha_pattern"
            ) from error


def check_adapter(config: Mapping[str, Any]) -> None:
    """Refuses an `adapter_config.json` with any setting in use that is not known to merge exactly."""
    if config.get("peft_type", "LORA") != "LORA":
        raise ModelError(f"the adapter is of type {config['peft_type']}; only LORA can be merged")
    for key, value in config.items():
        is_accepted = (
            str(value).lower() in _ACCEPTED_INITS if key == "init_lora_weights" else key in _ACCEPTED
        )
        # peft saves every setting, and those not in use as null, false or empty.
        if value and not is_accepted:
            raise ModelError(
                f"the adapter uses {key}={value}; merge it with peft first, and name the result as the model"
            )
