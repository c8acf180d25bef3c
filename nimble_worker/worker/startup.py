"""From settings to a model on its device."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from nimble_worker.checkpoints.files import OnProgress, unchanged
from nimble_worker.core.errors import ModelAccessError
from nimble_worker.core.logs import log
from nimble_worker.core.result import Fingerprint
from nimble_worker.core.settings import GRAPH_TUNINGS, ModelSettings
from nimble_worker.engine.cpu import usable_cores
from nimble_worker.engine.devices import CUDA_PROVIDER, Device, choose_device
from nimble_worker.engine.lanes import Engine, check_tunings
from nimble_worker.engine.runtime import RUNTIME_VERSION
from nimble_worker.store.built import LoadableModel
from nimble_worker.store.catalogues import naming, settings_by_task
from nimble_worker.store.resolve import device_wanted, open_model
from nimble_worker.store.task_folder import catalogue_of
from nimble_worker.worker.known_answers import check_known_answers


@dataclass(frozen=True)
class FoundModel:
    """Downloaded, built and checked, but not yet on its device."""

    model: LoadableModel
    device: Device
    fingerprint: Fingerprint


@dataclass(frozen=True)
class FoundTasks:
    """Anything but a catalogue is one task, which answers to any name."""

    by_name: Mapping[str, FoundModel]
    default: str | None
    is_catalogue: bool


def find_tasks(settings: ModelSettings, on_progress: OnProgress) -> FoundTasks:
    try:
        catalogue = catalogue_of(settings)
    except OSError as error:
        raise ModelAccessError(f"cannot read the model: {error}") from error
    if catalogue is None:
        only = find_model(settings, on_progress)
        return FoundTasks({only.model.name: only}, None, is_catalogue=False)
    found, opened = {}, dict[ModelSettings, LoadableModel]()
    for name, its_settings in settings_by_task(catalogue, settings).items():
        with naming(name):
            found[name] = find_model(its_settings, on_progress, opened)
    return FoundTasks(found, catalogue.default, is_catalogue=True)


def find_model(
    settings: ModelSettings, on_progress: OnProgress, opened: dict[ModelSettings, LoadableModel] | None = None
) -> FoundModel:
    try:
        device = choose_device(device_wanted(settings))
        check_tunings(settings.tunings, device.kind, settings.lanes)
        _suggest_nimble(settings, device)
        model = open_model(settings, device.kind, on_progress, opened)
    except OSError as error:
        raise ModelAccessError(f"cannot read the model: {error}") from error
    # A product whose matrix is not packed at load sums in an order that the threads' shares decide.
    threads_matter = device.kind == "cpu" and model.precision not in ("fp32", "int8", "w8a8")
    threads = f", {settings.threads or usable_cores()} threads" * threads_matter
    runtime = ", ".join(filter(None, (RUNTIME_VERSION, device.libraries)))
    at_run_time = settings.tunings - set(GRAPH_TUNINGS)
    return FoundModel(
        model, device, model.fingerprint(f"{device.kind}: {device.model}{threads}", runtime, at_run_time)
    )


def start_engine(found: FoundModel, settings: ModelSettings, in_bulk: bool = False) -> Engine:
    spec, device = found.model.spec, found.device
    threads, lanes = settings.threads or usable_cores(), settings.lanes
    with ExitStack() as on_failure:
        with unchanged(found.model.stamps):
            if device.kind == "cuda":
                check_known_answers(spec, device, settings.tunings)
            if in_bulk and spec.packed_tokens(device) and (settings.threads, lanes) == (None, 1):
                # A small model's operators are too short to share well, and threads do not move its bits.
                threads, lanes = 1, threads
            engine = Engine(spec, device, threads=threads, lanes=lanes, tunings=settings.tunings)
            if device.provider == CUDA_PROVIDER:
                engine.reserve()
            on_failure.callback(engine.close)
        on_failure.pop_all()
    log.info("model on its device", model=found.model.name, device=device.kind, threads=threads, lanes=lanes)
    return engine


def _suggest_nimble(settings: ModelSettings, device: Device) -> None:
    gigabytes = device.memory_bytes / 1e9
    if settings.model is None and gigabytes >= 15:
        flags = "--model nimble" if gigabytes >= 23 else "--model nimble --precision int8"
        log.info("this GPU could hold Nimble, the flagship model", gpu=device.model, use=flags)
