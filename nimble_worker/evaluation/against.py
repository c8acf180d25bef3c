"""What `--against` names: the settings of a second run."""

from collections.abc import Sequence
from typing import Any

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.settings import PRECISIONS, Settings, load_settings
from nimble_worker.core.text_files import user_path

_KEYS = (
    "model",
    "revision",
    "layout",
    "adapter",
    "calibration",
    "device",
    "precision",
    "gpu_tuning",
    "balancer",
)
# A setting that was chosen for one model says nothing of another.
_TIED = {
    "model": ("revision", "layout", "adapter", "calibration", "precision"),
    "revision": ("calibration",),
    "layout": ("calibration",),
    "adapter": ("calibration",),
    "balancer": ("model", "calibration"),
}


def both_sides(settings: Settings, changes: Sequence[str]) -> list[Settings]:
    """The first run's settings, and the same changed. The second is local unless it names a balancer."""
    changed = dict(map(_change, changes))
    sides = [settings, other := _changed(settings, changed)]
    if (
        settings.balancer
        or changed.keys() & {"model", "precision", "balancer"}
        or other.device != settings.device
    ):
        return sides
    from nimble_worker.worker.preparation import precision_of

    # `auto` depends on the calibration, the adapter and the revision, whose effect is to be seen alone.
    precision = precision_of(other if other.calibration and not settings.calibration else settings)
    return [side.model_copy(update={"precision": precision}) for side in sides]


def _changed(settings: Settings, changed: dict[str, Any]) -> Settings:
    dropped = {"balancer", "management_addr", *(tied for key in changed for tied in _TIED.get(key, ()))}
    try:
        return load_settings(settings.model_dump(exclude=dropped, exclude_unset=True) | changed, environ={})
    except SettingsError as error:
        raise SettingsError(f"--against: {str(error).removeprefix('--')}") from None


def _change(given: str) -> tuple[str, Any]:
    key, equals, value = given.partition("=")
    if equals and "/" not in key:
        if (key := key.strip().replace("-", "_")) not in _KEYS:
            raise SettingsError(f"--against: {key!r} is not one of {', '.join(_KEYS)}")
        return key, value or None
    if given in PRECISIONS:
        return "precision", given
    if given == "uncalibrated":
        return "calibration", None
    is_file = given.endswith(".json") or (len(given) < 255 and user_path(given).is_file())
    return "calibration" if is_file else "model", given
