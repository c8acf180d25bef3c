"""A batch run: opens its output, and fills it with the rows that it lacks."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path

from nimble_worker.batch.formats import OutputFormat, format_name
from nimble_worker.batch.output import FileOutput, OnExisting, Output, StreamOutput
from nimble_worker.batch.resumed import resumed
from nimble_worker.batch.row_jobs import RowJobs
from nimble_worker.batch.row_results import RowResult
from nimble_worker.batch.scoring import model_of, score_in_order
from nimble_worker.core.errors import QuarantinedError, SettingsError
from nimble_worker.core.logs import log
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Scorer
from nimble_worker.core.text_files import user_path

_STANDARD_OUTPUT = (None, "-", "/dev/stdout")


@contextmanager
def open_output(
    jobs: RowJobs, target: str | Path | None, format: str | None = None, on_existing: OnExisting = None
) -> Iterator[Output]:
    """`target` is a file, a pipe or a device, or None for standard output."""
    path = None if target is None or target in _STANDARD_OUTPUT else user_path(target)
    if path and path.is_dir():
        raise SettingsError(f"--output: {path} is a folder; name a file in it")
    file = path if path and (path.is_file() or not path.exists()) else None
    if file is None and on_existing == "resume":
        raise SettingsError("--resume needs an --output that is a file")
    chosen = OutputFormat(format_name(format, file), jobs, to_file=file is not None)
    with ExitStack() as stack:
        if file:
            # Two names for one file must come to one lock.
            real = Path(os.path.realpath(file)) if file.is_symlink() else file
            yield FileOutput(jobs, chosen, real, on_existing, stack)
        else:
            yield StreamOutput(
                jobs, chosen, stack.enter_context(path.open("wb")) if path else sys.stdout.buffer
            )


def fill(output: Output, scorer: Scorer, on_row: Callable[[], None] = lambda: None) -> None:
    """Refuses a scorer with another fingerprint than that of the rows already there."""
    output.begin(model_of(scorer))
    if output.was_finished:
        return
    if output.earlier:
        scorer = resumed(scorer)
    rows = islice(output.jobs.table.rows(), output.summary.rows, None)
    with closing(score_in_order(scorer, ((row, output.jobs.job(row)) for row in rows))) as outcomes:
        for row, outcome in outcomes:
            output.write(row, outcome)
            on_row()


def retry_errors(output: Output, scorer: Scorer) -> int:
    """On a finished output. Returns how many rows were answered; a stop keeps those so far."""
    if not output.to_retry:
        return 0
    log.info("trying the rows that failed again", rows=len(output.to_retry))
    rows = ((place, row) for place, row in enumerate(output.jobs.table.rows()) if place in output.to_retry)
    jobs = (((place, row.number), output.jobs.job(row)) for place, row in rows)
    results: dict[int, RowResult] = {}
    try:
        with closing(rows), closing(score_in_order(resumed(scorer), jobs)) as outcomes:
            for (place, number), outcome in outcomes:
                if isinstance(outcome, Result | QuarantinedError):
                    results[place] = RowResult.of(number, outcome)
    finally:
        if results:
            output.replace(results)
    return sum(not result.error for result in results.values())
