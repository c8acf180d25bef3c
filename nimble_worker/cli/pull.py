from pathlib import Path
from typing import TYPE_CHECKING

from nimble_worker.cli.options import flag, switch, with_settings
from nimble_worker.core.errors import SettingsError

if TYPE_CHECKING:
    from nimble_worker.checkpoints.files import OnProgress
    from nimble_worker.core.settings import ModelSettings, Settings
    from nimble_worker.graph.builder import Device
    from nimble_worker.tasks.catalogue import Catalogue


@with_settings()
def pull(
    settings: "Settings",
    output: Path | None = flag("DIR", "Write a folder that can be carried to another machine."),
    dry_run: bool = switch("--dry-run", "Only check that a worker could load it; download no weights."),
) -> None:
    """Download and build a model ahead of time, and print its folder. --device cuda needs no GPU."""
    from nimble_worker.cli.progress import loading_progress
    from nimble_worker.core.logs import log
    from nimble_worker.core.text_files import user_path
    from nimble_worker.store.calibration_file import read_calibration
    from nimble_worker.store.task_folder import catalogue_of

    if settings.calibration:
        read_calibration(user_path(settings.calibration))
    if dry_run:
        _check(settings)
        return
    folder = user_path(output) if output else None
    with loading_progress() as on_progress:
        if catalogue := catalogue_of(settings):
            built = _pull_catalogue(catalogue, settings, folder, on_progress)
        else:
            built = [_pull_model(settings, folder, on_progress)]
    if settings.calibration and not output:
        log.warning("the cache holds no calibration: give it to each worker, or store it with --output")
    print(*[output] if output else built, sep="\n")


def device_to_build_for(settings: "ModelSettings") -> "Device":
    from nimble_worker.engine.devices import choose_device
    from nimble_worker.engine.lanes import check_tunings
    from nimble_worker.store.resolve import device_wanted

    wanted = device_wanted(settings)
    device = choose_device("auto").kind if wanted == "auto" else wanted
    check_tunings(settings.tunings, device, settings.lanes)
    return device


def _check(settings: "Settings") -> None:
    from contextlib import nullcontext

    from nimble_worker.fleet.operations.forecast import check_here
    from nimble_worker.store.built import LoadableModel
    from nimble_worker.store.catalogues import naming, settings_by_task
    from nimble_worker.store.task_folder import catalogue_of

    catalogue = catalogue_of(settings)
    unchecked, opened = set(), dict["ModelSettings", LoadableModel]()
    for name, its_settings in (
        settings_by_task(catalogue, settings) if catalogue else {"": settings}
    ).items():
        with naming(name) if name else nullcontext():
            unchecked.add(check_here(its_settings, device_to_build_for(its_settings), opened))
    if settings.calibration:
        unchecked.add(f"whether {settings.calibration} fits this model")
    print(*(f"not checked: {what}" for what in sorted(filter(None, unchecked))), "No fault found.", sep="\n")


def _pull_model(settings: "Settings", output: Path | None, on_progress: "OnProgress") -> Path:
    from nimble_worker.store.built import open_built
    from nimble_worker.store.cache import cached_build
    from nimble_worker.store.exports import export_build, export_task
    from nimble_worker.store.recipe import recipe_for
    from nimble_worker.store.resolve import calibrated, finished_folder, open_model, target_for
    from nimble_worker.store.task_folder import task_folder

    if folder := task_folder(settings):
        model = open_model(settings, device_to_build_for(settings), on_progress)
        if output:
            export_task(folder.task, model, settings.calibration, output)
        return model.spec.path.parent
    if finished_folder(settings):
        raise SettingsError(f"model: {settings.model} is a finished model already; copy the folder as it is")
    device = device_to_build_for(settings)
    if output:
        export_build(settings, device, output, on_progress)
        return output
    recipe = recipe_for(settings, on_progress, refresh=True)
    built, manifest = cached_build(
        recipe, target_for(recipe, settings, device), settings.cache_dir, on_progress
    )
    if settings.calibration:
        calibrated(open_built(built, manifest), settings, device)
    return built


def _pull_catalogue(
    catalogue: "Catalogue", settings: "Settings", output: Path | None, on_progress: "OnProgress"
) -> list[Path]:
    from nimble_worker.store.built import LoadableModel
    from nimble_worker.store.catalogues import naming, settings_by_task
    from nimble_worker.store.exports import export_catalogue
    from nimble_worker.store.resolve import open_model

    models, opened = {}, dict["ModelSettings", LoadableModel]()
    for name, its_settings in settings_by_task(catalogue, settings).items():
        with naming(name):
            models[name] = open_model(its_settings, device_to_build_for(its_settings), on_progress, opened)
    if output:
        export_catalogue(catalogue, models, output)
    return sorted({model.spec.path.parent for model in models.values()})
