"""What `eval` and `calibrate` share: reading the rows, and a run with its progress."""

from dataclasses import replace
from typing import TYPE_CHECKING

from nimble_worker.cli.asking import local_questions
from nimble_worker.cli.options import LabelledFileFlags

if TYPE_CHECKING:
    from nimble_worker.core.job import Question
    from nimble_worker.core.settings import Settings
    from nimble_worker.evaluation.reading import DatasetOptions
    from nimble_worker.evaluation.runs import Labelled, Run


def read_rows(settings: "Settings", dataset: LabelledFileFlags, max_wait: float | None) -> "Labelled":
    from nimble_worker.evaluation.reading import read_labelled

    options = dataset_options(dataset, _questions(settings, max_wait))
    labelled = read_labelled(dataset.files, replace(options, are_the_models=not settings.questions))
    if settings.model and not settings.balancer:
        from nimble_worker.evaluation.calibrating import overlap
        from nimble_worker.store.task_folder import task_folder

        if folder := task_folder(settings):
            texts = {
                *folder.task.head_texts,
                *(() if settings.calibration else folder.task.calibration_texts),
            }
            labelled.notes += overlap(settings.model, texts, labelled)
    return labelled


def dataset_options(dataset: LabelledFileFlags, questions: tuple["Question", ...]) -> "DatasetOptions":
    from nimble_worker.evaluation.reading import DatasetOptions

    return DatasetOptions(
        questions=questions,
        replace_questions=dataset.questions is not None,
        text_columns=dataset.text_columns or (),
        image_columns=dataset.image_columns or (),
        label_columns=dataset.label_columns or (),
        tags_columns=dataset.tags_columns or (),
        options=dataset.read_options(),
    )


def _questions(settings: "Settings", max_wait: float | None) -> tuple["Question", ...]:
    """Those named, or else the model's own. They are needed before any label can be read."""
    from nimble_worker.batch.scoring import model_of, open_scorer
    from nimble_worker.core.question_sets import load_questions

    if settings.questions:
        return load_questions(settings.questions)
    if not settings.balancer:
        return local_questions(settings)
    with open_scorer(settings, max_wait_seconds=max_wait) as fleet:
        return model_of(fleet).questions


def run_with(settings: "Settings", labelled: "Labelled", max_wait: float | None) -> "Run":
    from contextlib import ExitStack

    from nimble_worker.batch.scoring import open_scorer
    from nimble_worker.cli.progress import loading_progress, row_progress
    from nimble_worker.evaluation.runs import run_rows

    with ExitStack() as stack:
        with loading_progress() as on_progress:
            scorer = stack.enter_context(open_scorer(settings, on_progress, max_wait_seconds=max_wait))
        with row_progress(len(labelled.rows)) as on_row:
            return run_rows(labelled, scorer, on_row)
