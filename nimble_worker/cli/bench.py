import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from nimble_worker.cli.options import (
    AsJson,
    Questions,
    TaskFlags,
    flag,
    panel,
    switch,
    with_its_task,
    with_settings,
)
from nimble_worker.cli.terminal import print_json
from nimble_worker.core.errors import SettingsError

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings

_sizing = panel("Sizing a fleet")


@with_settings()
def bench(
    settings: "Settings",
    _: TaskFlags,
    question_set: Questions = None,
    words: int = flag(None, "The length of each job's text.", default=50, min=1, max=10**6),
    shape: str | None = flag("P+QxB", "Token ids instead of text, such as 592+5x24."),
    random_weights: bool = switch("--random-weights", "The model's real shapes, with no download."),
    url: str | None = flag(None, "Measure this /v1/systemone server. Its key: TYPESAFE_API_KEY."),
    clients: int | None = flag(
        None, "Jobs in flight at saturation. Default: 2 a lane, or 8.", min=1, max=1024
    ),
    seconds: float = flag(None, "The least length of each phase.", default=10, min=0.01, max=86_400),
    jobs: int = flag(None, "The least number of jobs in each phase.", default=20, min=1),
    jobs_per_day: int | None = _sizing(None, "Say how many machines this load needs.", min=1),
    p95_ms: float | None = _sizing(None, "The latency to keep.", min=0.001, max=1e9),
    peak_factor: float = _sizing(None, "The peak rate over the mean.", default=3, min=1, max=1e6),
    as_json: AsJson = False,
) -> None:
    """Measure latency, throughput and memory, on this machine or of a server."""
    from nimble_worker.bench.loads import Loads
    from nimble_worker.bench.local import LocalSubject, workload_for
    from nimble_worker.bench.remote import RemoteSubject
    from nimble_worker.bench.report import measure_local, measure_remote
    from nimble_worker.bench.statistics import Demand
    from nimble_worker.bench.workload import TRIAGE_SHAPE, TextWorkload, TokenWorkload
    from nimble_worker.cli.bench_table import print_report
    from nimble_worker.cli.progress import loading_progress, phase_progress
    from nimble_worker.core.question_sets import load_questions

    if (jobs_per_day is None) != (p95_ms is None):
        raise SettingsError("--jobs-per-day and --p95-ms go together")
    if (shape or random_weights) and (url or question_set):
        raise SettingsError(
            "--shape and --random-weights use token ids, so go with neither --url nor --questions"
        )
    demand = Demand(jobs_per_day, p95_ms, peak_factor) if jobs_per_day and p95_ms else None
    text = TextWorkload(load_questions(question_set or "triage"), words)
    if url:
        server = RemoteSubject(url, text, settings.task or settings.model, os.environ.get("TYPESAFE_API_KEY"))
        if not question_set and server.has_own_questions():
            server.workload = TextWorkload((), words)
        with phase_progress() as on_step:
            report = measure_remote(
                server, str(server.workload), Loads(seconds, jobs, on_step, clients or 8), demand
            )
    else:
        settings = with_its_task(settings)
        workload = (
            TokenWorkload.parse(shape or TRIAGE_SHAPE)
            if shape or random_weights
            else workload_for(settings, text, is_default=not question_set)
        )
        subject = LocalSubject(settings, workload)
        with ExitStack() as stack:
            with loading_progress() as on_progress:
                built = stack.enter_context(subject.built(on_progress, random_weights=random_weights))
            loads = Loads(seconds, jobs, stack.enter_context(phase_progress()), clients or 2 * settings.lanes)
            report = measure_local(subject, built, str(workload), loads, demand)
    (print_json if as_json else print_report)(report)
