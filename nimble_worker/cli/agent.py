"""`nimble-worker agent`: join a Paddler balancer and answer its jobs."""

import os
import signal
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from nimble_worker.cli.exiting import exit_now
from nimble_worker.cli.options import JOB_DEADLINE, STRICT_MODEL, EndpointFlags, flag, with_settings

if TYPE_CHECKING:
    from nimble_worker.agent.agent import Agent
    from nimble_worker.agent.loading import Report
    from nimble_worker.agent.monitoring.monitor import Monitor
    from nimble_worker.core.settings import Settings
    from nimble_worker.paddler.model_choice import ModelChoice
    from nimble_worker.worker.pipelines import Pipelines
    from nimble_worker.worker.router import ModelPool

# Windows has no `loop.add_signal_handler`, so these get plain handlers.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@with_settings(EndpointFlags)
def agent(
    settings: "Settings",
    slots: int | None = flag(
        "N",
        "Jobs at once, for each model. Default: one more than --lanes; 17 for a text classifier on a CPU.",
    ),
    name: str | None = flag(None, "This agent's name in Paddler. Default: the host's."),
    questions: str | None = flag(
        "SET|FILE", "What to ask of a plain-text prompt. Default: the model's own.", "--questions", "-q"
    ),
    job_deadline_seconds: float | None = JOB_DEADLINE,
    strict_model: bool | None = STRICT_MODEL,
    drain_grace_seconds: float | None = flag(
        "SECONDS", "How long open jobs have after SIGTERM. Default: 25."
    ),
    allow_model: list[str] | None = flag(
        "PATTERN", "A model that the balancer may ask for, such as 'acme/*'. Repeatable. Default: any."
    ),
    metrics_addr: str | None = flag("HOST:PORT", "Where to serve /metrics, /health and /ready."),
    watch_questions: list[str] | None = flag(
        "SET|FILE", "A question set whose answers /metrics counts. Repeatable."
    ),
) -> None:
    """Join a Paddler balancer and answer its jobs."""
    for number in _STOP_SIGNALS:
        # The imports take a while, and there is nothing to drain yet.
        signal.signal(number, lambda *_: os._exit(0))

    import asyncio
    import gc
    import socket
    from functools import partial

    from nimble_worker.agent.agent import Agent
    from nimble_worker.agent.configured_model import allowed_patterns, configured_choice
    from nimble_worker.agent.loading import LocalLoader
    from nimble_worker.agent.monitoring.monitor import Monitor
    from nimble_worker.agent.timing import Timing
    from nimble_worker.core.question_sets import load_questions
    from nimble_worker.paddler.endpoint import Endpoint
    from nimble_worker.worker.router import ModelPool

    endpoint, monitor = Endpoint.of(settings), Monitor(settings)
    timing = Timing(job_deadline=settings.job_deadline_seconds, drain_grace=settings.drain_grace_seconds)
    pool = ModelPool(timing, monitor.observer)
    worker = Agent(
        endpoint,
        load=LocalLoader(partial(_load, settings, pool), pool, timing),
        prepare=partial(_prepare, settings, pool),
        model=configured_choice(settings),
        allowed=allowed_patterns(settings),
        slots=settings.slots,
        name=settings.name or socket.gethostname(),
        timing=timing,
        questions=load_questions(settings.questions) if settings.questions else None,
        observer=monitor.observer,
    )
    # Or each collection while a large job is read goes through all the imports again.
    gc.freeze()
    asyncio.run(_run_and_exit(worker, monitor))


async def _run_and_exit(worker: "Agent", monitor: "Monitor") -> NoReturn:
    import asyncio

    loop = asyncio.get_running_loop()
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(worker.stop))
    async with monitor.serving(worker.health):
        await worker.run()
    # Every job has had its reply.
    exit_now(1 if worker.has_given_up else 0)


def _prepare(settings: "Settings", pool: "ModelPool", choice: "ModelChoice", report: "Report") -> bool:
    from nimble_worker.agent.configured_model import with_fitting_calibration
    from nimble_worker.worker.preparation import prepare

    return prepare(with_fitting_calibration(settings, choice, report)[0], report, pool)


def _load(settings: "Settings", pool: "ModelPool", choice: "ModelChoice", report: "Report") -> "Pipelines":
    from nimble_worker.agent.configured_model import with_fitting_calibration
    from nimble_worker.core.logs import log
    from nimble_worker.worker.pipelines import open_pipelines

    chosen, warnings = with_fitting_calibration(settings, choice, report)
    for warning in warnings:
        log.warning("a setting has no effect", reason=warning)
    return replace(open_pipelines(chosen, report, pool.loaded, to_serve=True), warnings=warnings)
