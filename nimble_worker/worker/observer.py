"""What an agent shows of itself to whoever watches it."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal

from nimble_worker.core.job import Job
from nimble_worker.core.result import Fingerprint, Result

Event = Literal["reconnected", "canary_passed", "canary_failed", "run_hung", "load_succeeded", "load_failed"]


@dataclass(frozen=True)
class Health:
    """`fault` says why the worker is unsound. Loading, draining or having no balancer is no fault."""

    fault: str | None = None
    connected: bool = False
    slots_offered: int = 0
    slots_busy: int = 0
    model: str | None = None
    fingerprint: Fingerprint | None = None

    @property
    def is_ready(self) -> bool:
        return self.fault is None and self.connected and self.slots_offered > 0


class Observer:
    """Called on the agent's event loop. This one ignores everything."""

    def job_submitted(self, job: Job, ticket: Future[Result], lanes: int) -> None:
        """A client's job, not a canary, went to a scorer that has so many lanes."""

    def job_ended(self, outcome: str, seconds: float) -> None:
        """Once for every job, whether it reached a scorer or not."""

    def happened(self, event: Event) -> None:
        pass
