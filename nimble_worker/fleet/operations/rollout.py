"""Store a desired state, and follow the agents until each is on it or has failed."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nimble_worker.core.errors import NimbleError
from nimble_worker.fleet.operations.survey import Worker, survey, wanted_model
from nimble_worker.paddler.management import Management, ManagementError

_POLL_SECONDS = 0.5
# Twice an agent's longest delay between attempts to reconnect.
_ABSENCE_SECONDS = 30.0
_GIVEN_UP = ("AttemptedAndNotAppliable", "Stuck")


class RolloutError(NimbleError):
    code = "rollout_failed"


@dataclass(frozen=True)
class WorkerProgress:
    label: str
    state: Literal["ready", "waiting", "failed"]
    detail: str


class Rollout:
    """Checks surveys against the wanted model. No socket and no clock.

    With no `model`, each worker must serve its own. `replaced` is the one that the last state named.
    """

    def __init__(self, model: str | None, before: Sequence[Worker], replaced: str | None = None) -> None:
        self._model, self._replaced = model, replaced
        # One that the new model kills must not count as a success by vanishing.
        self._expected = _names([worker for worker in before if worker.state != "draining"])
        self._missing_since = math.inf

    def progress(self, workers: Sequence[Worker], now: float) -> list[WorkerProgress]:
        progress = [self._progress_of(worker) for worker in workers if not worker.is_stock]
        present = _names(workers)
        # By count, since a replacement may come under another name.
        if present.total() >= self._expected.total():
            self._missing_since = math.inf
            return progress or [WorkerProgress("fleet", "waiting", "no worker is connected")]
        self._missing_since = min(self._missing_since, now)
        is_overdue = now - self._missing_since >= _ABSENCE_SECONDS
        return progress + [
            WorkerProgress(name, "failed", "left and has not come back; read its log")
            if is_overdue
            else WorkerProgress(name, "waiting", "left")
            for name in self._expected - present
        ]

    def _progress_of(self, worker: Worker) -> WorkerProgress:
        wanted = self._model or worker.configured
        if worker.state == "serving" and wanted in (None, worker.model):
            if wanted is None and worker.model == self._replaced:
                detail = (
                    f"still serves {worker.model}; its release returns to its own --model only if restarted"
                )
                return WorkerProgress(worker.label, "failed", detail)
            return WorkerProgress(worker.label, "ready", f"serves {worker.model}")
        facts = [worker.state, *worker.issues]
        if worker.slots_total and worker.kind != "silent":
            facts[0] = f"still serves {worker.model}"
        if worker.kind != "silent" and worker.state_application_status in _GIVEN_UP:
            reasons = facts if worker.slots_total else worker.issues
            return WorkerProgress(worker.label, "failed", "; ".join(reasons))
        if worker.progress:
            facts.append(worker.progress)
        return WorkerProgress(worker.label, "waiting", "; ".join(facts))


async def await_agents(
    management: Management,
    state: Mapping[str, Any],
    before: Sequence[Worker],
    seconds: float,
    show: Callable[[Sequence[WorkerProgress]], None],
    replaced: Mapping[str, Any],
) -> list[Worker]:
    """The workers, once all are on `state`, which has just taken the place of `replaced`.

    Raises RolloutError if one fails, or after `seconds`.
    """
    rollout, clock = Rollout(_model_in(state), before, _model_in(replaced)), asyncio.get_running_loop().time
    workers: list[Worker] = []
    progress = [WorkerProgress("balancer", "waiting", "has not passed the state on")]
    # A status can predate the state. A survey's question travels behind the state on the agent's
    # socket, so only a status read after that agent has answered one is fresh.
    answered: set[str] = set()
    try:
        async with asyncio.timeout(seconds):
            while True:
                try:
                    if await _has_been_sent(management, state):
                        workers = await survey(management)
                        answering = {worker.id for worker in workers if worker.kind != "silent"}
                        if answered >= answering:
                            show(progress := rollout.progress(workers, clock()))
                        answered |= answering
                except ManagementError as error:
                    show(progress := [WorkerProgress("balancer", "waiting", error.problem)])
                if all(each.state != "waiting" for each in progress):
                    break
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise _unfinished(f"after {seconds:g} seconds not every worker is on it", progress) from None
    if any(each.state == "failed" for each in progress):
        raise _unfinished("not every worker could apply it", progress)
    return [worker for worker in workers if not worker.is_stock]


def _model_in(state: Mapping[str, Any]) -> str | None:
    return str(wanted) if (wanted := wanted_model(state)) else None


async def _has_been_sent(management: Management, state: Mapping[str, Any]) -> bool:
    # Compared as the balancer holds it, with its floats rounded.
    stored = await management.desired_state()
    if stored.get("model") != state["model"]:
        raise RolloutError(
            "the balancer now wants another model: it restarted, or someone else stored a state"
        )
    sent = await management.state_sent_to_agents()
    return sent is None or all(sent.get(key) == stored.get(key) for key in ("model", "inference_parameters"))


def _unfinished(why: str, progress: Sequence[WorkerProgress]) -> RolloutError:
    behind = ", ".join(each.label for each in progress if each.state != "ready")
    return RolloutError(f"the state is stored, but {why}. Not ready: {behind}")


def _names(workers: Sequence[Worker]) -> Counter[str]:
    """Ids change with every connection."""
    return Counter(worker.name or "an unnamed worker" for worker in workers if not worker.is_stock)
