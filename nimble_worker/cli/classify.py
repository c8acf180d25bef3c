from dataclasses import replace
from typing import TYPE_CHECKING

from nimble_worker.cli.asking import check_threshold
from nimble_worker.cli.options import (
    AsJson,
    JobFlags,
    TaskFlags,
    Threshold,
    flag,
    switch,
    with_its_task,
    with_settings,
)

if TYPE_CHECKING:
    from nimble_worker.core.job import Job
    from nimble_worker.core.result import Result
    from nimble_worker.core.settings import Settings


@with_settings()
def classify(
    settings: "Settings",
    given: JobFlags,
    _: TaskFlags,
    threshold: Threshold = None,
    as_json: AsJson = False,
    logits: bool = switch("--logits", "Add each option's raw logit to the JSON."),
    balancer: list[str] | None = flag("HOST:PORT", "Ask the fleet at this Paddler inference address."),
) -> None:
    """Answer questions about a text or images, on this machine or on a fleet."""
    from nimble_worker.cli.inputs import read_job

    check_threshold(threshold)
    # Only the flag: the setting may be there for a gateway or a batch.
    settings = settings.model_copy(update={"balancer": balancer or []})
    if given.job_file is None:
        settings = with_its_task(settings)
    job = read_job(given, settings).with_threshold(threshold)
    job = replace(job, model=settings.task or job.model, logits=job.logits or logits)
    result = _on_a_fleet(settings, job) if balancer else _here(settings, job)
    if as_json or logits:
        print(result.to_json(indent=2))
    else:
        from nimble_worker.cli.table import print_result

        print_result(result, ranked=not job.questions)


def _here(settings: "Settings", job: "Job") -> "Result":
    from nimble_worker.cli.progress import loading_progress
    from nimble_worker.core.blocking import wait_for
    from nimble_worker.store.catalogues import with_one_task
    from nimble_worker.worker.classifier import Classifier

    chosen = (
        with_its_task(settings)
        if settings.task
        else with_one_task(settings.model_copy(update={"task": job.model}))
    )
    with loading_progress() as on_progress:
        classifier = Classifier(**chosen.for_classifier(), on_progress=on_progress)
    with classifier:
        return wait_for(classifier.submit(job))


def _on_a_fleet(settings: "Settings", job: "Job") -> "Result":
    from nimble_worker.batch.scoring import open_scorer, score_in_order
    from nimble_worker.core.errors import NimbleError

    task = settings.model_copy(update={"task": job.model})
    with open_scorer(task, max_wait_seconds=settings.outage_seconds) as fleet:
        ((_, outcome),) = score_in_order(fleet, [(None, job)])
    if isinstance(outcome, NimbleError):
        raise outcome
    return outcome
