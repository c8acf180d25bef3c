"""What a model answers, learnt before its weights are downloaded or loaded."""

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import Question
from nimble_worker.core.own_questions import NEEDS_TRAINING
from nimble_worker.core.settings import ModelSettings
from nimble_worker.store.built import MANIFEST_FILE, read_manifest
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import finished_folder, open_layout
from nimble_worker.store.task_folder import task_folder


def own_questions(settings: ModelSettings) -> tuple[Question, ...]:
    """Empty for a model that answers any. One that answers none is refused."""
    if folder := task_folder(settings):
        return folder.task.questions
    # By name, since opening any layout would download its tokenizer, or hash a built folder.
    layout = _layout_name(settings)
    if layout == "embedding":
        raise SettingsError(f"model: {settings.model} {NEEDS_TRAINING}")
    return open_layout(settings).questions if layout == "classes" else ()


def _layout_name(settings: ModelSettings) -> str | None:
    if folder := finished_folder(settings):
        return read_manifest(folder).layout if (folder / MANIFEST_FILE).is_file() else None
    return recipe_for(settings).description.layout
