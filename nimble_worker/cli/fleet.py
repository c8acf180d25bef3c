"""`nimble-worker fleet`: look at a balancer's workers, change their model, and compare their answers."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import typer

from nimble_worker.cli.help import Command, Group
from nimble_worker.cli.options import AsJson, EndpointFlags, flag, switch, with_settings

if TYPE_CHECKING:
    from nimble_worker.cli.fleet_apply import StateChanger
    from nimble_worker.core.settings import Settings
    from nimble_worker.paddler.management import Management

T = TypeVar("T")

fleet = typer.Typer(
    cls=Group, no_args_is_help=True, help="Watch, change and verify the workers of a Paddler balancer."
)


@dataclass
class ChangeFlags:
    dry_run: bool = switch("--dry-run", "Check it and show the difference; store nothing.")
    no_local_check: bool = switch(
        "--no-local-check", "Do not read the model here: the workers' copy differs."
    )
    timeout_seconds: int = flag(
        "SECONDS", "How long to wait for the workers; 0 does not wait.", default=1800, min=0, max=10**6
    )

    def changer(self, management: "Management", settings: "Settings") -> "StateChanger":
        from nimble_worker.cli.fleet_apply import StateChanger

        return StateChanger(management, settings, self.dry_run, not self.no_local_check, self.timeout_seconds)


@fleet.command(cls=Command)
@with_settings(EndpointFlags, model=False)
def status(
    settings: "Settings",
    watch: bool = switch("--watch", "Refresh every two seconds, until Ctrl-C."),
    as_json: AsJson = False,
) -> None:
    """Show the agents, with their models, slots and issues, the tasks, and the queue."""
    from nimble_worker.cli.fleet_views import print_status, watch_status
    from nimble_worker.fleet.operations.survey import fleet_status

    if watch:
        with suppress(KeyboardInterrupt):
            watch_status(lambda: _with_management(settings, fleet_status), as_json)
    else:
        print_status(_with_management(settings, fleet_status), as_json)


@fleet.command(cls=Command)
@with_settings(EndpointFlags, model=False)
def apply(
    settings: "Settings",
    change: ChangeFlags,
    file: str | None = typer.Argument(
        None, metavar="FILE", help="A desired state or a part of one, as JSON; - for standard input."
    ),
    model: str | None = flag(
        "MODEL",
        "The folder of a catalogue, task or model, a built-in name, OWNER/NAME@REVISION, "
        "or None for each worker's own.",
        "--model",
    ),
) -> None:
    """Check a model or a desired state, show which tasks change, store it, and wait for the workers."""
    from nimble_worker.cli.fleet_apply import wanted_state

    given, source = wanted_state(file, model)
    _with_management(settings, lambda management: change.changer(management, settings).apply(given, source))


@fleet.command(cls=Command)
@with_settings(EndpointFlags, model=False)
def rollback(settings: "Settings", change: ChangeFlags) -> None:
    """Return to what the workers served before, and verify its fingerprints. Repeat it to go further back."""
    _with_management(settings, lambda management: change.changer(management, settings).roll_back())


@fleet.command(cls=Command)
@with_settings(EndpointFlags, model=False)
def verify(settings: "Settings", as_json: AsJson = False) -> None:
    """Check that all workers give each task the same answer, and name the odd one out."""
    from nimble_worker.cli.fleet_views import print_agreement
    from nimble_worker.fleet.operations.agreement import compare
    from nimble_worker.fleet.operations.survey import survey

    agreement = compare(_with_management(settings, survey))
    print_agreement(agreement, as_json)
    if not agreement.agreed:
        raise typer.Exit(1)


def _with_management(settings: "Settings", action: Callable[["Management"], Awaitable[T]]) -> T:
    """With a new client each time, so that `--watch` picks up a rotated token or certificate."""
    import asyncio

    from nimble_worker.paddler.endpoint import Endpoint
    from nimble_worker.paddler.management import Management

    async def run() -> T:
        async with Management(Endpoint.of(settings)) as management:
            return await action(management)

    return asyncio.run(run())
