"""`nimble-worker agent`: join a Paddler balancer and answer its jobs."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from nimble_worker.cli.options import with_settings

if TYPE_CHECKING:
    from nimble_worker.decisions.scorer import Progress, Scorer
    from nimble_worker.paddler.agent import Agent
    from nimble_worker.paddler.model_choice import ModelChoice
    from nimble_worker.settings import Settings


@with_settings
def agent(
    settings: "Settings",
    management_addr: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The balancer's management address. Required.")
    ] = None,
    slots: Annotated[
        int | None, typer.Option(metavar="N", help="Jobs to accept at once. Default: one more than --lanes.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="This agent's name in Paddler.")] = None,
    questions: Annotated[
        str | None,
        typer.Option("--questions", "-q", metavar="SET|FILE", help="What to ask of a plain-text prompt."),
    ] = None,
    job_deadline_seconds: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long a job may wait and run. Default: 300.")
    ] = None,
) -> None:
    """Join a Paddler balancer and answer its jobs."""
    import asyncio
    from functools import partial

    from nimble_worker.decisions.errors import SettingsError
    from nimble_worker.decisions.question_sets import load_questions
    from nimble_worker.paddler.agent import Agent
    from nimble_worker.paddler.model_choice import ModelChoice
    from nimble_worker.paddler.timing import Timing

    if settings.management_addr is None:
        raise SettingsError("--management-addr is required: the balancer's HOST:PORT, such as 127.0.0.1:8060")
    worker = Agent(
        settings.management_addr,
        load=partial(_load, settings),
        model=ModelChoice(_name_in_paddler(settings.model), settings.revision),
        slots=settings.slots,
        name=settings.name,
        timing=Timing(job_deadline=settings.job_deadline_seconds),
        questions=load_questions(settings.questions) if settings.questions else None,
    )
    if not asyncio.run(_run_until_signalled(worker)):
        # Every job has had its reply. Python's own exit would wait for the busy thread, or tear
        # the runtime down under it.
        sys.stderr.flush()
        os._exit(0)


async def _run_until_signalled(worker: "Agent") -> bool:
    import asyncio

    loop = asyncio.get_running_loop()

    def stop(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(worker.stop)

    # Windows has no `loop.add_signal_handler`.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    return await worker.run()


def _name_in_paddler(model: str | None) -> str:
    """A balancer names a built-in model by its repository; doing the same saves a needless swap."""
    from nimble_worker.models.cards import DEFAULT_MODEL, find_card

    model = model or DEFAULT_MODEL
    card = find_card(model)
    return card.home.repository if card else model


def _load(settings: "Settings", choice: "ModelChoice", report: Callable[["Progress"], None]) -> "Scorer":
    from nimble_worker.classifier import Classifier

    arguments = settings.for_classifier()
    arguments["revision"] = choice.revision
    if _name_in_paddler(choice.name) != _name_in_paddler(settings.model):
        # The layout and the adapter describe the configured model, and would not fit another.
        arguments.update(model=choice.name, layout=None, adapter=None)
    with ExitStack() as unless_ready:
        classifier = unless_ready.enter_context(Classifier(**arguments, on_progress=report))
        # A device that is too small should fail now, before any slot is offered.
        classifier.warm_up()
        unless_ready.pop_all()
    return classifier
