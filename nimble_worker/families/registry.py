"""The families, and which of them a `config.json`, a built folder or a graph belongs to."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnx import GraphProto

from nimble_worker.checkpoints.files import validated
from nimble_worker.core.errors import ModelError
from nimble_worker.families.encoders.bert import Bert, DistilBert, MpNet, Roberta, XlmRoberta
from nimble_worker.families.encoders.deberta import Deberta
from nimble_worker.families.encoders.modernbert import ModernBert
from nimble_worker.families.encoders.vit import Dinov2, Vit
from nimble_worker.families.family import Family
from nimble_worker.families.lfm2.contract import refuse_core_ml_export as refuse_core_ml_export
from nimble_worker.families.lfm2.family import Lfm2, Lfm2Vl
from nimble_worker.families.llama import Llama
from nimble_worker.families.qwen import Qwen2, Qwen3
from nimble_worker.families.qwen3_5 import Qwen35
from nimble_worker.families.t5.family import T5

# Part of every cache key: raise it whenever a change would build another graph or other weights.
GRAPH_REVISION = 2

# The first whose miniature can stand in for a graph is taken, so those with more kinds of layer come first.
_ENCODERS: tuple[type[Family], ...] = (Deberta, ModernBert, Bert, Roberta, XlmRoberta, DistilBert, MpNet)
_FAMILIES: tuple[type[Family], ...] = (*_ENCODERS, Vit, Dinov2, T5, Qwen35, Lfm2Vl, Lfm2, Llama, Qwen2, Qwen3)
_BY_TYPE = {name: family for family in _FAMILIES for name in family.model_types}


def family_named(model_type: object, at: str) -> type[Family]:
    if not isinstance(model_type, str) or model_type not in _BY_TYPE:
        raise ModelError(f"{at}: the model_type {model_type!r} is not one of {', '.join(sorted(_BY_TYPE))}")
    return _BY_TYPE[model_type]


def family_from(config: Mapping[str, Any]) -> Family:
    family = family_named(config.get("model_type"), "config.json")
    if config.get("quantization_config"):
        raise ModelError(
            "config.json: this checkpoint is quantized; name the original, with --precision int8"
        )
    try:
        return validated(family, dict(config), "config.json", ModelError)
    except (TypeError, ValueError) as error:
        raise ModelError(f"config.json is malformed: {error}") from None


def first_release_type(layout: str, has_tower: bool) -> str:
    """The first release's folders name no model_type. Each of its layouts had one runner."""
    return {"labels": "t5", "chat": "lfm2_vl" if has_tower else "lfm2"}.get(layout, "llama")


def miniature_of(graphs: Sequence[GraphProto]) -> Family:
    """Read off the graphs, since a built folder has no config."""
    family, config = next((family, found) for family in _FAMILIES if (found := family.miniature(graphs)))
    return family_from(config | {"model_type": family.model_types[0]})
