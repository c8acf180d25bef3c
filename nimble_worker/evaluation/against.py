"""What `--against` names: the settings of a second run."""

from collections.abc import Sequence
from typing import Any

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.settings import PRECISIONS, Settings, load_settings
from nimble_worker.core.text_files import user_path

# What may be changed, and the settings that are then dropped: they were chosen for the other value.
_DEPENDENTS = {
    "model": ("revision", "layout", "adapter", "calibration", "precision"),
    **dict.fromkeys(("revision", "layout", "adapter"), ("calibration",)),
    **dict.fromkeys(("calibration", "device", "precision", "gpu_tuning"), ()),
    "balancer": ("model", "calibration"),
}


def both_sides(settings: Settings, changes: Sequence[str]) -> list[Settings]:
    """The first run's settings, and the same changed. The second is local unless it names a balancer."""
    from nimble_worker.store.catalogues import with_one_task
    from nimble_worker.store.task_folder import task_folder

    changed = dict(map(_change, changes))
    folder = None if settings.balancer else task_folder(settings)
    if folder and folder.task.calibration and changed.get("calibration", "") is None:
        raise SettingsError(
            "--against: a task's calibration is part of it; name the task that it was made from"
        )
    # Of another catalogue, the task of the same name.
    task = {"task": folder.name} if folder and "balancer" not in changed else {}
    sides = [settings, other := with_one_task(_changed(settings, task | changed))]
    has_own_precision = changed.keys() & {"model", "precision", "balancer"} or other.device != settings.device
    if settings.balancer or has_own_precision:
        return sides
    from nimble_worker.worker.preparation import precision_of

    # `auto` depends on the calibration, the adapter and the revision, whose effect is to be seen alone.
    precision = precision_of(other if other.calibration and not settings.calibration else settings)
    return [side.model_copy(update={"precision": precision}) for side in sides]


def _changed(settings: Settings, changed: dict[str, Any]) -> Settings:
    dropped = {"balancer", "management_addr", *(name for key in changed for name in _DEPENDENTS.get(key, ()))}
    try:
        return load_settings(settings.model_dump(exclude=dropped, exclude_unset=True) | changed, environ={})
    except SettingsError as error:
        raise SettingsError(f"--against: {str(error).removeprefix('--')}") from None


def _change(given: str) -> tuple[str, Any]:
    key, equals, value = given.partition("=")
    if equals and "/" not in key:
        if (key := key.strip().replace("-", "_")) not in _DEPENDENTS:
            raise SettingsError(f"--against: {key!r} is not one of {', '.join(_DEPENDENTS)}")
        return key, value or None
    if given in PRECISIONS:
        return "precision", given
    if given == "uncalibrated":
        return "calibration", None
    is_file = given.endswith(".json") or (len(given) < 255 and user_path(given).is_file())
    return "calibration" if is_file else "model", given
