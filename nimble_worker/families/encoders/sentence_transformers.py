"""How a sentence-transformers folder turns a text into a vector. Any other is read with mean pooling."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, RootModel

from nimble_worker.checkpoints.files import read_json, read_json_object, validated
from nimble_worker.checkpoints.sources import require
from nimble_worker.core.errors import ModelError
from nimble_worker.families.family import ModelFiles
from nimble_worker.graph.encoder import Pooling

# Dividing a sum by the square root of its count gives the mean's direction, which is all that is kept.
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "mean_sqrt_len_tokens": "mean", "cls": "first"}
_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_OLD_PREFIX = "pooling_mode_"


class _Module(BaseModel):
    type: str
    path: str


class _Prompts(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: None = None


class SentenceSettings(BaseModel):
    """sentence_bert_config.json, with what the folder's other files add."""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    pooling: Pooling = "mean"
    prompt: str = ""


def read_sentence_settings(files: ModelFiles) -> SentenceSettings:
    if (path := files.find("modules.json")) is None:
        return SentenceSettings()
    modules = validated(RootModel[list[_Module]], read_json(path), "modules.json").root
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds == ["Transformer"]:  # a cross-encoder's
        return SentenceSettings()
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ModelError(
            f"modules.json: the modules are {', '.join(kinds)!a}; only Transformer, Pooling and Normalize, "
            "in that order, can be run"
        )
    if Path(modules[1].path).name != modules[1].path or modules[1].path in ("", ".."):
        raise ModelError("modules.json: the path of Pooling must be a folder beside it")
    name, prompt = f"{modules[1].path}/config.json", _default_prompt(files)
    config = read_json_object(require(files.weights, name))
    if prompt and not config.get("include_prompt", True):
        raise ModelError(f"{name}: include_prompt is false, and a prompt cannot be left out of the pooling")
    stated = files.json("sentence_bert_config.json") | {"pooling": _pooling(config, name), "prompt": prompt}
    return validated(SentenceSettings, stated, "sentence_bert_config.json", ModelError)


def _pooling(config: dict[str, Any], name: str) -> Pooling:
    old = [
        key.removeprefix(_OLD_PREFIX) for key, used in config.items() if key.startswith(_OLD_PREFIX) and used
    ]
    modes = config.get("pooling_mode") or [_OLD_MODES.get(mode, mode) for mode in old] or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS:
        raise ModelError(f"{name}: the pooling {mode!a} is not one of {', '.join(_POOLINGS)}")
    return _POOLINGS[mode]


def _default_prompt(files: ModelFiles) -> str:
    name = "config_sentence_transformers.json"
    config = validated(_Prompts, files.json(name), name, ModelError)
    if config.default_prompt_name is None:
        return ""
    if config.default_prompt_name not in config.prompts:
        raise ModelError(f"{name}: default_prompt_name is not one of its prompts")
    return config.prompts[config.default_prompt_name] or ""
