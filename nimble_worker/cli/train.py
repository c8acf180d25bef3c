from pathlib import Path
from typing import TYPE_CHECKING

import typer

from nimble_worker.cli.batch import SOME_ROWS_FAILED
from nimble_worker.cli.evaluate import REPORT, TARGET_ACCURACY, checked_report
from nimble_worker.cli.options import AsJson, TrainingFileFlags, flag, switch, with_settings

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings


@with_settings()
def train(
    settings: "Settings",
    files: TrainingFileFlags,
    output: Path = flag("DIR", "The folder to write, for --model.", "--output", "-o", default=...),
    overwrite: bool = switch("--overwrite", "Replace the task in that folder."),
    target_accuracy: str = TARGET_ACCURACY,
    report: Path | None = REPORT,
    as_json: AsJson = False,
) -> None:
    """Learn from your own labels. --model is the encoder: multilingual, or dinov2-small for images."""
    from contextlib import closing
    from functools import partial

    from nimble_worker.batch.files import write_output
    from nimble_worker.cli.labelled_runs import dataset_options
    from nimble_worker.cli.progress import loading_progress, phase_progress, row_progress
    from nimble_worker.cli.quality_tables import print_json, print_training
    from nimble_worker.core.question_sets import load_questions
    from nimble_worker.core.text_files import user_path
    from nimble_worker.evaluation.automation import target_from
    from nimble_worker.evaluation.calibrating import remembered_texts
    from nimble_worker.evaluation.page import render_page
    from nimble_worker.tasks.folder import Task, check_destination, write_task
    from nimble_worker.training.encoder import Encoder
    from nimble_worker.training.reading import open_dataset
    from nimble_worker.training.run import embed_examples, fit_and_grade, labelling_of

    target, folder = target_from(target_accuracy), user_path(output)
    check_destination(folder, overwrite)
    report = checked_report(report, [*files.files, settings.questions])
    given = load_questions(settings.questions) if settings.questions else ()
    with open_dataset(files.files, dataset_options(files, given)) as dataset:
        labelling = labelling_of(dataset, given)
        with loading_progress() as on_progress:
            encoder = Encoder(settings, on_progress, of_images=dataset.has_images)
        with closing(encoder):
            model = encoder.as_stored(folder)
            with row_progress(len(dataset.examples)) as on_row:
                embeddings = embed_examples(dataset, encoder, on_row)
            if len(dataset.examples) < len(labelling.labels):
                labelling = labelling_of(dataset, given)
            with phase_progress() as on_step:
                name, on_share = folder.resolve().name, partial(on_step, "fitting")
                head, training = fit_and_grade(
                    name, dataset, labelling, encoder, embeddings, target, on_share
                )
    check_destination(folder, overwrite)  # another run may have finished meanwhile
    texts = remembered_texts(example.source for example in dataset.examples)
    write_task(folder, Task(model, head.questions, head, texts))
    if report:
        write_output(report, render_page(training))
    if as_json:
        print_json(training)
    else:
        print_training(training, output)
    if training.failures:
        raise typer.Exit(SOME_ROWS_FAILED)
