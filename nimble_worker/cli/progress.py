"""Shows on standard error how far a download, a build or a run has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from nimble_worker.core.logs import log
from nimble_worker.core.scorer import Progress

_VERBS = {"download": "Downloading", "verify": "Checking", "build": "Building"}
_SMALLEST_SHOWN = 2**24
_LOGGED_STEPS = 4
_LOGGED_SECONDS = 30


@contextmanager
def loading_progress() -> Iterator[Callable[[Progress], None]]:
    """Bars on a terminal; elsewhere, a log line for each quarter."""
    title_column = bars.TextColumn("{task.description}", markup=False)
    amounts = bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
    display = _display(title_column, bars.BarColumn(), *amounts)
    tasks: dict[str, bars.TaskID] = {}
    logged: dict[str, int] = {}

    def show(progress: Progress) -> None:
        if progress.total < _SMALLEST_SHOWN:
            return
        verb = _VERBS[progress.stage]
        title = f"{verb} {progress.name}"
        if not display.disable:
            if title not in tasks:
                tasks[title] = display.add_task(title, total=progress.total)
                display.start()
            display.update(tasks[title], completed=progress.done)
        elif logged.get(title) != (step := _LOGGED_STEPS * progress.done // progress.total):
            logged[title] = step
            percent = 100 * step // _LOGGED_STEPS
            log.info(verb.lower(), item=progress.name, percent=percent, bytes=progress.total)

    try:
        yield show
    finally:
        if tasks:
            display.stop()


@contextmanager
def phase_progress() -> Iterator[Callable[[str, float], None]]:
    """One bar, for whichever phase is running and the share of it that is done."""
    columns = (bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TaskProgressColumn())
    # Redrawn seldom, as it shares the cores with what is being measured.
    with _display(*columns, refresh_per_second=2) as display:
        task = display.add_task("loading", total=1)
        yield lambda phase, share: display.update(task, description=phase, completed=share)


class _RowRate(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        rate = task.speed
        return Text(
            "" if rate is None else f"{rate:,.{0 if rate >= 100 else 1}f} rows/s", "progress.data.speed"
        )


@contextmanager
def row_progress(total: int, done: int = 0, *, shown: bool = True) -> Iterator[Callable[[], None]]:
    """Call what it yields after each row. A bar on a terminal; elsewhere, a log line now and then."""
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), _RowRate(), bars.TimeRemainingColumn())
    display = _display(*columns, redirect_stdout=False, refresh_per_second=2)
    if shown and not display.disable:
        with display:
            task = display.add_task("", total=total, completed=done)
            yield lambda: display.advance(task)
        return
    first, started = done, time.monotonic()
    logged_at = started

    def advance() -> None:
        nonlocal done, logged_at
        done += 1
        if (now := time.monotonic()) - logged_at >= _LOGGED_SECONDS:
            logged_at, rate = now, (done - first) / (now - started)
            left = round((total - done) / rate)
            log.info("scoring", rows=done, of=total, rows_per_second=round(rate, 1), seconds_left=left)

    yield advance


def _display(*columns: bars.ProgressColumn, **options: Any) -> bars.Progress:
    """Disabled unless standard error is a terminal."""
    console = Console(stderr=True)
    return bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, **options
    )
