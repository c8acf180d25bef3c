"""The seam between what receives jobs and what answers them."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal, Protocol

from nimble_worker.core.job import Job
from nimble_worker.core.result import Fingerprint, Result


@dataclass(frozen=True, slots=True)
class Progress:
    """How far one step of loading a model has come, in bytes. `total` is 0 while unknown."""

    stage: Literal["download", "verify", "build"]
    name: str
    done: int
    total: int


@dataclass(slots=True)
class Trace:
    """One job's way through a scorer, filled in as it goes. Times are `time.monotonic()`'s."""

    submitted_at: float = 0.0
    tokenize_seconds: float | None = None
    tokens: int = 0
    tokens_saved: int = 0
    run_started_at: float | None = None
    run_ended_at: float | None = None


def trace_of(ticket: Future[Result]) -> Trace:
    """Blank if the scorer keeps none."""
    return getattr(ticket, "trace", None) or Trace()


class Scorer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def fingerprint(self) -> Fingerprint: ...

    @property
    def lanes(self) -> int:
        """How many jobs run on the device at once."""

    def submit(self, job: Job, *, max_prompt_tokens: int | None = None) -> Future[Result]:
        """Queue a job without blocking. Cancelling the future drops it if it has not started."""

    def close(self) -> None:
        """Finish the accepted jobs, then free the model."""
