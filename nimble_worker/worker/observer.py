"""What a worker shows of itself to whoever counts."""

from collections.abc import Sequence
from typing import Literal

from nimble_worker.core.job import Job
from nimble_worker.core.scorer import ModelInfo
from nimble_worker.worker.ticket import Ticket

Event = Literal["reconnected", "canary_passed", "canary_failed", "run_hung", "load_succeeded", "load_failed"]


class Observer:
    """Called on the event loop. This one ignores everything."""

    def now_serving(self, models: Sequence[ModelInfo]) -> None:
        """A model, or a catalogue's tasks, in place of all before."""

    def job_submitted(self, job: Job, ticket: Ticket, lanes: int) -> None:
        """A client's job, not a canary, went to a model that has so many lanes."""

    def job_ended(self, outcome: str, seconds: float) -> None:
        """Once for every job, whether it reached a model or not."""

    def happened(self, event: Event) -> None:
        pass
