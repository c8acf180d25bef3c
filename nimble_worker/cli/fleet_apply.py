"""The steps of `fleet apply`, told as they happen."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nimble_worker.cli.fleet_text import safe
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.text_files import decode_text, read_text
from nimble_worker.fleet.operations.rollout import RolloutError, WorkerProgress, await_agents
from nimble_worker.fleet.operations.state_file import changes_between, laid_over, read_state
from nimble_worker.fleet.operations.survey import labels, survey
from nimble_worker.paddler.dialect import ProtocolError
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.management import Management


def state_in(file: str) -> tuple[dict[str, Any], str]:
    """The document, and what to call it."""
    source = "standard input" if file == "-" else file
    text = decode_text(sys.stdin.buffer.read(), source) if file == "-" else read_text(Path(file))
    return read_state(text, source), source


async def apply_state(
    endpoint: Endpoint, given: Mapping[str, Any], source: str, *, dry_run: bool, seconds: float
) -> None:
    try:
        async with Management(endpoint) as management:
            await _apply(management, given, source, dry_run, seconds)
    except (RolloutError, ProtocolError) as error:
        raise RolloutError(safe(str(error))) from None


async def _apply(
    management: Management, given: Mapping[str, Any], source: str, dry_run: bool, seconds: float
) -> None:
    current = await management.desired_state()
    state = laid_over(current, given, await management.release(), source)
    changes = changes_between(current, state)
    for change in changes:
        _say(f"- {change.field}: {change.old}")
        _say(f"+ {change.field}: {change.new}")
    if not changes:
        _say("No difference.")
    workers = await survey(management)
    if changes and (chatting := labels([worker for worker in workers if worker.kind == "stock"])):
        problem = f"stock agents serve a model on this balancer ({chatting}), and the change would reach them"
        raise SettingsError(safe(f"{problem}; check the address, or stop them first"))
    if stock := labels([worker for worker in workers if worker.is_stock]):
        _say(f"warning: not waiting for what look like stock agents: {stock}")
    if dry_run:
        _say("Nothing was stored.")
        return
    # Even an unchanged state, as that is how a worker is asked to try a failed model again.
    await management.store(state)
    if not seconds:
        _say("Stored.")
        return
    _say(f"Stored. Waiting up to {seconds:g} seconds for the workers.")
    count = await await_agents(management, state, workers, seconds, _Narrator().show)
    _say(f"All {count} workers are on this state." if count > 1 else "The only worker is on this state.")


class _Narrator:
    """Says only what is new: of a download every tenth, and of a wait for a turn not the seconds."""

    def __init__(self) -> None:
        self._said: dict[str, str] = {}

    def show(self, standings: Sequence[WorkerProgress]) -> None:
        for standing in standings:
            line = f"{standing.label}: {standing.verdict}: {standing.detail}"
            gist = re.sub(r"\d%$|\d+ s$", "", line)
            if self._said.get(standing.label) != gist:
                self._said[standing.label] = gist
                _say(line)


def _say(line: str) -> None:
    print(safe(line), flush=True)
