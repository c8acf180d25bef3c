"""What `--model` means: a built folder, an Ollaya bundle, or a recipe to find in the store."""

from pathlib import Path

from nimble_worker.decisions.errors import SettingsError
from nimble_worker.decisions.text_files import user_path
from nimble_worker.graphs.builder import Device, Target
from nimble_worker.graphs.families import precision_for
from nimble_worker.graphs.qwen3_5 import Qwen35Config
from nimble_worker.layouts.plan import Layout
from nimble_worker.models.built import MANIFEST_FILE, LoadableModel, check_files, open_built, read_manifest
from nimble_worker.models.bundle import DECISION_FILE, open_bundle
from nimble_worker.models.cards import find_card
from nimble_worker.models.files import OnProgress, ignore_progress
from nimble_worker.models.recipe import Recipe, recipe_for
from nimble_worker.models.store import cached_build
from nimble_worker.models.tokenizer import FileTokenizer
from nimble_worker.settings import GRAPH_TUNINGS, ModelSettings


def finished_folder(settings: ModelSettings) -> Path | None:
    """The model's folder, if it holds a graph already."""
    if settings.model is None or find_card(settings.model):
        return None
    folder = user_path(settings.model)
    is_finished = any((folder / name).is_file() for name in (MANIFEST_FILE, DECISION_FILE))
    return folder.resolve() if is_finished else None


def device_wanted(settings: ModelSettings) -> str:
    """A built folder runs only on the device it was built for, so there `auto` means that one."""
    folder = finished_folder(settings)
    if folder is None or not (folder / MANIFEST_FILE).is_file():
        return settings.device
    built_for = read_manifest(folder).device
    if settings.device not in ("auto", built_for):
        raise SettingsError(
            f"device: {folder} was built for {built_for}; pull it again with --device {settings.device}"
        )
    return built_for


def target_for(recipe: Recipe, settings: ModelSettings, device: Device) -> Target:
    precision = precision_for(recipe.architecture, device, settings.precision)
    tunings = settings.tunings
    if device == "cuda" and isinstance(recipe.architecture, Qwen35Config):
        # GatedDeltaNet's own normalising has another epsilon than the model's. The CPU never uses it.
        tunings |= {"exact-norm"}
    return Target(device, precision, tuple(name for name in GRAPH_TUNINGS if name in tunings))


def open_model(settings: ModelSettings, device: Device, on_progress: OnProgress) -> LoadableModel:
    if folder := finished_folder(settings):
        return _open_finished(folder, settings, on_progress)
    recipe = recipe_for(settings, on_progress)
    return open_built(
        *cached_build(recipe, target_for(recipe, settings, device), settings.cache_dir, on_progress)
    )


def open_layout(settings: ModelSettings, tokenizer_file: Path | None = None) -> Layout:
    """The layout alone, which needs no weights."""
    if folder := finished_folder(settings):
        if tokenizer_file:
            raise SettingsError(f"--tokenizer: {folder} is a finished model, with a tokenizer of its own")
        return _open_finished(folder, settings, ignore_progress).layout
    recipe = recipe_for(settings)
    return recipe.layout(FileTokenizer(tokenizer_file or recipe.tokenizer_file()))


def _open_finished(folder: Path, settings: ModelSettings, on_progress: OnProgress) -> LoadableModel:
    for field in ("adapter", "revision"):
        if getattr(settings, field):
            raise SettingsError(f"{field}: {folder} is a finished model, which takes none")
    unmet = settings.tunings & set(GRAPH_TUNINGS)
    if (folder / MANIFEST_FILE).is_file():
        manifest = check_files(folder, on_progress)
        model, unmet = open_built(folder, manifest), unmet - set(manifest.tunings)
        layout = manifest.layout
    else:
        model, layout = open_bundle(folder, on_progress), "nimble"
    if unmet:
        raise SettingsError(f"gpu_tuning: {folder} was built without {min(unmet)}; give it to `pull`")
    if settings.precision not in ("auto", model.precision):
        raise SettingsError(f"precision: that of {folder} is fixed: {model.precision}")
    if settings.layout not in (None, layout):
        raise SettingsError(f"layout: {folder} takes the layout {layout}, not {settings.layout}")
    return model
