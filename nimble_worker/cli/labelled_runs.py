"""What `eval` and `calibrate` share: their flags, reading the rows, and a run with its progress."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings
    from nimble_worker.evaluation.runs import Labelled, Run

LabelledFiles = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE",
        help="JSON Lines of jobs with labels, or any file that batch reads, with label columns.",
    ),
]
LabelColumns = Annotated[
    list[str] | None,
    typer.Option(
        "--label-column",
        metavar="QUESTION=COLUMN",
        help="Where a question's labels are. Repeatable. Default: the column of its name.",
        rich_help_panel="Reading the file",
    ),
]


def read_rows(
    settings: "Settings",
    files: list[str],
    questions: str | None,
    columns: tuple[list[str] | None, list[str] | None, list[str] | None],
    **options: Any,
) -> "Labelled":
    """`columns` are those of the text, the images and the labels."""
    from nimble_worker.batch.table import ReadOptions
    from nimble_worker.core.question_sets import load_questions
    from nimble_worker.evaluation.reading import DatasetOptions, read_labelled

    texts, images, labels = (given or () for given in columns)
    found = load_questions(settings.questions) if settings.questions else ()
    reading = DatasetOptions(found, questions is not None, texts, images, labels, ReadOptions(**options))
    return read_labelled(files, reading)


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
