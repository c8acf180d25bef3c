from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from nimble_worker.cli.batch import SOME_ROWS_FAILED
from nimble_worker.cli.labelled_runs import read_rows, run_with
from nimble_worker.cli.options import (
    AsJson,
    FleetFlags,
    LabelledFileFlags,
    TaskFlags,
    flag,
    switch,
    with_settings,
)
from nimble_worker.cli.pack import task_of

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings


@with_settings(TaskFlags)
def calibrate(
    settings: "Settings",
    dataset: LabelledFileFlags,
    fleet: FleetFlags,
    output: Path = flag(
        "FILE|DIR",
        "The file for --calibration. For a task, a new task's folder, unless it ends in .json.",
        "--output",
        "-o",
        default=...,
    ),
    overwrite: bool = switch("--overwrite", "Replace an existing output."),
    as_json: AsJson = False,
) -> None:
    """Fit probabilities to your labels, and show the change on rows that the fit did not see."""
    from nimble_worker.batch.files import check_output, write_output
    from nimble_worker.cli.quality_tables import print_calibration, print_json
    from nimble_worker.core.calibration import Calibration
    from nimble_worker.core.errors import SettingsError
    from nimble_worker.core.text_files import user_path
    from nimble_worker.evaluation import calibrating
    from nimble_worker.store.calibration_file import calibration_json
    from nimble_worker.store.resolve import origin_of
    from nimble_worker.store.task_folder import task_folder
    from nimble_worker.tasks.folder import check_destination, write_task

    output = user_path(output)
    is_task = not settings.balancer and output.suffix.lower() != ".json" and bool(task_folder(settings))
    if is_task:
        check_destination(output, overwrite)
    elif check_output(output, "--output", [*dataset.files, settings.questions]) and not overwrite:
        raise SettingsError(f"--output: {output} exists; --overwrite replaces it")
    labelled = read_rows(settings, dataset, fleet.max_wait)
    calibrating.check_enough(labelled)

    origin = None if settings.balancer else origin_of(settings)
    # The workers' own settings may name the very file that is about to be written.
    changes: dict[str, str | None] = {"calibration": None}
    if settings.calibration and not settings.balancer and user_path(settings.calibration).is_file():
        from nimble_worker.worker.preparation import precision_of

        # Fitting again must not move those workers to another precision.
        changes["precision"] = precision_of(settings)
    run = run_with(settings.model_copy(update=changes), labelled, fleet.max_wait)
    calibration, report = calibrating.calibrate(run)
    texts = calibrating.remembered_texts(answer.source for answer in run.answers)
    # On a fleet the fit is compared with the workers' calibration, which an empty file would undo.
    if not (report.gain or settings.balancer):
        calibration, texts, report.temperatures = Calibration(), [], {}
    if is_task:
        task = task_of(settings.model_copy(update={**changes, "questions": None}), None, output)
        # With no gain over the task's own calibration, it keeps that.
        write_task(
            output, replace(task, calibration=calibration, calibration_texts=texts) if report.gain else task
        )
    else:
        write_output(output, calibration_json(calibration, run.model, run.fingerprint, texts, origin))
    if as_json:
        print_json(report)
    else:
        print_calibration(report, output, is_task=is_task)
    if run.failures:
        raise typer.Exit(SOME_ROWS_FAILED)
