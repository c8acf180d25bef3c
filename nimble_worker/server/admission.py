"""Which jobs are let in, and in what order they run."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from nimble_worker.core.errors import OverloadedError

# Fewer clients than this giving up is no sign of overload.
_FEW_CLIENTS = 8
# How long the queue stays short, in multiples of the wait that those clients gave up on.
_SHORT_QUEUE_WAITS = 10
# One request takes at most this share of the queue's places, however many jobs it has.
_LARGEST_SHARE = 1 / 8
_TURNS_TIMED = 8


def queue_full(limit: int) -> OverloadedError:
    return OverloadedError(f"the server holds its limit of {limit} jobs; send this one again shortly")


class Admission:
    """A bounded queue, first come first served until a client gives up.

    When the wait outlasts clients' patience, the oldest job is always about to be abandoned:
    the device would start every job and finish none. So after a client has left, the newest job
    goes first, for as long again as that client had waited.

    When more clients leave than are answered, the queue is longer than is of use to them. It is
    then cut to what can be answered in half their wait, so that the rest are told at once. Nor is
    it ever longer than what can be answered within `deadline`.
    """

    def __init__(
        self, capacity: int, max_queue: int, deadline: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._capacity, self._max_queue, self._deadline, self._clock = capacity, max_queue, deadline, clock
        self.admitted = 0
        self._running = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._newest_first_until = self._short_queue_until = clock()
        self._short_queue = self._timely_queue = max_queue
        self._turn_seconds: deque[float] = deque(maxlen=_TURNS_TIMED)
        self._finished = self._abandoned = 0

    @property
    def limit(self) -> int:
        return self._capacity + min(
            self._timely_queue, self._short_queue if self._is_short else self._max_queue
        )

    @property
    def is_full(self) -> bool:
        return self.admitted >= self._capacity and self.admitted >= self.limit

    @contextmanager
    def place(self, jobs: int = 1) -> Iterator[None]:
        """For one client's jobs. To be cancelled here is to have given up."""
        places = max(1, min(jobs, int(self._max_queue * _LARGEST_SHARE)))
        if self.admitted and self.admitted + places > self.limit:
            raise queue_full(self.limit)
        arrived, finished, abandoned = self._clock(), self._finished, self._abandoned
        self.admitted += places
        try:
            yield
        except asyncio.CancelledError:
            self._abandoned += 1
            self._adapt(self._clock() - arrived, self._finished - finished, self._abandoned - abandoned)
            raise
        finally:
            self.admitted -= places
            if not self.admitted:
                self._short_queue_until, self._timely_queue = self._clock(), self._max_queue

    @asynccontextmanager
    async def turn(self, *, is_new: bool = True) -> AsyncIterator[None]:
        """A request's later jobs are not new, and so never go first."""
        called = asyncio.get_running_loop().create_future()
        (self._waiting.appendleft if not is_new and self._is_newest_first else self._waiting.append)(called)
        self._call_next()
        try:
            # Shielded, so that `called` is done only if this job was counted as running.
            await asyncio.shield(called)
            started = self._clock()
            yield
            self._count(self._clock() - started)
        finally:
            if called.done():
                self._running -= 1
            else:
                self._waiting.remove(called)
            self._call_next()

    @property
    def _is_short(self) -> bool:
        return self._clock() < self._short_queue_until

    @property
    def _is_newest_first(self) -> bool:
        """Not in a queue that is short enough: its oldest jobs would wait there until they were given up."""
        is_short_enough = self._is_short and len(self._waiting) <= self._short_queue
        return self._clock() < self._newest_first_until and not is_short_enough

    def _count(self, seconds: float) -> None:
        self._finished += 1
        self._turn_seconds.append(seconds)
        if len(self._turn_seconds) == _TURNS_TIMED:
            # By the quickest, so that a few heavy jobs do not keep light ones out.
            rounds = self._deadline / max(min(self._turn_seconds), 1e-6)
            self._timely_queue = int(min(self._max_queue, max(0, rounds - 1) * self._capacity))

    def _adapt(self, waited: float, finished: int, abandoned: int) -> None:
        """A client has left. The counts are of what happened while it waited."""
        now = self._clock()
        self._newest_first_until = max(self._newest_first_until, now + waited)
        if abandoned > max(finished, _FEW_CLIENTS):
            self._short_queue = min(self._max_queue, finished // 2)
            self._short_queue_until = now + _SHORT_QUEUE_WAITS * waited

    def _call_next(self) -> None:
        while self._waiting and self._running < self._capacity:
            self._running += 1
            (self._waiting.pop() if self._is_newest_first else self._waiting.popleft()).set_result(None)
