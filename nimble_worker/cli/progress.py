"""Shows a model's download and build on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from nimble_worker.decisions.scorer import Progress
from nimble_worker.logs import log

_VERBS = {"download": "Downloading", "verify": "Checking", "build": "Building"}
_SMALLEST_SHOWN = 2**24
_LOGGED_STEPS = 4


@contextmanager
def loading_progress() -> Iterator[Callable[[Progress], None]]:
    """Bars on a terminal; elsewhere, a log line for each quarter."""
    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    display = bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    tasks: dict[str, bars.TaskID] = {}
    logged: dict[str, int] = {}

    def show(progress: Progress) -> None:
        if progress.total < _SMALLEST_SHOWN:
            return
        title = f"{_VERBS[progress.stage]} {progress.name}"
        if console.is_terminal:
            if title not in tasks:
                tasks[title] = display.add_task(title, total=progress.total)
                display.start()
            display.update(tasks[title], completed=progress.done)
        elif logged.get(title) != (step := _LOGGED_STEPS * progress.done // progress.total):
            logged[title] = step
            log.info(
                _VERBS[progress.stage].lower(),
                item=progress.name,
                percent=100 * step // _LOGGED_STEPS,
                bytes=progress.total,
            )

    try:
        yield show
    finally:
        if tasks:
            display.stop()


@contextmanager
def phase_progress() -> Iterator[Callable[[str, float], None]]:
    """One bar, for whichever phase is running and the share of it that is done."""
    console = Console(stderr=True)
    columns = (bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TaskProgressColumn())
    # Redrawn seldom, as it shares the cores with what is being measured.
    with bars.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2
    ) as display:
        task = display.add_task("loading", total=1)
        yield lambda phase, share: display.update(task, description=phase, completed=share)
