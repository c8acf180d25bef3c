"""`nimble-worker fleet`: look at a balancer's workers, change their model, and compare their answers."""

from typing import TYPE_CHECKING

import typer

from nimble_worker.cli.options import AsJson, EndpointFlags, flag, switch, with_settings

if TYPE_CHECKING:
    from nimble_worker.core.settings import Settings

fleet = typer.Typer(no_args_is_help=True, help="Watch, change and verify the workers of a Paddler balancer.")


@fleet.command()
@with_settings(EndpointFlags, model=False)
def status(
    settings: "Settings",
    watch: bool = switch("--watch", "Look again every two seconds, until Ctrl-C."),
    as_json: AsJson = False,
) -> None:
    """Show the agents, with their models, slots and issues, and the queue."""
    import asyncio
    from contextlib import suppress

    from nimble_worker.cli.fleet_status import print_status, watch_status
    from nimble_worker.paddler.endpoint import Endpoint

    if watch:
        with suppress(KeyboardInterrupt):
            asyncio.run(watch_status(Endpoint.of(settings), as_json))
    else:
        asyncio.run(print_status(Endpoint.of(settings), as_json))


@fleet.command()
@with_settings(EndpointFlags, model=False)
def apply(
    settings: "Settings",
    file: str = typer.Argument(
        metavar="FILE", help="A desired state or a part of one, as JSON; - for standard input."
    ),
    dry_run: bool = switch("--dry-run", "Check it and show the difference; store nothing."),
    timeout_seconds: int = flag(
        "SECONDS", "How long to wait for the workers; 0 does not wait.", default=1800, min=0, max=10**6
    ),
) -> None:
    """Check a desired state, show the difference, store it, and wait for the workers."""
    import asyncio

    from nimble_worker.cli.fleet_apply import apply_state, state_in
    from nimble_worker.paddler.endpoint import Endpoint

    asyncio.run(apply_state(Endpoint.of(settings), *state_in(file), dry_run=dry_run, seconds=timeout_seconds))


@fleet.command()
@with_settings(EndpointFlags, model=False)
def verify(settings: "Settings", as_json: AsJson = False) -> None:
    """Check that all workers give the same answer to the canary, and name the odd one out."""
    import asyncio

    from nimble_worker.cli.fleet_verify import print_agreement
    from nimble_worker.paddler.endpoint import Endpoint

    if not asyncio.run(print_agreement(Endpoint.of(settings), as_json)):
        raise typer.Exit(1)
