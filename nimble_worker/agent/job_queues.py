"""Which of a worker's open jobs may go on, and which wait. No I/O and no clock.

Paddler gives any job any free slot. So a worker with several models queues the jobs of a busy one
itself, and offers a further slot for each: the other models' slots then stay free.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

# For each model. Jobs beyond these take the other models' slots, and then queue at the balancer.
_MOST_WAITING, _MOST_WAITING_BYTES = 256, 2**28
_SMOOTHING = 0.2


@dataclass
class _Queue(Generic[T]):
    slots: int = 1
    # With their sizes, and with when they started.
    waiting: dict[T, int] = field(default_factory=dict)
    running: dict[T, float] = field(default_factory=dict)
    seconds_per_job: float = 0.0

    def extra_slots(self, longest_wait: float) -> int:
        in_time = longest_wait / self.seconds_per_job if self.seconds_per_job else math.inf
        share = _MOST_WAITING_BYTES / max(_MOST_WAITING_BYTES, sum(self.waiting.values()))
        return int(min(len(self.waiting) * share, _MOST_WAITING, in_time))


class JobQueues(Generic[T]):
    """A job waits from `arrive` until `due` names it, and again from `route`.

    One that is to run alone waits only for those that are under way, and no other starts until it has left.
    """

    def __init__(self, longest_wait: float) -> None:
        self._longest_wait = longest_wait
        self._unread: dict[T, None] = {}
        self._alone: dict[T, None] = {}
        self._under_way: set[T] = set()
        self._queues: dict[str, _Queue[T]] = {}

    def arrive(self, job: T, *, alone: bool) -> None:
        (self._alone if alone else self._unread)[job] = None

    def route(self, job: T, model: str, slots: int, size: int) -> None:
        """The job has been read, and needs one of this model's `slots`."""
        if job not in self._alone:
            self._under_way.remove(job)
            queue = self._queues.setdefault(model, _Queue())
            queue.slots, queue.waiting[job] = slots, size

    def due(self, now: float) -> list[T]:
        if self._alone:
            due = [] if self._under_way else [next(iter(self._alone))]
        else:
            due, self._unread = list(self._unread), {}
            for queue in self._queues.values():
                while queue.waiting and len(queue.running) < queue.slots:
                    due.append(job := next(iter(queue.waiting)))
                    del queue.waiting[job]
                    queue.running[job] = now
        self._under_way.update(due)
        return due

    def leave(self, job: T, answered_at: float | None = None) -> None:
        self._under_way.discard(job)
        self._unread.pop(job, None)
        self._alone.pop(job, None)
        for queue in self._queues.values():
            queue.waiting.pop(job, None)
            if (started_at := queue.running.pop(job, None)) is not None and answered_at is not None:
                # While jobs wait, all its slots are in use.
                seconds = (answered_at - started_at) / queue.slots
                earlier = queue.seconds_per_job or seconds
                queue.seconds_per_job = earlier + _SMOOTHING * (seconds - earlier)

    @property
    def extra_slots(self) -> int:
        """One for each waiting job that will start within `longest_wait`."""
        return sum(queue.extra_slots(self._longest_wait) for queue in self._queues.values() if queue.waiting)

    @property
    def longest(self) -> tuple[str, int] | None:
        """The model for which most jobs wait, and its slots."""
        model = max(self._queues, key=lambda each: len(self._queues[each].waiting), default=None)
        return (model, self._queues[model].slots) if model and self._queues[model].waiting else None
