from dataclasses import replace
from typing import TYPE_CHECKING

from nimble_worker.cli.asking import check_threshold
from nimble_worker.cli.options import AsJson, JobFlags, Threshold, switch, with_settings

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings


@with_settings()
def classify(
    settings: "Settings",
    given: JobFlags,
    threshold: Threshold = None,
    as_json: AsJson = False,
    logits: bool = switch("--logits", "Add each option's raw logit to the JSON."),
) -> None:
    """Answer questions about a text or images, on this machine."""
    from nimble_worker.cli.inputs import read_job

    check_threshold(threshold)
    job = read_job(given, settings).with_threshold(threshold)

    from nimble_worker.cli.progress import loading_progress
    from nimble_worker.cli.table import print_result
    from nimble_worker.core.blocking import wait_for
    from nimble_worker.worker.classifier import Classifier

    with loading_progress() as on_progress:
        classifier = Classifier(**settings.for_classifier(), on_progress=on_progress)
    with classifier:
        result = wait_for(classifier.submit(replace(job, logits=job.logits or logits)))
    if as_json or logits:
        print(result.to_json(indent=2))
    else:
        print_result(result, ranked=not job.questions)
