"""`nimble-worker fleet`: look at a balancer's workers, change their model, and compare their answers."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nimble_worker.cli.endpoint_options import (
    BearerTokenFile,
    ManagementAddr,
    TlsCaFile,
    TlsCertFile,
    TlsKeyFile,
)
from nimble_worker.cli.options import AsJson

if TYPE_CHECKING:
    from nimble_worker.paddler.endpoint import Endpoint

Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A TOML file of settings. Flags and NIMBLE_ variables outrank it."),
]

fleet = typer.Typer(no_args_is_help=True, help="Watch, change and verify the workers of a Paddler balancer.")


@fleet.command()
def status(
    context: typer.Context,
    management_addr: ManagementAddr = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Look again every two seconds, until Ctrl-C.")
    ] = False,
    as_json: AsJson = False,
    config: Config = None,
    tls_ca_file: TlsCaFile = None,
    tls_cert_file: TlsCertFile = None,
    tls_key_file: TlsKeyFile = None,
    bearer_token_file: BearerTokenFile = None,
) -> None:
    """Show the agents, with their models, slots and issues, and the queue."""
    import asyncio
    from contextlib import suppress

    from nimble_worker.cli.fleet_status import print_status, watch_status

    if watch:
        with suppress(KeyboardInterrupt):
            asyncio.run(watch_status(_endpoint(context), as_json))
    else:
        asyncio.run(print_status(_endpoint(context), as_json))


@fleet.command()
def apply(
    context: typer.Context,
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A desired state or a part of one, as JSON; - for standard input."
        ),
    ],
    management_addr: ManagementAddr = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it and show the difference; store nothing.")
    ] = False,
    timeout_seconds: Annotated[
        int,
        typer.Option(
            metavar="SECONDS", min=0, max=10**6, help="How long to wait for the workers; 0 does not wait."
        ),
    ] = 1800,
    config: Config = None,
    tls_ca_file: TlsCaFile = None,
    tls_cert_file: TlsCertFile = None,
    tls_key_file: TlsKeyFile = None,
    bearer_token_file: BearerTokenFile = None,
) -> None:
    """Check a desired state, show the difference, store it, and wait for the workers."""
    import asyncio

    from nimble_worker.cli.fleet_apply import apply_state, state_in

    asyncio.run(apply_state(_endpoint(context), *state_in(file), dry_run=dry_run, seconds=timeout_seconds))


@fleet.command()
def verify(
    context: typer.Context,
    management_addr: ManagementAddr = None,
    as_json: AsJson = False,
    config: Config = None,
    tls_ca_file: TlsCaFile = None,
    tls_cert_file: TlsCertFile = None,
    tls_key_file: TlsKeyFile = None,
    bearer_token_file: BearerTokenFile = None,
) -> None:
    """Check that all workers give the same answer to the canary, and name the odd one out."""
    import asyncio

    from nimble_worker.cli.fleet_verify import print_agreement

    if not asyncio.run(print_agreement(_endpoint(context), as_json)):
        raise typer.Exit(1)


def _endpoint(context: typer.Context) -> "Endpoint":
    """Not by way of `with_settings`, whose flags for a model would mean nothing here."""
    from nimble_worker.cli.logs import configure_logging
    from nimble_worker.core.settings import Settings, load_settings
    from nimble_worker.paddler.endpoint import Endpoint

    configure_logging("info")
    flags = {key: value for key, value in context.params.items() if key in Settings.model_fields}
    config = context.params["config"]
    return Endpoint.of(load_settings(flags, Path(config) if config else None))
