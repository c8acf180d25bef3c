from pathlib import Path
from typing import TYPE_CHECKING

from nimble_worker.cli.options import flag, with_settings
from nimble_worker.core.errors import SettingsError

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings


@with_settings()
def pull(
    settings: "Settings",
    output: Path | None = flag("DIR", "Write a folder that can be carried to another machine."),
) -> None:
    """Download and build a model ahead of time, and print its folder. --device cuda needs no GPU."""
    from nimble_worker.cli.progress import loading_progress
    from nimble_worker.core.logs import log
    from nimble_worker.core.text_files import user_path
    from nimble_worker.engine.devices import choose_device
    from nimble_worker.engine.lanes import check_tunings
    from nimble_worker.store.cache import cached_build, export_build, export_trained
    from nimble_worker.store.recipe import recipe_for
    from nimble_worker.store.resolve import device_wanted, finished_folder, open_model, target_for
    from nimble_worker.store.trained import trained_folder

    trained = trained_folder(settings)
    if not trained and finished_folder(settings):
        raise SettingsError(f"model: {settings.model} is a finished model already; copy the folder as it is")
    wanted = device_wanted(settings)
    device = choose_device("auto").kind if wanted == "auto" else wanted
    check_tunings(settings.tunings, device, settings.lanes)
    if (
        settings.precision == "auto"
        and settings.calibration
        and not user_path(settings.calibration).is_file()
    ):
        log.warning("the calibration is not there to say which precision to build; give --precision")
    with loading_progress() as on_progress:
        if trained:
            built = open_model(settings, device, on_progress).spec.path.parent
            if output:
                export_trained(trained, built, user_path(output))
        else:
            recipe = recipe_for(settings, on_progress, refresh=True)
            target = target_for(recipe, settings, device)
            if output:
                export_build(recipe, target, user_path(output), on_progress)
            else:
                built, _ = cached_build(recipe, target, settings.cache_dir, on_progress)
    print(output or built)
