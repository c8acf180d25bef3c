"""What `eval` and `calibrate` share: reading the rows, and a run with its progress."""

from typing import TYPE_CHECKING

from nimble_worker.cli.options import LabelledFileFlags

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings
    from nimble_worker.evaluation.runs import Labelled, Run


def read_rows(settings: "Settings", dataset: LabelledFileFlags) -> "Labelled":
    from nimble_worker.core.question_sets import load_questions
    from nimble_worker.evaluation.reading import DatasetOptions, read_labelled

    options = DatasetOptions(
        questions=load_questions(settings.questions) if settings.questions else (),
        replace_questions=dataset.questions is not None,
        text_columns=dataset.text_columns or (),
        image_columns=dataset.image_columns or (),
        label_columns=dataset.label_columns or (),
        options=dataset.read_options(),
    )
    return read_labelled(dataset.files, options)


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
