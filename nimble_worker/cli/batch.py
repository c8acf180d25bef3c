"""`nimble-worker batch`: classify every row of a file."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

import typer

from nimble_worker.cli.asking import check_threshold, local_questions, questions_needed
from nimble_worker.cli.options import (
    FileFlags,
    FleetFlags,
    Questions,
    TaskFlags,
    Threshold,
    flag,
    switch,
    with_settings,
)
from nimble_worker.core.errors import FingerprintMismatchError, NimbleError, SettingsError

if TYPE_CHECKING:
    from nimble_worker.batch.output import OnExisting, Output
    from nimble_worker.core.settings import Settings

SOME_ROWS_FAILED, INTERRUPTED = 3, 130


@with_settings(TaskFlags)
def batch(
    settings: "Settings",
    file: FileFlags,
    fleet: FleetFlags,
    source: str = typer.Argument(
        metavar="INPUT",
        help="CSV, TSV, Excel, Parquet, JSON, JSON Lines, lines of text, or - for standard input.",
    ),
    questions: Questions = None,
    threshold: Threshold = None,
    target: str | None = flag(
        "FILE", ".jsonl, .csv, .tsv, .xlsx or .parquet. Default: standard output.", "--output", "-o"
    ),
    output_format: str | None = flag("FORMAT", "One of those. Default: the output's ending, or jsonl."),
    resume: bool = switch("--resume", "Continue the output, if it exists, and try its failed rows again."),
    overwrite: bool = switch("--overwrite", "Replace the output, if it exists."),
    logits: bool = switch("--logits", "Add each option's raw logit to JSON Lines."),
) -> None:
    """Answer questions about every row of a file, on this machine or on a fleet."""
    from nimble_worker.batch.row_jobs import RowJobs
    from nimble_worker.batch.run import open_output
    from nimble_worker.batch.table import open_table
    from nimble_worker.cli.batch_summary import print_summary
    from nimble_worker.core.question_sets import load_questions

    check_threshold(threshold)
    if not (settings.questions or settings.balancer or local_questions(settings)):
        raise questions_needed()
    if resume and overwrite:
        raise SettingsError("give --resume or --overwrite, not both")
    question_set = load_questions(settings.questions) if settings.questions else ()
    texts, images = file.text_columns or [], file.image_columns or []
    with open_table(source, file.read_options(), [*texts, *images]) as table:
        jobs = RowJobs(table, question_set, texts, images, logits=logits, threshold=threshold)
        on_existing: OnExisting = "resume" if resume else "overwrite" if overwrite else None
        with open_output(jobs, target, output_format, on_existing) as output:
            try:
                footer = _run(settings, output, fleet.max_wait)
            except (KeyboardInterrupt, NimbleError) as stop:
                if output.can_resume:
                    done = f"{output.summary.rows:,} of {table.total:,} rows"
                    print(f"stopped with {done} kept; --resume goes on from there", file=sys.stderr)
                if isinstance(stop, KeyboardInterrupt):
                    raise typer.Exit(INTERRUPTED) from None
                raise
    print_summary(output.summary, table.blank, table.above_header, ranked=not question_set)
    print(footer, file=sys.stderr)
    if output.summary.errors:
        raise typer.Exit(SOME_ROWS_FAILED)


def _with_earlier_precision(settings: "Settings", precision: str) -> "Settings":
    """For a resumed run, `auto` is the precision of the rows that are there."""
    from nimble_worker.core.settings import PRECISIONS

    if settings.balancer or settings.precision != "auto" or precision not in PRECISIONS:
        return settings
    from nimble_worker.store.resolve import finished_folder

    return settings if finished_folder(settings) else settings.model_copy(update={"precision": precision})


def _run(settings: "Settings", output: "Output", max_wait: float | None) -> str:
    """Returns the summary's last line."""
    import gc
    import time

    from nimble_worker.batch.run import fill, retry_errors
    from nimble_worker.batch.scoring import model_of, open_scorer
    from nimble_worker.batch.sidecar import START_AGAIN
    from nimble_worker.cli.progress import loading_progress, row_progress
    from nimble_worker.cli.terminal import printable

    finished = "the output is complete already; nothing was done"
    if output.was_finished and settings.balancer and not output.to_retry:
        return finished
    pin, kept = output.earlier.fingerprint.id if output.earlier else None, output.summary.rows
    if output.earlier:
        settings = _with_earlier_precision(settings, output.earlier.fingerprint.precision)
    with ExitStack() as stack:
        try:
            with loading_progress() as on_progress:
                opening = open_scorer(settings, on_progress, fingerprint=pin, max_wait_seconds=max_wait)
                scorer = stack.enter_context(opening)
        except FingerprintMismatchError as error:
            raise SettingsError(
                f"cannot resume: the fleet's model has changed ({error}); {START_AGAIN}"
            ) from error
        model, started = model_of(scorer), time.perf_counter()
        if not (output.jobs.questions or model.questions):
            raise questions_needed()
        # Each full collection would otherwise walk all that the imports and the model hold.
        gc.freeze()
        stack.callback(gc.unfreeze)
        with row_progress(output.jobs.table.total, kept, shown=not output.is_terminal) as advance:
            fill(output, scorer, advance)
        rate = (output.summary.rows - kept) / (time.perf_counter() - started)
        output.finish()
        failed, answered = len(output.to_retry), retry_errors(output, scorer)
    retried = f"{answered:,} of the {failed:,} rows that were tried again now have answers"
    if output.was_finished:
        return retried if failed else finished
    resumed = f", after {kept:,} from an earlier run" if kept else ""
    speed = f"{rate:,.{2 if rate < 10 else 1}f} rows a second"
    return (
        f"{printable(model.name)}, fingerprint {model.fingerprint.id}, {speed}{resumed}"
        + f"; {retried}" * bool(failed)
    )
