"""From a user's flags to everything that determines a built model."""

import hashlib
import json
import re
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from nimble_worker.checkpoints.files import OnProgress, ignore_progress, read_json_object
from nimble_worker.checkpoints.sources import FolderSource, Source, require
from nimble_worker.core.errors import CorruptModelError, ModelNotFoundError, SettingsError
from nimble_worker.core.settings import ModelSettings
from nimble_worker.core.text_files import user_path
from nimble_worker.families.lfm2.contract import (
    Lfm2Contract,
    chat_layout,
    read_contract,
    refuse_core_ml_export,
)
from nimble_worker.families.registry import GRAPH_REVISION, Architecture, architecture_from, layout_of
from nimble_worker.graph.builder import Target
from nimble_worker.prompts.chat import SYSTEM_PROMPT, ChatLayout
from nimble_worker.prompts.labels import LabelsLayout
from nimble_worker.prompts.nimble import NimbleLayout
from nimble_worker.prompts.plan import Tokenizer
from nimble_worker.store.cards import DEFAULT_MODEL, Card, Pin, cards, find_card
from nimble_worker.store.hub import HubSource

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Recipe:
    """`adapters` are merged in order: the card's own, then the user's."""

    name: str
    architecture: Architecture
    weights: Source
    adapters: tuple[Source, ...] = ()
    card: Card | None = None

    @property
    def unchanged_card(self) -> Card | None:
        """What a card says of its model's answers does not hold under an adapter of the user's."""
        return self.card if self.card and len(self.adapters) == bool(self.card.adapter) else None

    def key(self, target: Target) -> str:
        sources = [source.identity() for source in (self.weights, *self.adapters)]
        temperature = self.card.temperature if self.card else None
        parts = [GRAPH_REVISION, self.name, temperature, repr(target), *sources]
        if layout_of(self.architecture) == "chat":
            parts.append(SYSTEM_PROMPT)  # the built folder holds it, inside the rendered template
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    def tokenizer_file(self) -> Path:
        """An adapter that ships a tokenizer was trained with it."""
        return self._from_adapters("tokenizer.json") or require(self.weights, "tokenizer.json")

    def temperature(self) -> float:
        if card := self.unchanged_card:
            return card.temperature
        path = self._from_adapters("temperature_config.json")
        if path is None:
            return self.card.temperature if self.card else 1.0
        temperature = read_json_object(path).get("temperature")
        if not isinstance(temperature, int | float) or not 0 < temperature < float("inf"):
            raise CorruptModelError(f"{path}: temperature must be a number above 0")
        return float(temperature)

    @cached_property
    def contract(self) -> Lfm2Contract | None:
        """What the chat layout needs to know of a model."""
        if layout_of(self.architecture) != "chat":
            return None
        return read_contract(self.weights, read_json_object(require(self.weights, "config.json")))

    def layout(self, tokenizer: Tokenizer) -> NimbleLayout | LabelsLayout | ChatLayout:
        if self.contract:
            return chat_layout(self.contract, tokenizer)
        if layout_of(self.architecture) == "labels":
            return LabelsLayout(tokenizer)
        return NimbleLayout(
            tokenizer, max_prompt_tokens=getattr(self.architecture, "max_position_embeddings", None)
        )

    def _from_adapters(self, name: str) -> Path | None:
        return next(filter(None, (adapter.find(name) for adapter in reversed(self.adapters))), None)


def recipe_for(
    settings: ModelSettings, on_progress: OnProgress = ignore_progress, *, refresh: bool = False
) -> Recipe:
    hub_cache = user_path(settings.cache_dir) / "hub" if settings.cache_dir else None

    def on_hub(pin: Pin, anchor: str) -> Source:
        return HubSource(pin, anchor, hub_cache, on_progress, refresh)

    def source(field: str, name: str, revision: str | None, anchor: str) -> Source:
        if (folder := user_path(name)).is_dir():
            if revision:
                raise SettingsError(f"revision: {name} is a folder, which has no revisions")
            return FolderSource(folder.resolve())
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            raise _not_found(field, name)
        return on_hub(Pin(repository=name, revision=revision or "main"), anchor)

    model = settings.model or DEFAULT_MODEL
    adapters = []
    if card := _card_at(model, settings.revision):
        name, weights, config = card.name, on_hub(card.weights, "config.json"), card.config
        adapters += [on_hub(card.adapter, ADAPTER_CONFIG)] if card.adapter else []
    else:
        known = find_card(model)
        weights = source("model", known.home.repository if known else model, settings.revision, "config.json")
        refuse_core_ml_export(weights)
        name, config = _short_name(weights), read_json_object(require(weights, "config.json"))
    architecture = architecture_from(config)
    if settings.layout not in (None, layout_of(architecture)):
        raise SettingsError(
            f"layout: {name} takes the layout {layout_of(architecture)}, not {settings.layout}"
        )
    if settings.adapter:
        adapters.append(source("adapter", settings.adapter, None, ADAPTER_CONFIG))
        _check_stacking(card, adapters[-1])
        name += f"+{_short_name(adapters[-1])}"
    return Recipe(name, architecture, weights, tuple(adapters), card)


def _card_at(model: str, revision: str | None) -> Card | None:
    """ "main" also means the pin, since a Paddler desired state has to name some revision."""
    card = find_card(model)
    if card is None or revision in (None, "main", card.home.revision):
        return card
    if card.adapter:
        raise SettingsError(
            f"revision: {card.name} is pinned to {card.home.revision}; for another, "
            f"use --model {card.weights.repository} with --adapter and a folder"
        )
    return None


def _check_stacking(card: Card | None, adapter: Source) -> None:
    if card is None or card.adapter is None:
        return
    trained_on = read_json_object(require(adapter, ADAPTER_CONFIG)).get("base_model_name_or_path")
    if trained_on == card.weights.repository:
        raise SettingsError(
            f"adapter: it was trained on {trained_on}, and would be merged on top of {card.name}'s own LoRA; "
            f"use --model {trained_on}"
        )


def _short_name(source: Source) -> str:
    return source.folder.name if isinstance(source, FolderSource) else source.label


def _not_found(field: str, name: str) -> ModelNotFoundError:
    built_in = [card.name for card in cards()] if field == "model" else []
    kinds = ", ".join([*built_in, "a folder", "or a Hugging Face repository (owner/name)"])
    hint = "".join(f"; did you mean {close}?" for close in get_close_matches(name, built_in, n=1))
    return ModelNotFoundError(f"{field}: {name} is not {kinds}{hint}")
