"""All checks, in order. One that depends on something broken is skipped, and says so."""

import asyncio
from collections.abc import Iterator

from nimble_worker.agent.allowed_models import refusal_of
from nimble_worker.agent.configured_model import allowed_patterns, configured_choice, settings_for
from nimble_worker.core.errors import DeviceError, DownloadError, NimbleError
from nimble_worker.core.own_questions import named
from nimble_worker.core.settings import ModelSettings, Settings
from nimble_worker.doctor import gpu, installation
from nimble_worker.doctor.balancer import check_balancer
from nimble_worker.doctor.findings import Finding, fault, ok, skipped
from nimble_worker.paddler.endpoint import Endpoint

_AFTER_CUDA = ("device", "answers", "memory", "cache")


def run_checks(settings: Settings) -> Iterator[Finding]:
    endpoint = Endpoint.of(settings) if settings.management_addr else None
    yield installation.check_packages()
    yield (runtime := installation.check_runtime())
    choice = configured = configured_choice(settings)
    if endpoint is None:
        yield skipped("balancer", "no --management-addr is given")
    else:
        findings, wanted = asyncio.run(check_balancer(endpoint))
        yield from findings
        if wanted and wanted != configured and (refusal := refusal_of(wanted, allowed_patterns(settings))):
            yield fault("fleet", f"the desired model {refusal.reason}", "allow it, or store another state")
        else:
            choice = wanted or configured
    if runtime.status != "ok":
        yield gpu.check_driver(settings.device)
        yield from (skipped(check, "it needs ONNX Runtime") for check in ("cuda", *_AFTER_CUDA))
        return
    try:
        yield from _check_models(settings_for(settings, choice))
    except ImportError as error:
        yield fault("packages", f"a library does not load: {error}", "install nimble-worker again")
    except DeviceError as error:
        yield fault("device", str(error), "check `nvidia-smi` for errors, and for others that use the GPU")
    except DownloadError as error:
        yield fault("model", str(error), "restore access to Hugging Face, or bring a `pull --output` folder")
    except (NimbleError, OSError) as error:
        whose = "--model and the flags that go with it" if choice == configured else "the desired state"
        yield fault("model", str(error), f"correct {whose}")


def _check_models(settings: ModelSettings) -> Iterator[Finding]:
    """Of a catalogue, the first task on each model. Each is held against all the free memory."""
    from nimble_worker.store.catalogues import naming, settings_by_task
    from nimble_worker.store.task_folder import catalogue_of
    from nimble_worker.tasks.folder import read_task

    if not (catalogue := catalogue_of(settings)):
        yield from _check_machine(settings)
        return
    yield ok("model", f"{catalogue.folder} is a catalogue of {named(catalogue.names)}")
    models, said = set(), []
    for name, its_settings in settings_by_task(catalogue, settings).items():
        with naming(name):
            if (model := read_task(catalogue.folder / name).model.sha256) not in models:
                models.add(model)
                new = [finding for finding in _check_machine(its_settings) if finding not in said]
                said += new
                yield from new


def _check_machine(settings: ModelSettings) -> Iterator[Finding]:
    from nimble_worker.doctor import room
    from nimble_worker.engine.cpu import usable_cores
    from nimble_worker.engine.devices import choose_device
    from nimble_worker.engine.lanes import check_tunings
    from nimble_worker.store.own_questions import own_questions
    from nimble_worker.store.resolve import device_wanted

    wanted = device_wanted(settings)
    yield (driver := gpu.check_driver(wanted))
    yield (
        cuda := gpu.check_libraries() if driver.status == "ok" else skipped("cuda", "no GPU would be used")
    )
    if wanted == "cuda" and cuda.status != "ok":
        yield from (skipped(check, "it needs CUDA") for check in _AFTER_CUDA)
        return
    device = choose_device("cuda" if cuda.status == "ok" else "cpu")
    threads = f", {settings.threads or usable_cores()} threads" * (device.kind == "cpu")
    yield ok("device", f"{device.kind}: {device.model}{threads}")
    check_tunings(settings.tunings, device.kind, settings.lanes)
    if own := own_questions(settings):
        yield ok(
            "model", f"{settings.model} answers only its own questions: {named([each.id for each in own])}"
        )
    yield gpu.check_answers(settings, device)
    yield room.check_memory(settings, device)
    yield room.check_cache(settings, device)
