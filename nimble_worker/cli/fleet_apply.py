"""The steps of `fleet apply` and `fleet rollback`, printed as they happen."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nimble_worker.cli.inputs import read_input
from nimble_worker.cli.terminal import clipped
from nimble_worker.core.errors import ModelError, SettingsError
from nimble_worker.core.settings import ModelSettings
from nimble_worker.fleet.operations.history import History, Revision, State, with_record, without_record
from nimble_worker.fleet.operations.outcome import (
    check_able,
    check_agreement,
    check_forecast,
    check_restorable,
    check_restored,
    expected_lines,
    leaving_lines,
    outcome_lines,
)
from nimble_worker.fleet.operations.rollout import RolloutError, WorkerProgress, await_agents
from nimble_worker.fleet.operations.state_file import (
    changes_between,
    merged_state,
    model_reference,
    read_state,
)
from nimble_worker.fleet.operations.survey import Worker, labels, stock_labels, survey, wanted_model
from nimble_worker.fleet.operations.task_changes import Tasks
from nimble_worker.paddler.dialect import ProtocolError
from nimble_worker.paddler.management import Management
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.store.cards import find_card


def wanted_state(file: str | None, model: str | None) -> tuple[State, str]:
    """The fields to change, and what to call their source."""
    if file is None and model is None:
        raise SettingsError("give a --model, or a FILE with a desired state")
    source = "--model" if file is None else "standard input" if file == "-" else file
    if file and os.path.isdir(file):  # noqa: PTH112 (Path's own raises on a long name)
        raise SettingsError(f"{file} is a folder; put --model before it")
    given = {} if file is None else without_record(read_state(read_input(file), source))
    if model is None:
        return given, source
    if card := find_card(model):
        model = card.home.repository if card.claims_repository else card.name
    elif model != "None" and (os.path.isdir(model) or model.startswith(".")):  # noqa: PTH112
        # Links stay as they are, since the workers follow their own.
        model = os.path.abspath(model)  # noqa: PTH100
    return given | {"model": "None" if model == "None" else model_reference(model)}, source


@dataclass(frozen=True)
class StateChanger:
    management: Management
    settings: ModelSettings
    dry_run: bool
    checks_here: bool
    seconds: float

    async def apply(self, given: State, source: str) -> None:
        with _clipped_errors():
            history, before = History.of(await self.management.desired_state()), await survey(self.management)
            state = await self._announced(history, before, given, source)
            check_able(before, expected := self._forecast(state))
            _print(*expected_lines(before, expected))
            if history.is_unreadable:
                _print("warning: the record for `fleet rollback` cannot be read, and starts again")
            if not (revisions := history.up_to(before)):
                _print("warning: the workers serve no one state now, so `fleet rollback` cannot undo this")
            try:
                if after := await self._stored(history, before, state, revisions):
                    check_agreement(after)
                    check_forecast(after, expected)
                    _print(f"{_all(after)} on this state.")
            except RolloutError:
                _print("`fleet rollback` returns to what the workers served before.")
                raise

    async def roll_back(self) -> None:
        with _clipped_errors():
            history, before = History.of(await self.management.desired_state()), await survey(self.management)
            target = (revisions := history.back(before))[-1]
            state = await self._announced(history, before, target.state, "the earlier state")
            check_restorable(target, expected := self._forecast(state))
            _print(*expected_lines(before, target.served[0] if target.served else expected))
            if not target.served:
                _print("warning: that state's fingerprints are not on record, so they cannot be verified")
            if after := await self._stored(history, before, state, revisions):
                _print(*(warnings := check_restored(target, after)))
                is_exact = bool(target.served) and not warnings
                _print(f"{_all(after)} back on the earlier state{', with its fingerprints' * is_exact}.")

    async def _announced(
        self, history: History, workers: Sequence[Worker], given: State, source: str
    ) -> State:
        state = merged_state(history.state, given, await self.management.release(), source)
        changes = changes_between(history.state, state)
        for change in changes:
            _print(f"- {change.field}: {change.old}", f"+ {change.field}: {change.new}")
        if not changes:
            _print("No difference in the desired state.")
        if changes and (serving := labels(worker for worker in workers if worker.kind == "stock")):
            problem = (
                f"stock agents serve a model on this balancer ({serving}), and the change would reach them"
            )
            raise SettingsError(f"{problem}; check the address, or stop them first")
        if stock := stock_labels(workers):
            _print(f"warning: not waiting for what look like stock agents: {stock}")
        if state["model"] == "None":
            _print(*leaving_lines(workers))
        return state

    def _forecast(self, state: State) -> Tasks:
        if not (self.checks_here and isinstance(choice := wanted_model(state), ModelChoice)):
            return {}
        from nimble_worker.fleet.operations.forecast import forecast_of

        try:
            forecast = forecast_of(choice, self.settings)
        except (ModelError, SettingsError, OSError) as error:
            remedy = "Nothing was stored; if the workers have another copy, give --no-local-check"
            raise SettingsError(f"{error}. {remedy}") from None
        _print(*(f"not checked: {what}" for what in forecast.unchecked))
        return forecast.tasks

    async def _stored(
        self, history: History, before: Sequence[Worker], state: State, revisions: Sequence[Revision]
    ) -> list[Worker]:
        """The workers once all are on `state`; none if they are not waited for."""
        if self.dry_run:
            _print("Nothing was stored.")
            return []
        # Even an unchanged state, as that is how a worker is asked to read its model again.
        is_stocks = any(worker.kind == "stock" for worker in before)
        await self.management.store(state if is_stocks else with_record(state, revisions))
        if not self.seconds:
            _print("Stored.")
            return []
        _print(f"Stored. Waiting up to {self.seconds:g} seconds for the workers.")
        show = _ProgressPrinter().show
        after = await await_agents(self.management, state, before, self.seconds, show, history.state)
        _print(*outcome_lines(before, after))
        return after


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


@contextmanager
def _clipped_errors() -> Iterator[None]:
    """They quote the balancer and its agents."""
    try:
        yield
    except (RolloutError, ProtocolError) as error:
        raise RolloutError(clipped(str(error))) from None
    except SettingsError as error:
        raise SettingsError("\n".join(map(clipped, str(error).split("\n")))) from None


def _all(workers: Sequence[Worker]) -> str:
    return f"All {len(workers)} workers are" if len(workers) > 1 else "The only worker is"


def _print(*lines: str) -> None:
    for line in lines:
        print(clipped(line), flush=True)
