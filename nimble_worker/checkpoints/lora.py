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
# Each of these makes the adapter more than W + scale * B A on the published weights.
_UNSUPPORTED = (
    "use_dora", "use_qalora", "fan_in_fan_out", "lora_bias", "layer_replication", "alora_invocation_tokens",
)  # fmt: skip
_REWRITES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class MergedCheckpoint:
    def __init__(self, base: Checkpoint, adapter: SafetensorsCheckpoint, config: Mapping[str, Any]) -> None:
        _check_supported(config)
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


def _check_supported(config: Mapping[str, Any]) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise ModelError(f"the adapter is of type {config['peft_type']}; only LORA can be merged")
    found = [key for key in _UNSUPPORTED if config.get(key)]
    if str(config.get("init_lora_weights")).lower().startswith(_REWRITES_THE_BASE):
        found.append(f"init_lora_weights={config['init_lora_weights']}")
    if found:
        raise ModelError(
            f"the adapter uses {found[0]}; merge it with peft first, and name the result as the model"
        )
