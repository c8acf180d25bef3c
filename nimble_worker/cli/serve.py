"""`nimble-worker serve`: the HTTP API and its playground."""

import os
import signal
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nimble_worker.cli.options import with_settings

if TYPE_CHECKING:
    from nimble_worker.core.scorer import Scorer
    from nimble_worker.core.settings import Settings
    from nimble_worker.server.backend import Backend
    from nimble_worker.server.server import Server


def _access(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel="Access")


@with_settings
def serve(
    settings: "Settings",
    addr: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen. Default: 127.0.0.1:8070.")
    ] = None,
    balancer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Load no model: send jobs to this Paddler inference address. Repeatable.",
        ),
    ] = None,
    max_in_flight: Annotated[
        int | None, typer.Option(metavar="N", help="Jobs out with the balancers at once. Default: 64.")
    ] = None,
    outage_seconds: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="How long jobs wait for a fleet that is down. Default: 15."),
    ] = None,
    questions: Annotated[
        str | None,
        typer.Option("--questions", "-q", metavar="SET|FILE", help="What to ask of a plain chat message."),
    ] = None,
    max_queue: Annotated[
        int | None, typer.Option(metavar="N", help="Jobs that may wait; more are refused. Default: 128.")
    ] = None,
    job_deadline_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long a job may wait and run. Default: 300.")
    ] = None,
    api_key: Annotated[
        str | None, _access("The key that clients must send. Other users can see a flag.", metavar="KEY")
    ] = None,
    api_key_file: Annotated[str | None, _access("A file of keys, one on each line.", metavar="FILE")] = None,
    allow_unauthenticated: Annotated[
        bool | None, _access("Serve beyond loopback with no key.", "--allow-unauthenticated")
    ] = None,
    cors_origins: Annotated[
        str | None, _access("Web origins that may call the API, with commas between.", metavar="ORIGINS")
    ] = None,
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
