"""What `--model` means: a built folder, an Ollaya bundle, or a recipe to find in the store."""

from pathlib import Path

from nimble_worker.decisions.errors import SettingsError
from nimble_worker.graphs.builder import Device, Target
from nimble_worker.graphs.families import precision_for
from nimble_worker.layouts.plan import Layout
from nimble_worker.models.built import MANIFEST_FILE, LoadableModel, check_files, open_built, read_manifest
from nimble_worker.models.bundle import DECISION_FILE, open_bundle
from nimble_worker.models.cards import find_card
from nimble_worker.models.files import OnProgress, ignore_progress
from nimble_worker.models.recipe import Recipe, recipe_for
from nimble_worker.models.store import cached_build
from nimble_worker.models.tokenizer import FileTokenizer
from nimble_worker.settings import ModelSettings


def finished_folder(settings: ModelSettings) -> Path | None:
    """The model's folder, if it holds a graph already."""
    if settings.model is None or find_card(settings.model):
        return None
    folder = Path(settings.model).expanduser()
    return (
        folder.resolve()
        if any((folder / name).is_file() for name in (MANIFEST_FILE, DECISION_FILE))
        else None
    )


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
    tunings = settings.tunings if device == "cuda" else frozenset()
    return Target(device, precision, "fused-projections" in tunings, "exact-norm" in tunings)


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
    if built_in := settings.tunings & {"fused-projections", "exact-norm"}:
        raise SettingsError(
            f"gpu_tuning: {min(built_in)} is built into a graph, so give it to `pull` instead"
        )
    if (folder / MANIFEST_FILE).is_file():
        # A folder that was carried here is hashed whole: a bad copy would answer wrongly in silence.
        model = open_built(folder, check_files(folder, on_progress, hash_weights=True))
    else:
        model = open_bundle(folder, on_progress)
    if settings.precision not in ("auto", model.precision):
        raise SettingsError(f"precision: that of {folder} is fixed: {model.precision}")
    if settings.layout not in (None, layout := "labels" if model.kind == "encoder-decoder" else "nimble"):
        raise SettingsError(f"layout: {folder} takes the layout {layout}, not {settings.layout}")
    return model
