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
# A scorer that takes more jobs than this at once keeps them in a queue of its own, which is cut too.
_FEW_TURNS = 8
# One request takes at most this share of the queue's places, however many jobs it has.
_LARGEST_SHARE = 1 / 8
_TURNS_TIMED = 8


def queue_full(limit: int) -> OverloadedError:
    return OverloadedError(f"the server holds its limit of {limit} jobs; send this one again shortly")


class Turns:
    """The jobs that a model has at once. A free turn goes to the queue that holds the fewest."""

    def __init__(self, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.capacity = self.free = capacity
        self.clock = clock
        # In the order in which they last had a turn.
        self._queues: dict[Admission, None] = {}

    def call_next(self, changed: "Admission") -> None:
        if changed.waiting:
            self._queues.setdefault(changed)
        else:
            self._queues.pop(changed, None)
        while self._queues and self.free:
            queue = min(self._queues, key=lambda each: each.running)
            self.free -= 1
            queue.start_next()
            del self._queues[queue]
            if queue.waiting:
                self._queues[queue] = None


class Admission:
    """A bounded queue, first come first served until a client gives up.

    When the wait outlasts clients' patience, the oldest job is always about to be abandoned:
    the device would start every job and finish none. So after a client has left, the newest job
    goes first, for as long again as that client had waited.

    When more clients leave than are answered, the queue is longer than is of use to them. It is
    then cut to what can be answered in half their wait, so that the rest are told at once, and grows
    back while answers are quick. Nor is it ever longer than what can be answered within `deadline`.
    """

    def __init__(self, turns: Turns, max_queue: int, deadline: float) -> None:
        self._turns, self._capacity, self._clock = turns, turns.capacity, turns.clock
        self._max_queue, self._deadline = max_queue, deadline
        self.admitted = self.running = 0
        # Requests that have arrived whole, and are on their way here.
        self.expected: set[object] = set()
        self.waiting: deque[asyncio.Future[None]] = deque()
        self._newest_first_until = self._short_queue_until = self._clock()
        self._timely_queue = max_queue
        self._short_queue = self._patience = self._idle_at = 0.0
        self._turn_seconds: deque[float] = deque(maxlen=_TURNS_TIMED)
        self._finished = self._abandoned = 0

    @property
    def limit(self) -> int:
        limit = self._capacity + self._timely_queue
        return min(limit, self._short_limit) if self._is_short else limit

    @property
    def is_full(self) -> bool:
        return self.admitted >= self.limit

    @property
    def will_be_full(self) -> bool:
        return self.admitted + len(self.expected) >= self.limit

    @contextmanager
    def place(self, jobs: int = 1) -> Iterator[None]:
        """For one client's jobs. To be cancelled here is to have given up."""
        places = max(1, min(jobs, int(self._max_queue * _LARGEST_SHARE)))
        if self.admitted and self.admitted + places > self.limit:
            raise queue_full(self.limit)
        arrived, finished, abandoned = self._clock(), self._finished, self._abandoned
        if not self._is_short:
            self._short_queue_until = arrived
        self.admitted += places
        try:
            yield
        except asyncio.CancelledError:
            self._abandoned += 1
            self._adapt(self._clock() - arrived, self._finished - finished, self._abandoned - abandoned)
            raise
        else:
            self._keep_short(self._clock() - arrived)
        finally:
            self.admitted -= places
            if not self.admitted:
                self._idle_at, self._timely_queue = self._clock(), self._max_queue

    @asynccontextmanager
    async def turn(self, *, is_new: bool = True) -> AsyncIterator[None]:
        """A request's later jobs are not new, and so never go first."""
        called = asyncio.get_running_loop().create_future()
        (self.waiting.appendleft if not is_new and self._is_newest_first else self.waiting.append)(called)
        self._turns.call_next(self)
        try:
            # Shielded, so that `called` is done only if this job was counted as running.
            await asyncio.shield(called)
            started = self._clock()
            yield
            self._count(self._clock() - started)
        finally:
            if called.done():
                self.running -= 1
                self._turns.free += 1
            else:
                self.waiting.remove(called)
            self._turns.call_next(self)

    def start_next(self) -> None:
        self.running += 1
        (self.waiting.pop() if self._is_newest_first else self.waiting.popleft()).set_result(None)

    @property
    def _is_short(self) -> bool:
        now = self._clock()
        # A run of packed jobs empties the queue for a moment, even under overload.
        return now < self._short_queue_until and (
            self.admitted > 0 or now < self._idle_at + self._patience / 10
        )

    @property
    def _short_limit(self) -> int:
        return min(self._capacity, _FEW_TURNS) + int(self._short_queue)

    @property
    def _is_newest_first(self) -> bool:
        """Not in a queue that is short enough: its oldest jobs would wait there until they were given up."""
        is_short_enough = self._is_short and len(self.waiting) <= self._short_queue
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
            self._short_queue, self._patience = finished // 2, waited
            self._short_queue_until = now + _SHORT_QUEUE_WAITS * waited

    def _keep_short(self, waited: float) -> None:
        """A client has its answer. One that outwaited those who left is no reason for a short queue."""
        if (
            self._is_short
            and waited < self._patience
            and self._short_limit < self._capacity + self._max_queue
        ):
            self._short_queue_until = self._clock() + _SHORT_QUEUE_WAITS * self._patience
            if waited < self._patience / 4:
                self._short_queue += 0.5
