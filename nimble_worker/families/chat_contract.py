"""What the chat layout needs of a checkpoint: its limits, and the frame that its own template renders."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from nimble_worker.core.errors import CorruptModelError, ModelAccessError, ModelError
from nimble_worker.families.family import ModelFiles
from nimble_worker.prompts.chat import Frame
from nimble_worker.prompts.chat_template import render_frame

# A config's own 128,000 positions would have every worker hold memory for them.
MOST_TOKENS = 8192

_TOKEN_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")


class ChatContract(BaseModel):
    """The template is kept as the frame that it rendered, so a built model never runs it again."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    context_length: PositiveInt
    prefill_length: PositiveInt | None = None
    frame: Frame


def read_frame(files: ModelFiles, tokens: Mapping[str, str], image_token: str | None = None) -> Frame:
    path, template = _template(files)
    for name in _TOKEN_NAMES[:2]:
        # Jinja would write nothing for it, and the model would miss the token that starts every text.
        if name in template and name not in tokens:
            raise ModelError(f"{path} uses {name}, which tokenizer_config.json does not name")
    return render_frame(template, tokens, str(path), image_token)


def special_tokens(files: ModelFiles) -> dict[str, str]:
    """A template's variables. One that is stated as null is empty."""
    stated = files.json("tokenizer_config.json")
    if not stated.keys() >= set(_TOKEN_NAMES[:2]):
        stated = files.json("special_tokens_map.json") | stated
    return {name: _token_text(stated[name]) for name in _TOKEN_NAMES if name in stated}


def _token_text(value: Any) -> str:
    """Older files hold a token as an object."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else ""


def _template(files: ModelFiles) -> tuple[Path, str]:
    for source in reversed(files.sources):
        if path := source.find("chat_template.jinja"):
            return path, _read_text(path)
        for name in ("chat_template.json", "tokenizer_config.json"):
            template = ModelFiles(source).json(name).get("chat_template")
            if isinstance(template, list):
                named = (entry for entry in template if isinstance(entry, dict))
                template = {entry.get("name"): entry.get("template") for entry in named}.get("default")
            if isinstance(template, str):
                return Path(source.label, name), template
    raise ModelError(
        f"{files.weights.label} has no chat template in chat_template.jinja or tokenizer_config.json"
    )


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelAccessError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CorruptModelError(f"{path} is not UTF-8 text") from error
