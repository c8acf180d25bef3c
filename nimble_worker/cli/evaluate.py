from pathlib import Path
from typing import TYPE_CHECKING

import typer

from nimble_worker.cli.batch import SOME_ROWS_FAILED
from nimble_worker.cli.labelled_runs import read_rows, run_with
from nimble_worker.cli.options import AsJson, FleetFlags, LabelledFileFlags, TaskFlags, flag, with_settings

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings

TARGET_ACCURACY = flag("SHARE", "How accurate the automated answers must be: 0.95 or 95%.", default="0.95")
REPORT = flag("OUT.html", "Write a page with charts.")


@with_settings(TaskFlags)
def evaluate(
    settings: "Settings",
    dataset: LabelledFileFlags,
    fleet: FleetFlags,
    target_accuracy: str = TARGET_ACCURACY,
    against: list[str] | None = flag(
        "OTHER",
        "Compare with a model, a precision, a calibration file, uncalibrated, or SETTING=VALUE. "
        "Repeat it to change several.",
    ),
    report: Path | None = REPORT,
    as_json: AsJson = False,
) -> None:
    """Compare answers with your labels, and find the threshold above which to automate."""
    from nimble_worker.batch.files import write_output
    from nimble_worker.cli.quality_tables import print_evaluation, print_json
    from nimble_worker.core.text_files import user_path
    from nimble_worker.evaluation import evaluation, page
    from nimble_worker.evaluation.against import both_sides
    from nimble_worker.evaluation.automation import target_from
    from nimble_worker.evaluation.calibrating import cautions

    target = target_from(target_accuracy)
    sides = both_sides(settings, against) if against else [settings]
    calibrations = [side.calibration for side in sides if side.calibration and not side.balancer]
    report = checked_report(report, [*dataset.files, settings.questions, *calibrations])
    labelled = read_rows(settings, dataset, fleet.max_wait)
    for calibration in calibrations:
        labelled.notes.extend(cautions(user_path(calibration), labelled))
    if settings.balancer and settings.calibration:
        labelled.notes.append("--calibration was not applied: a fleet answers with its workers' own.")

    # The other side goes first, so that a typo in --against does not cost a whole run.
    *second, first = [run_with(side, labelled, fleet.max_wait) for side in reversed(sides)]
    found = evaluation.evaluate(first, target, *second)
    try:
        (print_json if as_json else print_evaluation)(found)
    finally:  # even if standard output has closed
        if report:
            write_output(report, page.render_page(found))
    if any(run.failures for run in (first, *second)):
        raise typer.Exit(SOME_ROWS_FAILED)


def checked_report(report: Path | None, inputs: list[str | None]) -> Path | None:
    from nimble_worker.batch.files import check_output
    from nimble_worker.core.errors import SettingsError
    from nimble_worker.core.text_files import user_path
    from nimble_worker.evaluation.page import MARK

    if report and (old := check_output(report := user_path(report), "--report", inputs)) and MARK not in old:
        raise SettingsError(f"--report: {report} exists, and is not an earlier report; name another file")
    return report
