"""How a worker's own settings meet the model that a balancer asks for."""

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.settings import ModelSettings, Settings, model_settings
from nimble_worker.core.text_files import user_path
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.store.cards import DEFAULT_MODEL, find_card


def configured_choice(settings: ModelSettings) -> ModelChoice:
    return ModelChoice(_name_in_paddler(settings.model), settings.revision)


def allowed_patterns(settings: Settings) -> list[str]:
    """A pattern that names a built-in model also allows its repository."""
    patterns = list(settings.allow_model)
    for pattern in settings.allow_model:
        name, at, revision = pattern.partition("@")
        patterns += [_name_in_paddler(name) + at + revision] if name else []
    return patterns


def settings_for(settings: ModelSettings, choice: ModelChoice) -> ModelSettings:
    arguments = settings.for_classifier() | {"revision": choice.revision}
    if _name_in_paddler(choice.name) != _name_in_paddler(settings.model):
        # These describe the configured model, and would not fit another.
        arguments.update(model=choice.name, layout=None, adapter=None, calibration=None)
    return model_settings(**arguments)


def with_fitting_calibration(
    settings: ModelSettings, choice: ModelChoice, on_progress: OnProgress
) -> tuple[ModelSettings, tuple[str, ...]]:
    """`settings_for`, with the worker's calibration if it was fitted for that model, and else a warning."""
    from nimble_worker.store.calibration_file import read_calibration
    from nimble_worker.store.resolve import calibrated
    from nimble_worker.worker.startup import find_tasks

    other, path = settings_for(settings, choice), settings.calibration
    if other.calibration or not path:
        return other, ()
    found = next(iter(find_tasks(other, on_progress).by_name.values()))
    if found.model.task_questions or found.model.fit:
        why = "it brings its own"
    elif read_calibration(user_path(path)).model is None:
        why = "the file names no model"
    else:
        kept = other.model_copy(update={"calibration": path})
        try:
            calibrated(found.model, kept, found.device.kind)
        except SettingsError:
            why = "it was fitted for another model"
        else:
            return kept, ()
    return other, (f"the calibration {path} is not applied to {choice}: {why}",)


def _name_in_paddler(model: str | None) -> str:
    """A balancer names a built-in model by its repository; doing the same saves a needless swap."""
    model = model or DEFAULT_MODEL
    card = find_card(model)
    return card.home.repository if card else model
