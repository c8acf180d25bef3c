"""From settings to a model on its device."""

from dataclasses import replace

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.errors import ModelAccessError
from nimble_worker.core.logs import log
from nimble_worker.core.result import Fingerprint
from nimble_worker.core.settings import GRAPH_TUNINGS, ModelSettings
from nimble_worker.core.text_files import user_path
from nimble_worker.engine.cpu import usable_cores
from nimble_worker.engine.devices import CUDA_PROVIDER, Device, choose_device
from nimble_worker.engine.lanes import Engine, check_tunings
from nimble_worker.engine.runtime import RUNTIME_VERSION
from nimble_worker.store.built import LoadableModel
from nimble_worker.store.calibration_file import load_calibration
from nimble_worker.store.resolve import device_wanted, open_model, origin_of
from nimble_worker.worker.known_answers import check_known_answers

_DIGEST_CHARACTERS = 16


def start_engine(
    settings: ModelSettings, on_progress: OnProgress, in_bulk: bool = False
) -> tuple[LoadableModel, Fingerprint, Engine]:
    try:
        found = choose_device(device_wanted(settings))
        check_tunings(settings.tunings, found.kind, settings.lanes)
        _suggest_nimble(settings, found)
        origin = origin_of(settings) if settings.calibration else None
        loaded = open_model(settings, found.kind, on_progress)
    except OSError as error:
        raise ModelAccessError(f"cannot read the model: {error}") from error
    threads = settings.threads or usable_cores()
    if settings.calibration:
        own = _fingerprint(loaded, found, settings, threads)
        fitted = load_calibration(user_path(settings.calibration), loaded.name, own, origin)
        loaded = replace(
            loaded, calibration=replace(fitted.over(loaded.calibration), by_id=bool(loaded.questions))
        )
    fingerprint = _fingerprint(loaded, found, settings, threads)
    if found.kind == "cuda":
        check_known_answers(loaded.spec, found, settings.tunings)
    lanes = settings.lanes
    if in_bulk and loaded.spec.packed_tokens(found) and (settings.threads, lanes) == (None, 1):
        # A small model's operators are too short to share well, and its bits do not depend on the threads.
        threads, lanes = 1, threads
    engine = Engine(loaded.spec, found, threads=threads, lanes=lanes, tunings=settings.tunings)
    if found.provider == CUDA_PROVIDER:
        engine.reserve()
    return loaded, fingerprint, engine


def _fingerprint(model: LoadableModel, device: Device, settings: ModelSettings, threads: int) -> Fingerprint:
    # A product whose matrix is not packed at load sums in an order that the threads' shares decide.
    threads_matter = device.kind == "cpu" and model.precision not in ("fp32", "int8", "w8a8")
    return Fingerprint(
        weights=model.weights_digest[:_DIGEST_CHARACTERS],
        tokenizer=model.tokenizer_digest[:_DIGEST_CHARACTERS],
        layout=model.layout.version,
        calibration=model.calibration.digest[:_DIGEST_CHARACTERS],
        precision=model.precision,
        graph="+".join(
            [model.graph_digest[:_DIGEST_CHARACTERS], *sorted(settings.tunings - set(GRAPH_TUNINGS))]
        ),
        runtime=", ".join(filter(None, (RUNTIME_VERSION, device.libraries))),
        device=f"{device.kind}: {device.model}" + (f", {threads} threads" if threads_matter else ""),
        head=model.head.digest[:_DIGEST_CHARACTERS] if model.head else None,
    )


def _suggest_nimble(settings: ModelSettings, device: Device) -> None:
    gigabytes = device.memory_bytes / 1e9
    if settings.model is None and gigabytes >= 15:
        flags = "--model nimble" if gigabytes >= 23 else "--model nimble --precision int8"
        log.info("this GPU could hold Nimble, the flagship model", gpu=device.model, use=flags)
