"""The encoder that a head is trained on: which one, its vectors, and how a task's folder names it."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from nimble_worker.batch.rows import as_text
from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.errors import InvalidJobError, ModelError, NimbleError, ScoringError, SettingsError
from nimble_worker.core.job import Job, Question
from nimble_worker.core.logs import log
from nimble_worker.core.settings import ModelSettings
from nimble_worker.store.built import MANIFEST_FILE, read_manifest
from nimble_worker.store.new_tasks import pinned_model, refuse_adapter
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import finished_folder
from nimble_worker.store.task_folder import without_task
from nimble_worker.tasks.folder import TaskModel
from nimble_worker.tasks.head import Matrix
from nimble_worker.worker.pipeline import Pipeline
from nimble_worker.worker.supervisor import Supervisor

TEXT_ENCODER, IMAGE_ENCODER = "multilingual", "dinov2-small"

_LAYOUT = "embedding"
# For each lane: enough texts to fill several runs, and few enough images to hold in memory.
_TEXTS_IN_FLIGHT, _IMAGES_IN_FLIGHT = 512, 16

Tag = TypeVar("Tag")


class Encoder(Pipeline):
    """A trained folder as the model stands for its encoder, and a classifier for its body."""

    def __init__(self, settings: ModelSettings, on_progress: OnProgress, *, of_images: bool) -> None:
        refuse_adapter(settings)
        if settings.calibration:
            log.info("the calibration is not used: a head is calibrated as it is fitted")
        model = settings.model or (IMAGE_ENCODER if of_images else TEXT_ENCODER)
        settings = without_task(settings.model_copy(update={"model": model, "calibration": None}))
        if folder := finished_folder(settings):
            layouts = [read_manifest(folder).layout] if (folder / MANIFEST_FILE).is_file() else []
        else:
            layouts = list(recipe_for(settings, on_progress).family.layouts)
        if _LAYOUT not in layouts:
            hint = f", or pull it with --layout {_LAYOUT}" if folder else ""
            raise SettingsError(
                f"model: {model} is not an encoder; leave --model out, or name one such as minilm{hint}"
            )
        self._settings = settings.model_copy(update={"layout": settings.layout or _LAYOUT})
        super().__init__(self._settings, on_progress, in_bulk=True)
        self._of_images, self._supervisor = of_images, Supervisor()

    def close(self) -> None:
        self._supervisor.close(super().close)

    def embed_all(
        self, jobs: Iterable[tuple[Tag, Job | NimbleError]]
    ) -> Iterator[tuple[Tag, Matrix | NimbleError, list[str]]]:
        """Each job's vector and warnings."""
        waiting: deque[tuple[Tag, Future[Matrix] | NimbleError, list[str]]] = deque()
        try:
            for tag, job in jobs:
                warnings: list[str] = []
                waiting.append((tag, self._start(job, warnings) if isinstance(job, Job) else job, warnings))
                if len(waiting) == self.lanes * (_IMAGES_IN_FLIGHT if self._of_images else _TEXTS_IN_FLIGHT):
                    yield _outcome(*waiting.popleft())
            while waiting:
                yield _outcome(*waiting.popleft())
        finally:
            for _, future, _ in waiting:
                if isinstance(future, Future):
                    future.cancel()

    def embed_names(self, questions: Sequence[Question]) -> dict[tuple[str, int], Matrix]:
        """What each option is called is one more example of it."""
        names = () if self._of_images else (name for question in questions for name in _names(question))
        vectors = {}
        for (name, index), vector, _ in self.embed_all((tag, Job(text, ())) for tag, text in names):
            if isinstance(vector, NimbleError):
                raise SettingsError(f"questions: {name!a} has an option that cannot be read: {vector}")
            vectors[name, index] = vector
        return vectors

    def as_stored(self, output: Path) -> TaskModel:
        model = self._model
        if model.checkpoint_digest is None:
            raise ModelError(f"{model.spec.path.parent} does not name its checkpoint; build it again")
        return pinned_model(self._settings, model, self.fingerprint.device.partition(":")[0], output)

    def _start(self, job: Job, warnings: list[str]) -> Future[Matrix]:
        return cast(Future[Any], self._supervisor.watch(partial(self.embed, job, warnings)))


def _outcome(
    tag: Tag, future: Future[Matrix] | NimbleError, warnings: list[str]
) -> tuple[Tag, Matrix | NimbleError, list[str]]:
    try:
        return tag, future.result() if isinstance(future, Future) else future, warnings
    except (InvalidJobError, ScoringError) as error:
        return tag, error, warnings


def _names(question: Question) -> Iterator[tuple[tuple[str, int], str]]:
    """A number says nothing of its rows, and neither does no."""
    for index, option in enumerate(question.options):
        name = {"choice": option.key, "score": "", "noul": as_text(question.wording)}[question.kind]
        text = ": ".join(filter(None, (re.sub("[_/]", " ", name), as_text(option.description))))
        if any(map(str.isalpha, text)) and (question.kind != "noul" or option.key == "true"):
            yield (question.id, index), text
