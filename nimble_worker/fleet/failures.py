"""The ways in which one sending of a job can fail."""

from dataclasses import dataclass
from enum import Enum, auto

from nimble_worker.core.errors import NimbleError


class Cause(Enum):
    # No connection, a broken one, or a balancer that is shutting down.
    BALANCER_LOST = auto()
    QUEUE_FULL = auto()
    # No slot came free, or the worker was draining or without a model.
    UNSERVED = auto()
    # A worker had the job, and said nothing for the balancer's whole item timeout.
    WORKER_SILENT = auto()
    # Its connection ended while it had the job, and the balancer lives on.
    WORKER_LOST = auto()
    # The worker has another fingerprint than the pinned one, and did not run the job.
    DECLINED = auto()
    # The job has failed on that worker before, and was not run.
    AVOIDED = auto()
    # A run that held it took far too long, and may have hung the worker.
    OVERDUE = auto()
    # An unusable reply, or a failure on the device that might not repeat.
    FAULT = auto()
    # The worker says that the job would fail again.
    REFUSED = auto()


@dataclass(frozen=True)
class Failure:
    """`error` is what the caller gets if the job is not sent again."""

    cause: Cause
    error: NimbleError
    # The name by which it can be avoided.
    worker: str | None = None
