"""A task's folder as a `--model`: the model that it names, with the task on top."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from nimble_worker.core.errors import ModelError, ModelNotFoundError, SettingsError
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.own_questions import named, with_own_questions
from nimble_worker.core.settings import ModelSettings
from nimble_worker.core.text_files import user_path
from nimble_worker.store.built import LoadableModel
from nimble_worker.store.cards import find_card
from nimble_worker.tasks.catalogue import Catalogue, is_catalogue, read_catalogue
from nimble_worker.tasks.folder import TASK_FILE, Task, read_task


@dataclass(frozen=True)
class TaskFolder:
    """`name` is the one that it was reached by, which for a link is not its folder's."""

    name: str
    path: Path
    task: Task

    @property
    def model_folder(self) -> Path | None:
        return (self.path / self.task.model.folder).resolve() if self.task.model.folder else None

    def model_settings(self, settings: ModelSettings) -> ModelSettings:
        model = self.task.model
        for field in ("adapter", "revision", "layout"):
            if getattr(settings, field):
                raise SettingsError(f"{field}: {self.path} is a task, which takes none")
        if (folder := self.model_folder) is None:
            place = {"model": model.built_in or model.repository, "revision": model.revision}
        elif folder.is_dir():
            place = {"model": str(folder), "revision": None}
        else:
            raise ModelNotFoundError(
                f"model: {self.path} needs its model in {folder}; "
                "`pull --output` makes a copy that can be carried to another machine"
            )
        return settings.model_copy(update={**place, "layout": model.layout})

    def on_top_of(self, model: LoadableModel) -> LoadableModel:
        task, made = self.task, self.task.model
        again = "train it again" if task.head else "pack it again"
        is_same = model_digest(model) == made.sha256
        # Another build of a repository's commit is the same model; a folder has only its hash.
        if not is_same and (made.folder or model.checkpoint_digest):
            is_rebuilt = not model.checkpoint_digest and model.precision != made.precision
            change = f"is not the {made.precision} build that it was" if is_rebuilt else "has changed since"
            raise ModelError(
                f"the model {made.folder or made.repository} {change} {'when ' * is_rebuilt}{self.path} "
                f"was made on it; restore it, or {again}"
            )
        if (version := layout_version(model)) != made.layout_version:
            raise ModelError(
                f"{self.path} was made with the layout {made.layout_version}, and this release "
                f"has {version}; {again}"
            )
        if not is_same or model.precision != made.precision:
            log.warning(
                "the task was made on another build of its model; check your thresholds with `eval`",
                task=self.name,
                made=f"{made.precision} on {made.device}",
                loaded=model.precision,
            )
        questions = with_own_questions(Job("", task.questions), model.layout.questions).questions
        return replace(model, name=self.name, task_questions=questions, head=task.head, fit=task.calibration)


def task_folder(settings: ModelSettings) -> TaskFolder | None:
    if catalogue := catalogue_of(settings):
        raise SettingsError(
            f"model: {catalogue.folder} is a catalogue; name the folder of one of its tasks: "
            f"{named(catalogue.names)}"
        )
    folder = _folder_of(settings)
    if folder is None or not (folder / TASK_FILE).is_file():
        return None
    return TaskFolder(Path(os.path.normpath(folder.absolute())).name, folder.resolve(), read_task(folder))


def catalogue_of(settings: ModelSettings) -> Catalogue | None:
    folder = _folder_of(settings)
    return read_catalogue(folder) if folder and is_catalogue(folder) else None


def without_task(settings: ModelSettings) -> ModelSettings:
    folder = task_folder(settings)
    return folder.model_settings(settings) if folder else settings


def model_digest(model: LoadableModel) -> str:
    return model.checkpoint_digest or model.weights_digest


def layout_version(model: LoadableModel) -> str:
    """A task outlives an upgrade of the image libraries, which follow the +."""
    return model.layout.version.partition("+")[0]


def _folder_of(settings: ModelSettings) -> Path | None:
    return None if settings.model is None or find_card(settings.model) else user_path(settings.model)
