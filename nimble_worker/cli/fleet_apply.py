"""The steps of `fleet apply`, printed as they happen."""

import re
from collections.abc import Sequence

from nimble_worker.cli.inputs import read_input
from nimble_worker.cli.terminal import clipped
from nimble_worker.core.errors import SettingsError
from nimble_worker.fleet.operations.rollout import RolloutError, WorkerProgress, await_agents
from nimble_worker.fleet.operations.state_file import changes_between, merged_state, read_state
from nimble_worker.fleet.operations.survey import labels, stock_labels, survey
from nimble_worker.paddler.dialect import ProtocolError
from nimble_worker.paddler.management import Management


async def apply_file(management: Management, file: str, *, dry_run: bool, seconds: float) -> None:
    try:
        await _apply(management, file, dry_run, seconds)
    except (RolloutError, ProtocolError) as error:
        raise RolloutError(clipped(str(error))) from None


async def _apply(management: Management, file: str, dry_run: bool, seconds: float) -> None:
    source = "standard input" if file == "-" else file
    given = read_state(read_input(file), source)
    current = await management.desired_state()
    state = merged_state(current, given, await management.release(), source)
    changes = changes_between(current, state)
    for change in changes:
        _print(f"- {change.field}: {change.old}")
        _print(f"+ {change.field}: {change.new}")
    if not changes:
        _print("No difference.")
    workers = await survey(management)
    if changes and (serving := labels(worker for worker in workers if worker.kind == "stock")):
        problem = f"stock agents serve a model on this balancer ({serving}), and the change would reach them"
        raise SettingsError(clipped(f"{problem}; check the address, or stop them first"))
    if stock := stock_labels(workers):
        _print(f"warning: not waiting for what look like stock agents: {stock}")
    if dry_run:
        _print("Nothing was stored.")
        return
    # Even an unchanged state, as that is how a worker is asked to try a failed model again.
    await management.store(state)
    if not seconds:
        _print("Stored.")
        return
    _print(f"Stored. Waiting up to {seconds:g} seconds for the workers.")
    count = await await_agents(management, state, workers, seconds, _ProgressPrinter().show)
    _print(f"All {count} workers are on this state." if count > 1 else "The only worker is on this state.")


class _ProgressPrinter:
    """Prints only what is new. A download counts in tenths, and the seconds of a wait do not count."""

    def __init__(self) -> None:
        self._printed: dict[str, str] = {}

    def show(self, workers: Sequence[WorkerProgress]) -> None:
        for worker in workers:
            line = f"{worker.label}: {worker.state}: {worker.detail}"
            coarse = re.sub(r"\d%$|\d+ s$", "", line)
            if self._printed.get(worker.label) != coarse:
                self._printed[worker.label] = coarse
                _print(line)


def _print(line: str) -> None:
    print(clipped(line), flush=True)
