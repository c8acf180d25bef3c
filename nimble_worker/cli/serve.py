"""`nimble-worker serve`: the HTTP API and its playground."""

import os
import signal
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from nimble_worker.cli.options import JOB_DEADLINE, flag, panel, with_settings

if TYPE_CHECKING:
    from nimble_worker.core.scorer import Scorer
    from nimble_worker.core.settings import Settings
    from nimble_worker.server.backend import Backend
    from nimble_worker.server.server import Server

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
    questions: str | None = flag("SET|FILE", "What to ask of a plain chat message.", "--questions", "-q"),
    max_queue: int | None = flag("N", "Jobs that may wait; more are refused. Default: 128."),
    job_deadline_seconds: float | None = JOB_DEADLINE,
    api_key: str | None = _access("KEY", "The key that clients must send. Other users can see a flag."),
    api_key_file: str | None = _access("FILE", "A file of keys, one on each line."),
    allow_unauthenticated: bool | None = _access(
        None, "Serve beyond loopback with no key.", "--allow-unauthenticated"
    ),
    cors_origins: str | None = _access("ORIGINS", "Web origins that may call the API, with commas between."),
) -> None:
    """Answer jobs over HTTP, for TypeSafe's and OpenAI's clients, with a playground at /."""
    from nimble_worker.server.local import LocalBackend
    from nimble_worker.server.server import Server

    if settings.balancer:
        _run_until_signalled(Server(_gateway(settings), settings))
        return
    backend = LocalBackend(lambda: _load(settings))
    _run_until_signalled(Server(backend, settings))
    if backend.is_loading:
        # Python's own exit would wait for the download, or tear the runtime down under its thread.
        _exit_now(0)


def _run_until_signalled(server: "Server") -> None:
    import asyncio

    def finish(*_: object) -> None:
        server.stop()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda second, _: _exit_now(128 + second))

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, finish)
    asyncio.run(server.run())


def _exit_now(status: int) -> None:
    sys.stderr.flush()
    os._exit(status)


def _gateway(settings: "Settings") -> "Backend":
    from nimble_worker.core.logs import log
    from nimble_worker.fleet.gateway import GatewayBackend

    if settings.model is not None:
        log.warning("a gateway loads no model, so --model has no effect: the workers have their own")
    return GatewayBackend(
        settings.balancer,
        max_in_flight=settings.max_in_flight,
        deadline_seconds=settings.job_deadline_seconds,
        outage_seconds=settings.outage_seconds,
    )


def _load(settings: "Settings") -> "Scorer":
    from nimble_worker.cli.progress import loading_progress
    from nimble_worker.worker.classifier import Classifier

    with ExitStack() as unless_ready:
        with loading_progress() as on_progress:
            classifier = Classifier(**settings.for_classifier(), on_progress=on_progress)
        unless_ready.enter_context(classifier)
        classifier.warm_up()
        unless_ready.pop_all()
    return classifier
