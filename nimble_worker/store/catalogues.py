"""A catalogue as a `--model`: all its tasks for a server, and one of them for a command."""

from collections.abc import Iterator
from contextlib import contextmanager

from nimble_worker.core.errors import InvalidJobError, ModelError, NimbleError, SettingsError
from nimble_worker.core.settings import ModelSettings, Settings
from nimble_worker.core.task_names import task_named
from nimble_worker.store.task_folder import catalogue_of, task_folder
from nimble_worker.tasks.catalogue import Catalogue


def settings_by_task(catalogue: Catalogue, settings: ModelSettings) -> dict[str, ModelSettings]:
    for field in ("adapter", "revision", "layout", "calibration"):
        if getattr(settings, field):
            raise SettingsError(f"{field}: {catalogue.folder} is a catalogue, whose tasks have their own")
    return {
        name: settings.model_copy(update={"model": str(catalogue.folder / name)}) for name in catalogue.names
    }


def with_one_task(settings: Settings) -> Settings:
    """Of a catalogue, the task that `settings.task` names. Any other model is left as it is."""
    if settings.balancer or not (catalogue := catalogue_of(settings)):
        return settings
    try:
        name = task_named(settings.task, catalogue.names, catalogue.default)
    except InvalidJobError as error:
        raise SettingsError(f"--task: {error.reason}") from None
    return settings.model_copy(update={"model": str(catalogue.folder / name), "task": name})


def check_task(settings: Settings) -> None:
    """A task that is named must not be answered by something else."""
    folder = task_folder(settings) if settings.task and not settings.balancer else None
    if settings.task and not settings.balancer and (folder is None or folder.name != settings.task):
        raise SettingsError("--task: it names a task of a catalogue, so give one as --model, or a --balancer")


@contextmanager
def naming(task: str | None) -> Iterator[None]:
    """An error says which task it is about, and keeps its kind."""
    try:
        yield
    except (NimbleError, OSError) as error:
        if task is None:
            raise
        kind = type(error) if isinstance(error, ModelError | SettingsError) else ModelError
        named = kind(f"task {task}: {error}")
        named.retryable = isinstance(error, NimbleError) and error.retryable
        raise named from error
