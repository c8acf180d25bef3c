"""A fleet's status, and how far its workers agree, for people or as JSON."""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from nimble_worker.cli.terminal import clipped, print_json
from nimble_worker.fleet.operations.agreement import Agreement
from nimble_worker.fleet.operations.survey import FleetStatus
from nimble_worker.paddler.management import ManagementError

_WATCH_SECONDS = 2.0
_COLOURS = {"serving": "green", "swapping": "yellow", "loading": "yellow", "draining": "yellow"}


def print_status(status: FleetStatus, as_json: bool) -> None:
    if as_json:
        print_json(status)
    else:
        _console().print(_view(status))


def watch_status(read: Callable[[], FleetStatus], as_json: bool) -> None:
    """Outlives the balancer, whose restart is just what one might be watching."""
    console = _console()
    in_place = console.is_terminal and not as_json
    with Live(console=console, auto_refresh=False) if in_place else nullcontext() as live:
        while True:
            try:
                status = read()
                document: object = status
                view = _view(status)
            except ManagementError as error:
                document, view = error.to_document(), Group(_text(f"error: {error}", "red"))
            view = Group(Text(time.strftime("%H:%M:%S"), "dim"), view)
            if as_json:
                print_json(document, indent=None)
            elif live:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            time.sleep(_WATCH_SECONDS)


def print_agreement(agreement: Agreement, as_json: bool) -> None:
    if as_json:
        print_json(agreement)
    else:
        print(*map(clipped, _agreement_lines(agreement)), sep="\n")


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
            _text(worker.label, "bold"),
            Text(worker.state, _COLOURS.get(worker.state, "red")),
            f"{worker.slots_processing}/{worker.slots_total}",
            _text(worker.model or "-"),
            _text(worker.fingerprint.get("id", "-")[:16], "dim"),
        )
        notes += [_text(f"{worker.label}: {worker.progress}")] if worker.progress else []
        notes += [_text(f"{worker.label}: {issue}", "red") for issue in worker.issues]
    agents = f"{len(status.agents)} agent{'s' * (len(status.agents) != 1)}"
    load = f"{status.slots_processing} of {status.slots_total} slots busy, {status.queued} queued"
    return Group(
        _text(f"Paddler {status.release} at {status.balancer}: {agents}, {load}"),
        _text(f"desired model: {status.desired_model or 'none, so each worker serves its own'}"),
        *([Group(Text(), table)] if status.agents else []),
        *([Group(Text(), _task_table(status))] if status.tasks else []),
        *notes,
        *(_text(f"warning: {warning}", "yellow") for warning in status.warnings),
    )


def _task_table(status: FleetStatus) -> Table:
    table = Table("task", "fingerprint", "workers", box=None, pad_edge=False, header_style="dim")
    for task in status.tasks:
        is_everywhere = len(task.workers) == len(status.agents)
        table.add_row(
            _text(task.name + " (default)" * task.default, "bold"),
            _text(task.fingerprint[:16], "dim"),
            Text("all") if is_everywhere else _text(", ".join(task.workers), "yellow"),
        )
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(clipped(text), style)


def _agreement_lines(agreement: Agreement) -> Iterator[str]:
    for name, task in agreement.tasks.items():
        yield f"{name}:"
        yield from (f"  {line}" for line in (*_group_lines(task), *_unverified_lines(task)))
    yield from () if agreement.tasks else _group_lines(agreement)
    yield from _unverified_lines(agreement)
    yield agreement.summary


def _unverified_lines(agreement: Agreement) -> Iterator[str]:
    return (f"not verified: {label} {why}" for label, why in agreement.unverified.items())


def _group_lines(agreement: Agreement) -> Iterator[str]:
    for group in agreement.groups:
        usual = agreement.groups[0]
        yield f"answer {group.canary}, fingerprint {group.fingerprint.get('id')}: {', '.join(group.workers)}"
        for field in group.differs_in:
            own, other = group.fingerprint.get(field), usual.fingerprint.get(field)
            yield f"  {field}: {own}, where {usual.workers[0]} has {other}"
        if group.differs_in and group.canary == usual.canary:
            yield "  the canary's answer is the same, but that of another job may not be"
        elif not group.differs_in and group is not usual:
            yield f"  the fingerprint is that of {usual.workers[0]}: suspect the hardware or the driver"
