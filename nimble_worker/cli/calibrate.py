from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nimble_worker.cli import bulk_options as flags
from nimble_worker.cli.batch import SOME_ROWS_FAILED
from nimble_worker.cli.labelled_runs import LabelColumns, LabelledFiles, read_rows, run_with
from nimble_worker.cli.options import AsJson, Questions, with_settings

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings


@with_settings
def calibrate(
    settings: "Settings",
    files: LabelledFiles,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The file for --calibration.")
    ],
    questions: Questions = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")] = False,
    as_json: AsJson = False,
    text_columns: flags.TextColumns = None,
    image_columns: flags.ImageColumns = None,
    label_columns: LabelColumns = None,
    format: flags.Format = None,
    encoding: flags.Encoding = None,
    delimiter: flags.Delimiter = None,
    sheet: flags.Sheet = None,
    header_row: flags.HeaderRow = None,
    no_quotes: flags.NoQuotes = False,
    balancer: flags.Balancer = None,
    management_addr: flags.ManagementAddr = None,
    max_in_flight: flags.MaxInFlight = None,
    max_wait: flags.MaxWait = None,
) -> None:
    """Fit probabilities to your labels, and show the change on rows that the fit did not see."""
    from nimble_worker.cli.quality_tables import print_calibration, print_json
    from nimble_worker.core.calibration import Calibration
    from nimble_worker.core.errors import SettingsError
    from nimble_worker.core.text_files import user_path
    from nimble_worker.evaluation import calibrating
    from nimble_worker.evaluation.outputs import check_output, write_output
    from nimble_worker.store.calibration_file import calibration_json
    from nimble_worker.store.resolve import origin_of

    output = user_path(output)
    if check_output(output, "--output", [*files, settings.questions]) and not overwrite:
        raise SettingsError(f"--output: {output} exists; --overwrite replaces it")
    labelled = read_rows(
        settings, files, questions, (text_columns, image_columns, label_columns), format=format,
        encoding=encoding, delimiter=delimiter, sheet=sheet, header_row=header_row, no_quotes=no_quotes,
    )  # fmt: skip
    calibrating.check_enough(labelled)

    origin = None if settings.balancer else origin_of(settings)
    # The workers' own settings may name the very file that is about to be written.
    changes: dict[str, str | None] = {"calibration": None}
    if settings.calibration and not settings.balancer and user_path(settings.calibration).is_file():
        from nimble_worker.worker.preparation import precision_of

        # Fitting again must not move those workers to another precision.
        changes["precision"] = precision_of(settings)
    run = run_with(settings.model_copy(update=changes), labelled, max_wait)
    calibration, report = calibrating.calibrate(run)
    texts = calibrating.remembered_texts(run)
    # On a fleet the fit is held against the workers' calibration, which an empty file would undo.
    if not (report.gain or settings.balancer):
        calibration, texts, report.temperatures = Calibration(), [], {}
    write_output(output, calibration_json(calibration, run.model, run.fingerprint, texts, origin))
    if as_json:
        print_json(report)
    else:
        print_calibration(report, output)
    if run.failures:
        raise typer.Exit(SOME_ROWS_FAILED)
