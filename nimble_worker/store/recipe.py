"""From a user's flags to everything that determines a built model."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

from nimble_worker.checkpoints.files import OnProgress, ignore_progress, read_json_object
from nimble_worker.checkpoints.lora import check_adapter
from nimble_worker.checkpoints.sources import FolderSource, Source, require
from nimble_worker.core.errors import CorruptModelError, ModelNotFoundError, SettingsError
from nimble_worker.core.settings import ModelSettings
from nimble_worker.core.text_files import user_path
from nimble_worker.families.family import Description, Family, ModelFiles
from nimble_worker.families.registry import GRAPH_REVISION, family_from, refuse_core_ml_export
from nimble_worker.graph.builder import Target
from nimble_worker.prompts.chat import SYSTEM_PROMPT
from nimble_worker.store.cards import DEFAULT_MODEL, Card, Pin, cards, find_card
from nimble_worker.store.hub import HubSource
from nimble_worker.store.task_folder import without_task

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Recipe:
    name: str
    family: Family
    layout: str
    files: ModelFiles
    card: Card | None
    on_hub: Callable[[Pin, str], Source]

    @property
    def unchanged_card(self) -> Card | None:
        """What a card says of its model's answers does not hold under another adapter or layout."""
        is_own = self.files.pinned == len(self.files.sources) and self.layout == self.family.layouts[0]
        return self.card if is_own else None

    def key(self, target: Target) -> str:
        sources = [source.identity() for source in self.files.sources]
        temperature = self.card.temperature if self.card else None
        parts = [GRAPH_REVISION, self.name, temperature, repr(target), *sources]
        if self.layout != self.family.layouts[0]:
            parts.append(self.layout)
        if self.layout == "chat":
            parts.append(SYSTEM_PROMPT)  # the built folder holds it, inside the rendered template
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @cached_property
    def description(self) -> Description:
        """It also refuses what would load and answer wrongly."""
        for adapter in self.files.adapters[max(0, self.files.pinned - 1) :]:
            check_adapter(read_json_object(require(adapter, ADAPTER_CONFIG)))
        return self.family.describe(self.files, self.layout)

    @property
    def contract_bytes(self) -> bytes | None:
        contract = self.description.contract
        return f"{contract.model_dump_json(indent=2)}\n".encode() if contract else None

    def tokenizer_file(self) -> Path | bytes | None:
        """An adapter that ships a tokenizer was trained with it."""
        if not self.family.has_tokenizer:
            return None
        if own := self._from_adapters("tokenizer.json") or self.family.made_tokenizer(self.files):
            return own
        card = find_card(self.description.tokenizer_of or "")
        return require(
            self.on_hub(card.home, ADAPTER_CONFIG) if card else self.files.weights, "tokenizer.json"
        )

    def temperature(self) -> float:
        if card := self.unchanged_card:
            return card.temperature
        if self.layout != self.family.layouts[0] and self.card:
            return 1.0  # the card's was fitted on another prompt
        path = self._from_adapters("temperature_config.json")
        if path is None:
            return self.card.temperature if self.card else 1.0
        temperature = read_json_object(path).get("temperature")
        if not isinstance(temperature, int | float) or not 0 < temperature < float("inf"):
            raise CorruptModelError(f"{path}: temperature must be a number above 0")
        return float(temperature)

    def _from_adapters(self, name: str) -> Path | None:
        return next(filter(None, (adapter.find(name) for adapter in reversed(self.files.adapters))), None)


def recipe_for(
    settings: ModelSettings, on_progress: OnProgress = ignore_progress, *, refresh: bool = False
) -> Recipe:
    settings = without_task(settings)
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
    family, pinned = family_from(config), 1 + len(adapters) if card else 0
    if settings.layout not in (None, *family.layouts):
        raise SettingsError(
            f"layout: {name} takes the layout {' or '.join(family.layouts)}, not {settings.layout}"
        )
    if settings.adapter:
        adapters.append(source("adapter", settings.adapter, None, ADAPTER_CONFIG))
        _check_stacking(card, adapters[-1])
        name += f"+{_short_name(adapters[-1])}"
    files = ModelFiles(weights, tuple(adapters), pinned)
    return Recipe(name, family, settings.layout or family.layouts[0], files, card, on_hub)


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
