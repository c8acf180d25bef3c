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
def evaluate(
    settings: "Settings",
    files: LabelledFiles,
    questions: Questions = None,
    target_accuracy: Annotated[
        str, typer.Option(metavar="SHARE", help="How accurate the automated answers must be: 0.95 or 95%.")
    ] = "0.95",
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OTHER",
            help="Compare with a model, a precision, a calibration file, uncalibrated, or SETTING=VALUE. "
            "Repeat it to change several.",
        ),
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="OUT.html", help="Write a page with charts.")] = None,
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
    """Hold answers against your labels, and find the threshold above which to automate."""
    from nimble_worker.cli.quality_tables import print_evaluation, print_json
    from nimble_worker.core.errors import SettingsError
    from nimble_worker.core.text_files import user_path
    from nimble_worker.evaluation import evaluation, page
    from nimble_worker.evaluation.against import both_sides
    from nimble_worker.evaluation.automation import target_from
    from nimble_worker.evaluation.calibrating import cautions
    from nimble_worker.evaluation.outputs import check_output, write_output

    target = target_from(target_accuracy)
    sides = both_sides(settings, against) if against else [settings]
    calibrations = [side.calibration for side in sides if side.calibration and not side.balancer]
    if report:
        report = user_path(report)
        old = check_output(report, "--report", [*files, settings.questions, *calibrations])
        if old and page.MARK not in old:
            raise SettingsError(f"--report: {report} exists, and is not an earlier report; name another file")
    labelled = read_rows(
        settings, files, questions, (text_columns, image_columns, label_columns), format=format,
        encoding=encoding, delimiter=delimiter, sheet=sheet, header_row=header_row, no_quotes=no_quotes,
    )  # fmt: skip
    for calibration in calibrations:
        labelled.notes.extend(cautions(user_path(calibration), labelled))
    if settings.balancer and settings.calibration:
        labelled.notes.append("--calibration was not applied: a fleet answers with its workers' own.")

    # The other side goes first, so that a slip in --against does not cost a whole run.
    *second, first = [run_with(side, labelled, max_wait) for side in reversed(sides)]
    found = evaluation.evaluate(first, target, *second)
    try:
        (print_json if as_json else print_evaluation)(found)
    finally:  # even if standard output has closed
        if report:
            write_output(report, page.render_page(found))
    if any(run.failures for run in (first, *second)):
        raise typer.Exit(SOME_ROWS_FAILED)
