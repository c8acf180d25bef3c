"""What `pull --output` writes: a folder that needs no cache and no network."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.settings import ModelSettings
from nimble_worker.core.text_files import user_path
from nimble_worker.graph.builder import Device
from nimble_worker.store.build import build_model
from nimble_worker.store.built import (
    CALIBRATION_FILE,
    MANIFEST_FILE,
    LoadableModel,
    StoredFile,
    open_built,
    read_manifest,
    write_manifest,
)
from nimble_worker.store.cache import draft_folder, writing
from nimble_worker.store.calibration_file import read_calibration
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import calibrated, target_for
from nimble_worker.store.task_folder import model_digest
from nimble_worker.tasks.catalogue import CATALOGUE_FILE, Catalogue
from nimble_worker.tasks.folder import TASK_FILE, Task, read_task, write_task

_TASKS_MODEL, _CATALOGUES_MODELS = "model", "_models"


def export_build(settings: ModelSettings, device: Device, folder: Path, on_progress: OnProgress) -> None:
    recipe = recipe_for(settings, on_progress, refresh=True)
    target = target_for(recipe, settings, device)
    with _exporting(folder) as draft:
        build_model(recipe, target, draft, on_progress)
        if settings.calibration:
            manifest = read_manifest(draft)
            calibrated(open_built(draft, manifest), settings, device)
            stored = StoredFile.of(shutil.copyfile(user_path(settings.calibration), draft / CALIBRATION_FILE))
            write_manifest(draft, manifest.model_copy(update={"calibration": stored}))


def export_task(task: Task, model: LoadableModel, calibration: str | None, folder: Path) -> None:
    if calibration:
        texts = read_calibration(user_path(calibration)).fitted_texts
        task = replace(task, calibration=model.fit, calibration_texts=texts)
    with _exporting(folder) as draft:
        _write(task, model, draft, _TASKS_MODEL)


def export_catalogue(catalogue: Catalogue, models: Mapping[str, LoadableModel], folder: Path) -> None:
    """Tasks that share a model share its copy."""
    with _exporting(folder) as draft:
        for name, model in models.items():
            place = f"../{_CATALOGUES_MODELS}/{model.key}"
            _write(read_task(catalogue.folder / name), model, draft / name, place)
        if (marker := catalogue.folder / CATALOGUE_FILE).is_file():
            shutil.copyfile(marker, draft / CATALOGUE_FILE)


def _write(task: Task, model: LoadableModel, folder: Path, place: str) -> None:
    built, copy = model.spec.path.parent, (folder / place).resolve()
    if not (built / MANIFEST_FILE).is_file():
        raise SettingsError(f"model: {built} is a finished model already; copy it, and pack the task there")
    manifest = read_manifest(built)
    if not copy.exists():
        copy.mkdir(parents=True)
        for name in (*manifest.files, MANIFEST_FILE):
            shutil.copyfile(built / name, copy / name)
    pinned = task.model.model_copy(update={"folder": place, "sha256": model_digest(model)})
    write_task(folder, replace(task, model=pinned))


@contextmanager
def _exporting(folder: Path) -> Iterator[Path]:
    """A draft whose files move into a new or empty folder of the user's, which may be a mount point."""
    draft = folder / ".partial"
    if folder.exists() and (not folder.is_dir() or any(path != draft for path in folder.iterdir())):
        raise SettingsError(f"--output: {folder} exists and is not an empty folder")
    with writing(folder), draft_folder(draft):
        yield draft
        for path in sorted(draft.iterdir(), key=lambda path: path.name in (MANIFEST_FILE, TASK_FILE)):
            path.rename(folder / path.name)
