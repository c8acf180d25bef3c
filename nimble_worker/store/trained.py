"""A folder from `train` as a `--model`: the encoder that it names, with its head on top."""

from dataclasses import dataclass, replace
from pathlib import Path

from nimble_worker.core.errors import ModelError, ModelNotFoundError, SettingsError
from nimble_worker.core.logs import log
from nimble_worker.core.settings import ModelSettings
from nimble_worker.core.text_files import user_path
from nimble_worker.store.built import LoadableModel
from nimble_worker.store.cards import find_card
from nimble_worker.tasks.folder import TASK_FILE, Task, read_head, read_task


@dataclass(frozen=True)
class TrainedFolder:
    path: Path
    task: Task

    def encoder_settings(self, settings: ModelSettings) -> ModelSettings:
        model = self.task.model
        for field in ("adapter", "revision", "layout"):
            if getattr(settings, field):
                raise SettingsError(f"{field}: {self.path} is a trained model, which takes none")
        if model.folder is None:
            named = {"model": model.repository, "revision": model.revision}
        elif (folder := self.path / model.folder).is_dir():
            named = {"model": str(folder), "revision": None}
        else:
            raise ModelNotFoundError(
                f"model: {self.path} needs its encoder in {folder}; "
                "`pull --output` makes a copy that can be carried to another machine"
            )
        return settings.model_copy(update={**named, "layout": model.layout})

    def on_top_of(self, encoder: LoadableModel) -> LoadableModel:
        trained = self.task.model
        if encoder.checkpoint_digest != trained.sha256:
            raise ModelError(
                f"the encoder {trained.folder or trained.repository} has changed since {self.path} was "
                "trained on it; restore it, or train again"
            )
        if (version := layout_version(encoder)) != trained.layout_version:
            raise ModelError(
                f"{self.path} was trained with the layout {trained.layout_version}, and this release "
                f"has {version}; train it again"
            )
        if encoder.precision != trained.precision:
            log.warning(
                "the head was trained on another build of its encoder; check your thresholds with `eval`",
                trained=f"{trained.precision} on {trained.device}",
                loaded=encoder.precision,
            )
        return replace(encoder, name=self.path.name, head=read_head(self.path, self.task))


def trained_folder(settings: ModelSettings) -> TrainedFolder | None:
    if settings.model is None or find_card(settings.model):
        return None
    folder = user_path(settings.model)
    return TrainedFolder(folder.resolve(), read_task(folder)) if (folder / TASK_FILE).is_file() else None


def without_head(settings: ModelSettings) -> ModelSettings:
    trained = trained_folder(settings)
    return trained.encoder_settings(settings) if trained else settings


def layout_version(encoder: LoadableModel) -> str:
    """A head outlives an upgrade of the image libraries, which follow the +."""
    return encoder.layout.version.partition("+")[0]
