"""A fleet's status, as a table or as JSON, once or again and again."""

import asyncio
import json
import time
from contextlib import nullcontext
from dataclasses import asdict

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from nimble_worker.cli.fleet_text import safe
from nimble_worker.fleet.operations.survey import FleetStatus, fleet_status
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.management import Management, ManagementError

_WATCH_SECONDS = 2.0
_COLOURS = {"serving": "green", "swapping": "yellow", "loading": "yellow", "draining": "yellow"}


async def print_status(endpoint: Endpoint, as_json: bool) -> None:
    async with Management(endpoint) as management:
        status = await fleet_status(management)
    if as_json:
        print(json.dumps(asdict(status), indent=2))
    else:
        _console().print(_view(status))


async def watch_status(endpoint: Endpoint, as_json: bool) -> None:
    """Outlives the balancer, whose restart is just what one might be watching."""
    console = _console()
    in_place = console.is_terminal and not as_json
    with Live(console=console, auto_refresh=False) if in_place else nullcontext() as live:
        while True:
            try:
                # A new client each time, so that a rotated token or certificate is picked up.
                async with Management(endpoint) as management:
                    status = await fleet_status(management)
                document, view = asdict(status), _view(status)
            except ManagementError as error:
                document, view = error.to_document(), Group(Text(safe(f"error: {error}"), "red"))
            view = Group(Text(time.strftime("%H:%M:%S"), "dim"), view)
            if as_json:
                print(json.dumps(document), flush=True)
            elif live:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            await asyncio.sleep(_WATCH_SECONDS)


def _console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        # One line for each agent, for grep.
        console.width = 10_000
    return console


def _view(status: FleetStatus) -> Group:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("agent", "state", "slots", "model", "fingerprint"):
        table.add_column(heading, overflow="fold", no_wrap=heading in ("slots", "fingerprint"))
    notes = []
    for worker in status.agents:
        table.add_row(
            Text(safe(worker.label), "bold"),
            Text(worker.state, _COLOURS.get(worker.state, "red")),
            f"{worker.slots_processing}/{worker.slots_total}",
            Text(safe(worker.model or "-")),
            Text(safe(worker.fingerprint.get("id", "-")[:16]), "dim"),
        )
        notes += [Text(safe(f"{worker.label}: {worker.progress}"))] if worker.progress else []
        notes += [Text(safe(f"{worker.label}: {issue}"), "red") for issue in worker.issues]
    agents = f"{len(status.agents)} agent{'s' * (len(status.agents) != 1)}"
    load = f"{status.slots_processing} of {status.slots_total} slots busy, {status.queued} queued"
    return Group(
        Text(safe(f"Paddler {status.release} at {status.balancer}: {agents}, {load}")),
        Text(safe(f"desired model: {status.desired_model or 'none, so each worker keeps its own'}")),
        *([Group(Text(), table)] if status.agents else []),
        *notes,
        *(Text(safe(f"warning: {warning}"), "yellow") for warning in status.warnings),
    )
