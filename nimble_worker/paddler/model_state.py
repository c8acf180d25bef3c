"""Which model is wanted, which is loaded, and what Paddler is told about it.

This half of the agent's state outlives connections. It has no I/O and no clock: `ModelHost`
asks it what to load, and reports back.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nimble_worker.decisions.errors import NimbleError
from nimble_worker.decisions.scorer import Progress
from nimble_worker.paddler.desired_state import DesiredState
from nimble_worker.paddler.model_choice import ModelChoice, Refusal, choose, issues_of_failure
from nimble_worker.paddler.outgoing import Application, Issue, Status
from nimble_worker.paddler.parameters import CommonParameters
from nimble_worker.paddler.timing import Timing, backoff


@dataclass(frozen=True)
class LoadedModel:
    """A model that has answered its test job."""

    choice: ModelChoice
    slots: int
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class _Failure:
    issues: tuple[Issue, ...]
    count: int


class ModelState:
    def __init__(self, configured: ModelChoice, slots: int | None, timing: Timing) -> None:
        self._timing = timing
        self._desired_slots = slots or 0
        # What model "None" stands for: the last model that worked, or else the configured one.
        self._standing = configured
        # Nothing loads before the first desired state, which may well ask for another model.
        self._wanted: ModelChoice | None = None
        self._failure: _Failure | None = None
        self._load_at = math.inf
        self.refusal: Refusal | None = None
        self.loaded: LoadedModel | None = None
        self.progress: Progress | None = None
        self.max_prompt_tokens: int | None = None

    def desire(self, state: DesiredState[CommonParameters]) -> None:
        # As in llama.cpp, a context size of 0 means the model's own.
        self.max_prompt_tokens = state.inference_parameters.context_size or None
        choice = choose(state.model)
        if isinstance(choice, Refusal):
            self.refusal = choice
            return
        if choice is None:
            # A restarted balancer forgets its state: that must not undo a swap under way.
            under_way = None if self._failure else self._wanted
            choice = under_way or self._standing
        if choice != self._wanted:
            self._failure = None
        # Storing the same state again is the operator's way to ask for another try.
        self.refusal, self._wanted, self._load_at = None, choice, -math.inf

    def wants(self, choice: ModelChoice) -> bool:
        return self.refusal is None and choice == self._wanted

    @property
    def is_serving(self) -> bool:
        return self.loaded is not None and self.wants(self.loaded.choice)

    @property
    def next_load_at(self) -> float:
        """When `due_load` will next have something to say, if no desired state comes first."""
        return math.inf if self.refusal or self.is_serving else self._load_at

    def due_load(self, now: float) -> ModelChoice | None:
        return self._wanted if now >= self.next_load_at else None

    def load_started(self) -> None:
        """The old model leaves first: two large ones rarely fit on one device."""
        self.loaded = None

    def load_succeeded(self, model: LoadedModel) -> None:
        self.loaded, self.progress, self._desired_slots = model, None, model.slots
        if model.choice == self._wanted:
            self._standing, self._failure = model.choice, None

    def load_abandoned(self) -> None:
        self.progress = None

    def load_failed(self, choice: ModelChoice, error: NimbleError, now: float) -> None:
        self.progress = None
        if choice != self._wanted:
            return
        count = self._failure.count + 1 if self._failure else 1
        delay = backoff(count, self._timing.first_retry, self._timing.longest_load_retry)
        self._load_at = now + delay if error.retryable else math.inf
        self._failure = _Failure(issues_of_failure(choice, error), count)

    @property
    def obstacle(self) -> str | None:
        """Why a job should not wait for a model; `None` if there is one, or one is on its way."""
        if self.refusal:
            return self.refusal.reason
        if self._failure:
            return "this worker could not load its model; its issues in Paddler say why"
        return None

    def status(self) -> Status:
        issues: tuple[Issue, ...] = ()
        application: Application = "Applied" if self.is_serving else "Fresh"
        if self.refusal:
            issues, application = self.refusal.issues, "AttemptedAndNotAppliable"
        elif self._failure:
            gave_up = self._load_at == math.inf
            issues = self._failure.issues
            application = "AttemptedAndNotAppliable" if gave_up else "AttemptedAndRetrying"
        loaded, progress = self.loaded, self.progress
        return Status(
            desired_slots_total=self._desired_slots,
            download_current=progress.done if progress else 0,
            download_filename=_label(progress) if progress else None,
            download_total=progress.total if progress else 0,
            issues=issues,
            model_path=str(loaded.choice) if loaded else None,
            slots_total=loaded.slots if loaded and self.is_serving else 0,
            state_application_status=application,
        )


def _label(progress: Progress) -> str:
    """Paddler has one progress bar, so the stages after the download borrow it."""
    return progress.name if progress.stage == "download" else f"{progress.name} ({progress.stage})"
