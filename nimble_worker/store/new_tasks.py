"""What `train`, `pack` and `calibrate` put into a task's folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.checkpoints.sources import FolderSource
from nimble_worker.core.errors import InvalidJobError, SettingsError
from nimble_worker.core.job import Job, Question
from nimble_worker.core.logs import log
from nimble_worker.core.own_questions import NEEDS_TRAINING, with_own_questions
from nimble_worker.core.settings import ModelSettings
from nimble_worker.core.text_files import user_path
from nimble_worker.graph.builder import Device
from nimble_worker.prompts.plan import Embedder
from nimble_worker.store.built import CALIBRATION_FILE, MANIFEST_FILE, LoadableModel, read_manifest
from nimble_worker.store.calibration_file import read_calibration
from nimble_worker.store.recipe import recipe_for
from nimble_worker.store.resolve import finished_folder, open_model
from nimble_worker.store.task_folder import layout_version, model_digest, task_folder
from nimble_worker.tasks.folder import Task, TaskModel


def refuse_adapter(settings: ModelSettings) -> None:
    if settings.adapter:
        raise SettingsError("adapter: merge it with `pull --output`, and name that folder as the model")


def pinned_model(settings: ModelSettings, model: LoadableModel, device: str, output: Path) -> TaskModel:
    """How a task in `output` names the model that `settings` opened."""
    place: dict[str, str | None]
    if folder := finished_folder(settings):
        layout = read_manifest(folder).layout if (folder / MANIFEST_FILE).is_file() else "nimble"
    else:
        recipe = recipe_for(settings)
        source, layout = recipe.files.weights, recipe.layout
        if card := recipe.card:
            built_in = None if card.claims_repository else card.name
            place = {"built_in": built_in, "repository": card.home.repository, "revision": card.home.revision}
        elif isinstance(source, FolderSource):
            folder = source.folder
        else:
            place = dict(zip(("repository", "revision"), source.identity().split("@"), strict=True))
    if folder:
        is_inside = folder.is_relative_to(output := output.resolve())
        place = {"folder": str(folder.relative_to(output) if is_inside else folder)}
    build = {"device": device, "precision": model.precision, "sha256": model_digest(model)}
    return TaskModel.model_validate(
        {**place, **build, "layout": layout, "layout_version": layout_version(model)}
    )


def packed_task(
    settings: ModelSettings,
    device: Device,
    questions: Sequence[Question],
    threshold: float | None,
    output: Path,
    on_progress: OnProgress,
) -> Task:
    """What `settings` would answer, as a task. A task's folder as the model gives that one, changed."""
    refuse_adapter(settings)
    earlier, model = task_folder(settings), open_model(settings, device, on_progress)
    if isinstance(model.layout, Embedder) and not model.head:
        raise SettingsError(f"model: {model.name} {NEEDS_TRAINING}")
    try:
        questions = _with_thresholds(_asked_of(model, questions), questions, threshold)
        if model.reads_questions:
            model.layout.plan(Job("Hello.", questions))
    except InvalidJobError as error:
        raise SettingsError(f"--questions: {str(error).removeprefix('questions: ')}") from None
    if not model.calibration.applies_to(questions):
        log.warning("the calibration was fitted on other questions, so only its general temperatures apply")
    pinned = pinned_model(settings, model, device, output)
    task = earlier.task if earlier else Task(pinned, questions)
    texts = task.calibration_texts
    if settings.calibration:
        texts = read_calibration(user_path(settings.calibration)).fitted_texts
    elif model.fit and not earlier and (folder := finished_folder(settings)):
        texts = read_calibration(folder / CALIBRATION_FILE).fitted_texts
    return replace(task, model=pinned, questions=questions, calibration=model.fit, calibration_texts=texts)


def _asked_of(model: LoadableModel, given: Sequence[Question]) -> tuple[Question, ...]:
    """A model that reads no question keeps all of its own."""
    if given and model.reads_questions:
        return tuple(given)
    with_own_questions(Job("", tuple(given)), model.questions)
    return model.questions


def _with_thresholds(
    questions: Sequence[Question], given: Sequence[Question], default: float | None
) -> tuple[Question, ...]:
    """One that is given for a question comes first, then `default`, then the one that it had."""
    own = {each.id: each.threshold for each in given}
    chosen = ([own.get(each.id), default, each.threshold] for each in questions)
    return tuple(
        replace(each, threshold=next((value for value in values if value is not None), None))
        for each, values in zip(questions, chosen, strict=True)
    )
