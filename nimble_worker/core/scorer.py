"""The seam between what receives jobs and what answers them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from nimble_worker.core.job import Job, Question
from nimble_worker.core.result import Fingerprint, Result


@dataclass(frozen=True, slots=True)
class Progress:
    """How far one step of loading a model has come, in bytes. `total` is 0 while unknown."""

    stage: Literal["download", "verify", "build"]
    name: str
    done: int
    total: int


@dataclass(frozen=True)
class ModelInfo:
    """`canary_answer` is a digest, and is known only of a model in this process.

    `questions` are the model's own, if it answers no others. Of a catalogue's tasks, at most one
    `is_default`: it answers the jobs that name none.
    """

    name: str
    fingerprint: Fingerprint
    canary_answer: str = ""
    questions: tuple[Question, ...] = ()
    is_task: bool = False
    is_default: bool = True


@dataclass(frozen=True)
class Health:
    """The models that are known to answer. `obstacle` says why a job sent now would fail.

    `warnings` are for the operator.
    """

    models: Sequence[ModelInfo] = ()
    obstacle: str | None = None
    warnings: tuple[str, ...] = ()


class Scorer(Protocol):
    """It belongs to one event loop, and never blocks it. Its failures are NimbleErrors."""

    @property
    def capacity(self) -> int:
        """How many calls of `score` keep it busy."""

    async def score(self, job: Job) -> Result:
        """Cancelling drops the job, or stops its run. A job with a `pin` gets no other fingerprint."""

    async def health(self) -> Health: ...

    async def close(self) -> None:
        """Finish the accepted jobs, then free what it holds."""


@runtime_checkable
class LocalModels(Protocol):
    """A scorer whose models each have lanes of their own, so that a job need wait only for its model."""

    @property
    def capacities(self) -> Mapping[str, int]:
        """By each model's key, how many calls of `score` keep it busy."""

    @property
    def tasks(self) -> Sequence[str]: ...

    def task_for(self, name: str | None) -> str:
        """The task that a job's `model` leads to. Raises InvalidJobError."""

    def model_of(self, task: str | None) -> str:
        """The key of the model that a job's `model` leads to. Raises InvalidJobError."""
