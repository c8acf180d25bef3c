"""Which jobs are let in, and in what order they run."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from nimble_worker.server.errors import RequestError

# Fewer clients than this giving up is no sign of overload.
_FEW_CLIENTS = 8
# How long the queue stays short, in multiples of the wait that those clients gave up on.
_SHORT_QUEUE_WAITS = 10


class Admission:
    """A bounded queue, first come first served until a client gives up.

    When the wait outlasts clients' patience, the oldest job is always about to be abandoned:
    the device would start every job and finish none. So after a client has left, the newest job
    goes first, for as long again as that client had waited.

    When more clients leave than are answered, the queue is longer than is of use to them. It is
    then cut to what can be answered in half their wait, so that the rest are told at once.
    """

    def __init__(
        self, capacity: Callable[[], int], max_queue: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._capacity, self._max_queue, self._clock = capacity, max_queue, clock
        self.admitted = 0
        self._running = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._newest_first_until = self._short_queue_until = clock()
        self._short_queue = max_queue
        self._finished = self._abandoned = 0

    @property
    def limit(self) -> int:
        is_short = self._clock() < self._short_queue_until
        return self._capacity() + (self._short_queue if is_short else self._max_queue)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Taken before the body is read, so that a refusal costs neither time nor memory."""
        if self.admitted >= self.limit:
            raise RequestError(
                "overloaded",
                f"the server holds its limit of {self.limit} jobs; send this one again shortly",
                retryable=True,
            )
        self.admitted += 1
        try:
            yield
        finally:
            self.admitted -= 1
            if not self.admitted:
                self._short_queue_until = self._clock()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        arrived, finished, abandoned = self._clock(), self._finished, self._abandoned
        called = asyncio.get_running_loop().create_future()
        self._waiting.append(called)
        self._call_next()
        try:
            # Shielded, so that `called` is done only if this job was counted as running.
            await asyncio.shield(called)
            yield
            self._finished += 1
        except asyncio.CancelledError:
            self._abandoned += 1
            self._adapt(self._clock() - arrived, self._finished - finished, self._abandoned - abandoned)
            raise
        finally:
            if called.done():
                self._running -= 1
            else:
                self._waiting.remove(called)
            self._call_next()

    def _adapt(self, waited: float, finished: int, abandoned: int) -> None:
        """A client has left. The counts are of what happened while it waited."""
        now = self._clock()
        self._newest_first_until = max(self._newest_first_until, now + waited)
        if abandoned > max(finished, _FEW_CLIENTS):
            self._short_queue = min(self._max_queue, finished // 2)
            self._short_queue_until = now + _SHORT_QUEUE_WAITS * waited

    def _call_next(self) -> None:
        newest_first = self._clock() < self._newest_first_until
        while self._waiting and self._running < self._capacity():
            self._running += 1
            (self._waiting.pop() if newest_first else self._waiting.popleft()).set_result(None)
