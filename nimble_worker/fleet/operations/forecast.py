"""What this machine can tell of a model before the workers are asked for it. No weights are downloaded.

It imports ONNX Runtime, so only the commands that check a model import it.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from huggingface_hub import is_offline_mode

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import DownloadError, ModelAccessError, ModelNotFoundError
from nimble_worker.core.settings import ModelSettings
from nimble_worker.core.text_files import user_path
from nimble_worker.graph.builder import Device
from nimble_worker.paddler.metadata import ServedTask, question_digests
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.store.built import DIGEST_CHARACTERS, LoadableModel
from nimble_worker.store.catalogues import naming, settings_by_task
from nimble_worker.store.own_questions import own_questions
from nimble_worker.store.recipe import Recipe, recipe_for
from nimble_worker.store.resolve import device_wanted, finished_folder, open_model, target_for
from nimble_worker.store.task_folder import catalogue_of, task_folder
from nimble_worker.tasks.folder import Task

# A worker has its own disks, token and network.
_ONLY_HERE = (ModelNotFoundError, ModelAccessError, DownloadError, PermissionError)


@dataclass
class Forecast:
    """`tasks` have the parts of their fingerprints that are known. It is empty for a plain model."""

    tasks: dict[str, ServedTask] = field(default_factory=dict)
    unchecked: list[str] = field(default_factory=list)


def forecast_of(choice: ModelChoice, settings: ModelSettings) -> Forecast:
    """Raises the error that a worker would meet. Of `settings`, only the cache counts."""
    wanted = ModelSettings(model=choice.name, revision=choice.revision, cache_dir=settings.cache_dir)
    try:
        catalogue = catalogue_of(wanted)
        folder = None if catalogue else task_folder(wanted)
    except PermissionError as error:
        return Forecast(unchecked=[f"{choice}, which cannot be read here: {error}"])
    forecast, checker = Forecast(), _Checker()
    if catalogue:
        for name, its_settings in settings_by_task(catalogue, wanted).items():
            with naming(name):
                task = checker.task(its_settings)
            forecast.tasks[name] = replace(
                task, default=name == catalogue.default or len(catalogue.names) == 1
            )
    elif folder:
        forecast.tasks[folder.name] = checker.task(wanted)
    elif choice.name.startswith(("/", "~", ".")) and not user_path(choice.name).exists():
        return Forecast(unchecked=[f"{choice}, which is not on this machine; the workers may have it"])
    else:
        if user_path(choice.name).is_dir():
            # The folder is here, so a file that it lacks is a fault.
            with suppress(PermissionError):
                own_questions(wanted)
        checker.own_calibration(wanted)
    forecast.unchecked = list(dict.fromkeys(checker.unchecked))
    return forecast


def check_here(
    settings: ModelSettings, device: Device, opened: dict[ModelSettings, LoadableModel]
) -> str | None:
    """For a worker with this machine's disks and network: a model out of reach is an error too.

    Of one model or task. Returns what was not checked.
    """
    with suppress(DownloadError):
        own_questions(settings)
        if not (is_offline_mode() or finished_folder(settings)):
            target_for(recipe := recipe_for(settings), settings, device)
            return _only_configuration(recipe)
    # Nothing is left to download, or nothing can be, so opening it tells whether the cache is enough.
    open_model(settings, device, ignore_progress, opened)
    return None


def _only_configuration(recipe: Recipe) -> str:
    _ = recipe.description
    return f"the weights of {recipe.name}, of which only the configuration was read"


class _Checker:
    """Looks at each model once."""

    def __init__(self) -> None:
        self.unchecked: list[str] = []
        self._opened: dict[ModelSettings, LoadableModel] = {}

    def task(self, settings: ModelSettings) -> ServedTask:
        folder = task_folder(settings)
        assert folder
        task, own = folder.task, self.own_calibration(settings)
        parts = _parts_of(task)
        if own:
            whole = task.calibration.over(own) if task.calibration else own
            parts["calibration"] = whole.digest[:DIGEST_CHARACTERS]
        return ServedTask(parts, **question_digests(task.questions))

    def own_calibration(self, settings: ModelSettings) -> Calibration | None:
        """That of the model under any task. None if the model is out of this machine's reach."""
        try:
            own_questions(settings)
            if finished_folder(settings):
                device = device_wanted(settings)
                model = open_model(
                    settings, "cuda" if device == "cuda" else "cpu", ignore_progress, self._opened
                )
                return model.own_calibration
            recipe = recipe_for(settings)
            self.unchecked.append(_only_configuration(recipe))
            return Calibration.uniform(recipe.temperature())
        except _ONLY_HERE as error:
            self.unchecked.append(
                f"a model that only the workers may have: {str(error).removeprefix('model: ')}"
            )
            return None


def _parts_of(task: Task) -> dict[str, str]:
    if task.head:
        # Its encoder is pinned by the checkpoint's hash, which no fingerprint has.
        return {"head": task.head.digest[:DIGEST_CHARACTERS]}
    made = task.model
    return {"weights": made.sha256[:DIGEST_CHARACTERS], "precision": made.precision, "device": made.device}
