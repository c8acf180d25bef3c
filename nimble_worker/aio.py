"""What asyncio lacks: waiting for a change, and bridges to and from threads.

Times are `time.monotonic()`'s, which is the event loop's clock too.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from nimble_worker.core.errors import SettingsError, UnavailableError

T = TypeVar("T")


class Changes:
    """Has no memory: look at the state, then wait, with no `await` in between."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def wait(self, until: float = math.inf) -> None:
        """Return at the next change, or at the time `until`."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(None if until == math.inf else until):
                await self._next.wait()


class Inbox:
    """Calls from other threads to the running loop. Those that come in a burst wake it only once."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: deque[Callable[[], None]] = deque()
        self._is_due = False

    def post(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        if not self._is_due:
            self._is_due = True
            with suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        self._is_due = False
        while self._calls:
            self._calls.popleft()()


async def off_loop(work: Callable[[], T], *, is_small: bool) -> T:
    """Small work is done here and now: going to a thread and back would cost more than it does."""
    return work() if is_small else await asyncio.to_thread(work)


def in_daemon_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike `asyncio.to_thread`, it lets the event loop end while the work is still blocked."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()
    # The thread outlives its result, and must not keep a model that the work has closed.
    pending = [work]

    def run() -> None:
        try:
            outcome.set_result(pending.pop()())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="nimble-blocking", daemon=True).start()
    return outcome


class LoopThread:
    """An event loop for callers that have none. The first call starts it, so it may be made before a fork."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread = threading.Thread()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_closed = False

    def submit(self, call: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> Future[T]:
        """Calls start in the order given. Cancelling the future cancels the call."""
        with self._lock:
            if self._is_closed:
                raise UnavailableError("this classifier has been closed")
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=_run, args=[self._loop], name="nimble-loop", daemon=True
                )
                self._thread.start()
            elif not self._thread.is_alive():
                raise SettingsError("this classifier was in use before a fork; make one in each process")
            return asyncio.run_coroutine_threadsafe(call(*arguments), self._loop)

    def close(self, last_call: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Refuse further calls, and end once `last_call` has."""
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if (loop := self._loop) and self._thread.is_alive() and not was_closed:
            ending = asyncio.run_coroutine_threadsafe(last_call(), loop)
            ending.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
            self._thread.join()


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()
