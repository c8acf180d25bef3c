"""What `--model` means: a built folder, an Ollaya bundle, or a recipe to find in the store.

A task's folder means its model, which is one of those, and `open_model` adds the task.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Literal

from nimble_worker.checkpoints.files import OnProgress, ignore_progress
from nimble_worker.core.errors import ModelError, SettingsError
from nimble_worker.core.settings import GRAPH_TUNINGS, PRECISIONS, ModelSettings, Precision
from nimble_worker.core.text_files import user_path
from nimble_worker.graph.builder import Device, Target
from nimble_worker.prompts.plan import Layout
from nimble_worker.store.built import (
    CALIBRATION_FILE,
    MANIFEST_FILE,
    LoadableModel,
    check_files,
    open_built,
    open_tokenizer,
    read_manifest,
)
from nimble_worker.store.bundle import DECISION_FILE, open_bundle
from nimble_worker.store.cache import built_folder, cached_build
from nimble_worker.store.calibration_file import fitted_precision, load_calibration, read_calibration
from nimble_worker.store.cards import find_card
from nimble_worker.store.recipe import Recipe, recipe_for
from nimble_worker.store.task_folder import task_folder, without_task


def finished_folder(settings: ModelSettings) -> Path | None:
    """The model's folder, if it holds a graph already."""
    settings = without_task(settings)
    if settings.model is None or find_card(settings.model):
        return None
    folder = user_path(settings.model)
    is_finished = any((folder / name).is_file() for name in (MANIFEST_FILE, DECISION_FILE))
    return folder.resolve() if is_finished else None


def device_wanted(settings: ModelSettings) -> Literal["auto", Device]:
    """A built folder runs only on the device it was built for, and w8a8 on a CPU: `auto` then means that."""
    folder = finished_folder(settings)
    if folder is None or not (folder / MANIFEST_FILE).is_file():
        return "cpu" if (settings.device, settings.precision) == ("auto", "w8a8") else settings.device
    built_for = read_manifest(folder).device
    if settings.device not in ("auto", built_for):
        raise SettingsError(
            f"device: {folder} was built for {built_for}; pull it again with --device {settings.device}"
        )
    return built_for


def target_for(recipe: Recipe, settings: ModelSettings, device: Device) -> Target:
    tunings = [name for name in GRAPH_TUNINGS if name in settings.tunings]
    return recipe.family.target(device, _precision_wanted(recipe, settings, device), tunings)


def open_model(
    settings: ModelSettings,
    device: Device,
    on_progress: OnProgress,
    opened: dict[ModelSettings, LoadableModel] | None = None,
) -> LoadableModel:
    """With any task and calibration on top. Tasks that are given one `opened` open their model once."""
    if folder := task_folder(settings):
        bare = folder.model_settings(settings)
        precision = bare.precision if finished_folder(bare) else _chosen_precision(settings, device) or "auto"
        bare = bare.model_copy(update={"precision": precision, "calibration": None})
        opened = {} if opened is None else opened
        if (key := ModelSettings(**bare.for_classifier())) not in opened:
            model = _open_bare(bare, device, on_progress)
            # Copies of one model would each hold a tokenizer.
            same = next((each for each in opened.values() if each.key == model.key), model)
            opened[key] = replace(model, layout=same.layout)
        model = folder.on_top_of(opened[key])
    else:
        model = _open_bare(settings, device, on_progress)
    return calibrated(model, settings, device) if settings.calibration else model


def calibrated(model: LoadableModel, settings: ModelSettings, device: Device) -> LoadableModel:
    """Raises SettingsError unless the settings' calibration was fitted for this model."""
    path = user_path(settings.calibration or "")
    return replace(
        model, fit=load_calibration(path, model.name, model.fingerprint(device), origin_of(settings))
    )


def _open_bare(settings: ModelSettings, device: Device, on_progress: OnProgress) -> LoadableModel:
    if folder := finished_folder(settings):
        return _open_finished(folder, settings, on_progress)
    recipe = recipe_for(settings, on_progress)
    target = target_for(recipe, settings, device)
    try:
        built = cached_build(recipe, target, settings.cache_dir, on_progress)
    except ModelError as error:
        # A cache that is offline or read-only. Taking what it has would let the cache decide the bits.
        fp32 = built_folder(recipe, Target(device, "fp32"), settings.cache_dir)
        if settings.precision == "auto" and target.precision == "w8a8" and (fp32 / MANIFEST_FILE).is_file():
            raise type(error)(f"{error}; the cache has this model for --precision fp32") from error
        raise
    return open_built(*built)


def open_layout(settings: ModelSettings, tokenizer_file: Path | None = None) -> Layout:
    """The layout alone, which needs no weights."""
    settings = without_task(settings)
    if folder := finished_folder(settings):
        if tokenizer_file:
            raise SettingsError(f"--tokenizer: {folder} is a finished model, with a tokenizer of its own")
        return _open_finished(folder, settings, ignore_progress).layout
    recipe = recipe_for(settings)
    if tokenizer_file and not recipe.family.has_tokenizer:
        raise SettingsError(f"--tokenizer: {recipe.name} reads no text")
    return recipe.family.layout(recipe.description, open_tokenizer(tokenizer_file or recipe.tokenizer_file()))


def origin_of(settings: ModelSettings) -> str | None:
    """Alike for all builds of one checkpoint and its adapters, whose weights differ. None if unknown."""
    if folder := finished_folder(settings):
        sources = read_manifest(folder).sources if (folder / MANIFEST_FILE).is_file() else []
        # A manifest has a repository with its commit, but of a folder only the name.
        if not (sources and all("/" in source for source in sources)):
            return None
    else:
        recipe = recipe_for(settings)
        sources = [source.identity() for source in recipe.files.sources]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:16]


def _precision_wanted(recipe: Recipe, settings: ModelSettings, device: Device) -> Precision | Literal["auto"]:
    """It stays `auto` where the family's own default is meant."""
    card = recipe.unchanged_card if device == "cpu" and not settings.calibration else None
    return _chosen_precision(settings, device) or (card.cpu_precision if card else None) or "auto"


def _chosen_precision(settings: ModelSettings, device: Device) -> Precision | None:
    """The user's, or else the one on whose numbers a calibration or a task was fitted."""
    if settings.precision != "auto":
        return settings.precision
    if settings.calibration and (fitted := fitted_precision(user_path(settings.calibration), device)):
        return fitted
    made = folder.task.model if (folder := task_folder(settings)) else None
    return next(
        (each for each in PRECISIONS if made and (made.device, made.precision) == (device, each)), None
    )


def _open_finished(folder: Path, settings: ModelSettings, on_progress: OnProgress) -> LoadableModel:
    for field in ("adapter", "revision"):
        if getattr(settings, field):
            raise SettingsError(f"{field}: {folder} is a finished model, which takes none")
    unmet = settings.tunings & set(GRAPH_TUNINGS)
    if (folder / MANIFEST_FILE).is_file():
        manifest = check_files(folder, on_progress)
        model, unmet = open_built(folder, manifest), unmet - set(manifest.tunings)
        layout = manifest.layout
        if manifest.calibration:
            model = replace(model, fit=read_calibration(folder / CALIBRATION_FILE).calibration)
    else:
        model, layout = open_bundle(folder, on_progress), "nimble"
    if unmet:
        raise SettingsError(f"gpu_tuning: {folder} was built without {min(unmet)}; give it to `pull`")
    if settings.precision not in ("auto", model.precision):
        raise SettingsError(f"precision: that of {folder} is fixed: {model.precision}")
    if settings.layout not in (None, layout):
        raise SettingsError(f"layout: {folder} takes the layout {layout}, not {settings.layout}")
    return model
