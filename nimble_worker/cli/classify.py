from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from nimble_worker.cli.options import AsJson, ImageFiles, JobFile, Questions, Text, with_settings

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings


@with_settings
def classify(
    settings: "Settings",
    text: Text = None,
    question_set: Questions = None,
    image_files: ImageFiles = None,
    job_file: JobFile = None,
    as_json: AsJson = False,
    logits: Annotated[
        bool, typer.Option("--logits", help="Add each option's raw logit to the JSON.")
    ] = False,
) -> None:
    """Answer questions about a text or images, on this machine."""
    from nimble_worker.cli.inputs import read_job

    job = read_job(text, question_set, job_file, image_files)

    from nimble_worker.cli.progress import loading_progress
    from nimble_worker.cli.table import print_result
    from nimble_worker.worker.classifier import Classifier

    with loading_progress() as on_progress:
        classifier = Classifier(**settings.for_classifier(), on_progress=on_progress)
    with classifier:
        answering = classifier.submit(replace(job, logits=job.logits or logits))
        try:
            result = answering.result()
        finally:
            answering.cancel()  # so that Ctrl-C does not wait for the run
    if as_json or logits:
        print(result.to_json(indent=2))
    else:
        print_result(result)
