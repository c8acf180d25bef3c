"""`nimble-worker doctor`: could a worker run here, and if not, what repairs it?"""

from typing import TYPE_CHECKING

import typer

from nimble_worker.cli.options import AsJson, EndpointFlags, with_settings
from nimble_worker.cli.terminal import clipped, print_json

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings
    from nimble_worker.doctor.findings import Finding

_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "fault": "red"}


@with_settings(EndpointFlags)
def doctor(settings: "Settings", as_json: AsJson = False) -> None:
    """Check that a worker with these settings could run here, and say how to repair each fault."""
    from nimble_worker.doctor.checks import run_checks

    findings = []
    for finding in run_checks(settings):
        findings.append(finding)
        if not as_json:
            _print(finding)
    faults = sum(finding.status == "fault" for finding in findings)
    if as_json:
        print_json({"faults": faults, "findings": findings})
    else:
        print(f"\n{faults or 'No'} fault{'s' * (faults != 1)}.")
    if faults:
        raise typer.Exit(1)


def _print(finding: "Finding") -> None:
    status = typer.style(f"{finding.status:<8}", fg=_COLOURS[finding.status])
    typer.echo(f"{status} {finding.check:<9} {clipped(finding.detail)}")
    if finding.repair:
        typer.echo(f"{'':<18} repair: {clipped(finding.repair)}")
