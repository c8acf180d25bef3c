"""Which architecture a `config.json` describes, and the precision in which it should run."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ValidationError

from nimble_worker.core.errors import ModelError, SettingsError
from nimble_worker.families.lfm2.config import Lfm2Config, Lfm2VlConfig
from nimble_worker.families.llama import LlamaConfig
from nimble_worker.families.qwen3_5 import Qwen35Config
from nimble_worker.families.t5.graph import T5Config
from nimble_worker.graph.builder import Device, Precision

Architecture = LlamaConfig | T5Config
LayoutName = Literal["nimble", "labels", "chat"]

# Part of every cache key: raise it whenever a change would build another graph or other weights.
GRAPH_REVISION = 2

_FAMILIES: dict[str, type[Architecture]] = {
    "llama": LlamaConfig,
    "lfm2": Lfm2Config,
    "lfm2_vl": Lfm2VlConfig,
    "lfm2-vl": Lfm2VlConfig,
    "qwen3_5": Qwen35Config,
    "qwen3_5_text": Qwen35Config,
    "t5": T5Config,
}
# A property of the model, not of free memory, which would make the bits depend on the machine.
_MOST_PARAMETERS_IN_FP32 = 2 * 10**9


def architecture_from(config: Mapping[str, Any]) -> Architecture:
    family = _FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise ModelError(
            f"config.json: the model_type {config.get('model_type')!r} is not one of {', '.join(_FAMILIES)}"
        )
    if config.get("quantization_config"):
        raise ModelError(
            "config.json: this checkpoint is quantized; name the original, with --precision int8"
        )
    try:
        return family.model_validate(dict(config))
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(f"config.json: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    except (TypeError, ValueError) as error:
        raise ModelError(f"config.json is malformed: {error}") from None


def layout_of(architecture: Architecture) -> LayoutName:
    if isinstance(architecture, Lfm2Config):
        return "chat"
    return "labels" if isinstance(architecture, T5Config) else "nimble"


def precision_for(
    architecture: Architecture, device: Device, asked: Precision | Literal["auto"]
) -> Precision:
    if device == "cpu":
        small = architecture.rough_parameters <= _MOST_PARAMETERS_IN_FP32
        return asked if asked != "auto" else "fp32" if small else "fp16"
    if asked == "w8a8":
        raise SettingsError("precision: w8a8 runs on a CPU only; on CUDA, int8 has the small weights")
    if isinstance(architecture, T5Config):
        return "fp32" if asked == "auto" else asked
    if asked == "fp32":
        raise SettingsError(
            "precision: CUDA's attention over a shared prefix has no fp32; use fp16 or the CPU"
        )
    return "fp16" if asked == "auto" else asked
