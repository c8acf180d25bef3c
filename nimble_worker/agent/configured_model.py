"""How a worker's own settings meet the model that a balancer asks for."""

from nimble_worker.core.settings import ModelSettings, Settings, model_settings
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


def _name_in_paddler(model: str | None) -> str:
    """A balancer names a built-in model by its repository; doing the same saves a needless swap."""
    model = model or DEFAULT_MODEL
    card = find_card(model)
    return card.home.repository if card else model
