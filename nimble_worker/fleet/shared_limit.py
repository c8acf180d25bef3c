"""Where a client's jobs wait for their task's share of `max_in_flight`."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from nimble_worker.fleet.shares import Shares, Task


class SharedLimit:
    """A task's jobs enter in order. Of several tasks, the one that has the fewest out goes first."""

    def __init__(self, limit: int) -> None:
        self._limit, self._out = limit, Shares()
        self._waiting: dict[Task, deque[asyncio.Future[None]]] = {}

    @asynccontextmanager
    async def place(self, task: Task) -> AsyncIterator[None]:
        turn = asyncio.Future[None]()
        self._waiting.setdefault(task, deque()).append(turn)
        self._let_in()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._out.remove(task)
                self._let_in()

    def _let_in(self) -> None:
        while self._waiting:
            task = min(self._waiting, key=self._out.by_task.__getitem__)
            if not (self._waiting[task][0].cancelled() or self._out.has_room(task, self._limit)):
                return
            # To the back, so that equals take turns.
            line = self._waiting.pop(task)
            if not (turn := line.popleft()).cancelled():
                self._out.add(task)
                turn.set_result(None)
            if line:
                self._waiting[task] = line
