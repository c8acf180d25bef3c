"""`nimble-worker serve`: the HTTP API and its playground."""

import gc
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from nimble_worker.cli.exiting import exit_now
from nimble_worker.cli.options import JOB_DEADLINE, STRICT_MODEL, flag, panel, with_settings

if TYPE_CHECKING:
    from nimble_worker.core.scorer import Scorer
    from nimble_worker.core.settings import Settings
    from nimble_worker.worker.pipelines import Pipelines

_access = panel("Access")


@with_settings()
def serve(
    settings: "Settings",
    addr: str | None = flag("HOST:PORT", "Where to listen. Default: 127.0.0.1:8070."),
    balancer: list[str] | None = flag(
        "HOST:PORT", "Load no model: send jobs to this Paddler inference address. Repeatable."
    ),
    max_in_flight: int | None = flag("N", "Jobs out with the balancers at once. Default: 64."),
    outage_seconds: float | None = flag(
        "SECONDS", "How long jobs wait for a fleet that is down. Default: 15."
    ),
    questions: str | None = flag(
        "SET|FILE", "What to ask of a plain chat message. Default: the model's own.", "--questions", "-q"
    ),
    max_queue: int | None = flag("N", "Jobs that may wait; more are refused. Default: 128."),
    job_deadline_seconds: float | None = JOB_DEADLINE,
    drain_grace_seconds: float | None = flag(
        "SECONDS", "How long a local model's open jobs have after SIGTERM. Default: 25."
    ),
    strict_model: bool | None = STRICT_MODEL,
    api_key: str | None = _access("KEY", "The key that clients must send. Other users can see a flag."),
    api_key_file: str | None = _access("FILE", "A file of keys, one on each line."),
    allow_unauthenticated: bool | None = _access(
        None, "Serve beyond loopback with no key.", "--allow-unauthenticated"
    ),
    cors_origins: str | None = _access("ORIGINS", "Web origins that may call the API, with commas between."),
) -> None:
    """Answer jobs over HTTP, for TypeSafe's and OpenAI's clients, with a playground at /."""
    import asyncio

    from nimble_worker.batch import uploads
    from nimble_worker.server.server import Server

    async def open_scorer() -> "Scorer":
        scorer = _gateway(settings) if settings.balancer else await _local_model(settings, server.fail)
        # Or each full collection would go through all that has been loaded.
        gc.collect()
        gc.freeze()
        # Going through a full queue's jobs again and again would take an eighth of a small model's time.
        gc.set_threshold(gc.get_threshold()[0], 200)
        return scorer

    server = Server(open_scorer, settings, uploads.ROUTES)

    def finish(*_: object) -> None:
        server.stop()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda second, _: exit_now(128 + second))

    async def run() -> None:
        if not await server.run():
            exit_now(0)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, finish)
    asyncio.run(run())


def _gateway(settings: "Settings") -> "Scorer":
    """It waits for nothing: a gateway may well start before its fleet."""
    from nimble_worker.core.logs import log
    from nimble_worker.fleet.scorer import FleetScorer

    for key in ("model", "calibration", "strict_model"):
        if getattr(settings, key):
            log.warning(f"--{key.replace('_', '-')} has no effect on a gateway: give it to the workers")
    return FleetScorer(
        settings.balancer,
        max_in_flight=settings.max_in_flight,
        deadline_seconds=settings.job_deadline_seconds,
        outage_seconds=settings.outage_seconds,
    )


async def _local_model(settings: "Settings", on_fault: Callable[[str], None]) -> "Scorer":
    import asyncio

    from nimble_worker.aio import in_daemon_thread
    from nimble_worker.worker.router import ModelPool

    # On a thread, so that health checks are answered while a model downloads.
    pipelines = await asyncio.wrap_future(in_daemon_thread(lambda: _load(settings)))
    return await ModelPool(on_fault=on_fault).start(pipelines)


def _load(settings: "Settings") -> "Pipelines":
    from nimble_worker.cli.progress import loading_progress
    from nimble_worker.worker.pipelines import open_pipelines

    with loading_progress() as on_progress:
        return open_pipelines(settings, on_progress, {}, to_serve=True)
