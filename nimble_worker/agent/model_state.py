"""Which model is wanted, which is loaded, and what Paddler is told about it.

This half of the agent's state outlives connections. It has no I/O and no clock: `ModelHost`
asks it what to load, and reports back.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nimble_worker.agent.allowed_models import refusal_of
from nimble_worker.agent.timing import Timing
from nimble_worker.agent.turns import SWAPPING
from nimble_worker.core.backoff import backoff
from nimble_worker.core.errors import DownloadError, NimbleError
from nimble_worker.core.job import Job
from nimble_worker.core.scorer import ModelInfo, Progress
from nimble_worker.paddler.desired_state import DesiredState
from nimble_worker.paddler.metadata import metadata_of
from nimble_worker.paddler.model_choice import ModelChoice, Refusal, choose, issues_of_failure
from nimble_worker.paddler.outgoing import Application, Issue, SlotIssue, Status
from nimble_worker.paddler.parameters import CommonParameters

_MOST_FAULTS = 3


@dataclass(frozen=True)
class ServingModel:
    """A model, or a catalogue's tasks, past the canary."""

    choice: ModelChoice
    slots: int
    tasks: Sequence[ModelInfo]
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class _Failure:
    issues: tuple[Issue, ...]
    count: int
    kind: type[NimbleError]


class ModelState:
    def __init__(
        self, configured: ModelChoice, slots: int | None, timing: Timing, allowed: Sequence[str] = ()
    ) -> None:
        self._configured = configured
        self._timing = timing
        self._allowed = allowed
        self._desired_slots = slots or 0
        # Nothing loads before the first desired state, which may well ask for another model.
        self._wanted: ModelChoice | None = None
        # A state's parameters wait for its model: they might not suit the one that still serves.
        self._parameters = self._wanted_parameters = CommonParameters()
        self._failure: _Failure | None = None
        self._load_at = math.inf
        # The last model that served. It is reloaded after a fault, or if its successor fails.
        self._proven: ModelChoice | None = None
        self._reload_at = math.inf
        self._faults, self._last_fault_at = 0, -math.inf
        # A task's folder is read again for each state that is stored. These count the states: all,
        # those before the present attempt, and those before the attempt that now serves.
        self._stores = self._stores_tried = self._stores_loaded = 0
        self._has_turn = False
        self._is_leaving = False
        self.loaded: ServingModel | None = None
        self.refusal: Refusal | None = None
        self.fault: str | None = None
        self.has_given_up = False
        # Shown in the status: the load's progress, and the wait for a turn to swap.
        self.progress: Progress | None = None
        self.turn_label: str | None = None

    def desire(self, state: DesiredState[CommonParameters], *, is_greeting: bool = False) -> None:
        """`is_greeting` marks a connection's first state, which no operator has just stored."""
        if is_greeting and _is_blank(state) and (self._wanted or self.refusal):
            # The balancer has restarted and forgotten. Its defaults are nobody's wish.
            return
        choice = choose(state.model)
        if isinstance(choice, ModelChoice) and choice != self._configured:
            choice = refusal_of(choice, self._allowed) or choice
        if isinstance(choice, Refusal):
            self.refusal = choice
            return
        choice = choice or self._configured
        self._stores += not is_greeting
        if choice != self._wanted:
            self._failure = None
        # Storing the same state again is the operator's way to ask for another try.
        self.refusal, self._wanted, self._load_at = None, choice, -math.inf
        self._wanted_parameters = state.inference_parameters
        if self._is_applied:
            self._parameters = self._wanted_parameters

    def leave(self) -> None:
        """A worker that is draining keeps the model that it has."""
        self._is_leaving = True

    def with_limits(self, job: Job) -> Job:
        side = self._parameters.image_resize_to_fit
        if job.images:
            job = replace(job, max_image_side=min(side, job.max_image_side or side))
        # As in llama.cpp, a context size of 0 means the model's own.
        return replace(job, max_prompt_tokens=self._parameters.context_size or None)

    def wants(self, choice: ModelChoice) -> bool:
        return choice == self._target

    @property
    def next_load_at(self) -> float:
        """When `due_load` will next have something to say, if nothing else happens first."""
        if self._target is None:
            return math.inf
        return self._reload_at if self._is_reloading else self._load_at

    def due_load(self, now: float) -> ModelChoice | None:
        return self._target if now >= self.next_load_at else None

    def failure_to_retry(self, choice: ModelChoice) -> type[NimbleError] | None:
        """What went wrong last time, if a try now is the worker's own idea and not an operator's."""
        is_retry = choice == self._wanted and math.isfinite(self._load_at)
        return self._failure.kind if self._failure and is_retry else None

    def begin_attempt(self) -> None:
        self._stores_tried = self._stores

    def turn_taken(self) -> None:
        """Withdraw the slots, and hold other agents' swaps back, until a model serves again."""
        self._has_turn, self.turn_label = True, None

    def unloaded(self) -> None:
        self.loaded = None

    def load_succeeded(self, model: ServingModel) -> bool:
        """False if the model is no longer wanted, and must be freed."""
        if not self.wants(model.choice):
            self.end_attempt()
            return False
        self.loaded, self._proven, self._desired_slots = model, model.choice, model.slots
        self.fault, self._reload_at, self._stores_loaded = None, math.inf, self._stores_tried
        if self._is_applied:
            self._failure, self._parameters = None, self._wanted_parameters
        self.end_attempt()
        return True

    def load_failed(self, choice: ModelChoice, error: NimbleError, now: float) -> None:
        if self.loaded is None and choice == self._proven:
            self.broke_down(f"{choice} could not be loaded again: {error}", now)
        elif choice == self._wanted:
            count = self._failure.count + 1 if self._failure else 1
            delay = backoff(count, self._timing.first_retry, self._timing.longest_load_retry)
            # A try that costs the old model its place is not repeated on a mere hope.
            may_pass = isinstance(error, DownloadError) if self._has_turn else error.retryable
            self._load_at = now + delay if may_pass else math.inf
            self._failure = _Failure(issues_of_failure(choice, error), count, type(error))
            if self.loaded is None and self._proven:
                self._reload_at = min(self._reload_at, now)
        self.end_attempt()

    def broke_down(self, reason: str, now: float) -> None:
        """The model that served is unsound. It is reloaded, unless that has been tried too often."""
        timing = self._timing
        self._faults = self._faults + 1 if now - self._last_fault_at < timing.fault_memory else 1
        self.loaded, self.fault, self._last_fault_at = None, reason, now
        self._reload_at = now + backoff(self._faults, timing.first_retry, timing.longest_load_retry)
        if self._faults >= _MOST_FAULTS:
            self.give_up(f"{reason}; that makes {self._faults} faults")

    def give_up(self, reason: str) -> None:
        """Only a new process can help."""
        self.loaded, self.has_given_up = None, True
        self.fault = f"{self.fault}; {reason}" if self.fault and self.fault not in reason else reason

    @property
    def obstacle(self) -> str | None:
        """Why a job should not wait for a model; `None` if there is one, or one is on its way."""
        if self.fault or self._proven:
            return self.fault
        if self.refusal:
            return self.refusal.reason
        if self._failure:
            return "this worker could not load its model; its issues in Paddler say why"
        return None

    def metadata(self) -> Mapping[str, str]:
        loaded = self.loaded
        return metadata_of(
            self._configured, loaded.tasks if loaded else (), loaded.warnings if loaded else ()
        )

    def status(self) -> Status:
        loaded, progress, problem = self.loaded, self.progress, self.refusal or self._failure
        issues = problem.issues if problem else ()
        return Status(
            desired_slots_total=self._desired_slots,
            download_current=progress.done if progress else 0,
            download_filename=self._label(),
            download_total=progress.total if progress else 0,
            issues=(*issues, SlotIssue(error=self.fault)) if self.fault else issues,
            model_path=str(loaded.choice) if loaded else None,
            slots_total=loaded.slots if loaded and not self._has_turn else 0,
            state_application_status=self._application(),
        )

    @property
    def _is_applied(self) -> bool:
        if self.loaded is None or self.loaded.choice != self._wanted:
            return False
        return self._stores_loaded == self._stores or not self.loaded.tasks[0].is_task

    @property
    def _is_reloading(self) -> bool:
        return self._reload_at < math.inf

    @property
    def _target(self) -> ModelChoice | None:
        if self.has_given_up or self._is_applied or (self._is_leaving and (self.loaded or self.fault)):
            return None
        if self._is_reloading:
            return self._proven
        # A worker that starts into a refused state has nothing to go on serving.
        return None if self.refusal and not self._proven else self._wanted

    def end_attempt(self) -> None:
        self.progress = self.turn_label = None
        if self.loaded:
            self._has_turn = False

    def _application(self) -> Application:
        if self._is_reloading and not self.has_given_up:
            return "AttemptedAndRetrying"
        if self.refusal or self.has_given_up or (self._failure and self._load_at == math.inf):
            return "AttemptedAndNotAppliable"
        if self._failure:
            return "AttemptedAndRetrying"
        return "Applied" if self._is_applied else "Fresh"

    def _label(self) -> str | None:
        """Paddler has one progress bar, so everything on the way to a model borrows it."""
        step = None
        if progress := self.progress:
            step = progress.name if progress.stage == "download" else f"{progress.name} ({progress.stage})"
        if self._has_turn:
            return SWAPPING + ("finishing its jobs" if self.loaded else step or "loading")
        return self.turn_label or step


def _is_blank(state: DesiredState[CommonParameters]) -> bool:
    parameters = state.inference_parameters
    return state.model == "None" and parameters.model_dump() == type(parameters)().model_dump()
