"""The blocking steps in a model's life, each on a thread that may never come back."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from nimble_worker.core.errors import ModelError
from nimble_worker.core.scorer import Progress, Scorer
from nimble_worker.core.timing import Stopwatch
from nimble_worker.paddler.model_choice import ModelChoice

# It may be called from any thread. It ends a step that is no longer wanted with an exception,
# which the step must let through.
Report = Callable[[Progress], None]
# Blocks until the model is ready.
Loader = Callable[[ModelChoice, Report], Scorer]
# Downloads and builds without loading, and says whether the model fits beside what is loaded.
Preparer = Callable[[ModelChoice, Report], bool]

T = TypeVar("T")


class AbandonedError(Exception):
    """The model is no longer wanted."""


class HungError(ModelError):
    """A thread is stuck, and still has whatever memory it took."""


class Threads:
    """Unlike `asyncio.to_thread`, these let the event loop end while they are still blocked."""

    def __init__(self, tick: float) -> None:
        self._tick = tick
        self._started: list[threading.Thread] = []

    @property
    def are_busy(self) -> bool:
        return any(thread.is_alive() for thread in self._started)

    def start(self, work: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, name="model-host", daemon=True)
        self._started = [*filter(threading.Thread.is_alive, self._started), thread]
        thread.start()
        return outcome

    async def wait(
        self, outcome: Future[T], what: str, patience: float, progress: Callable[[], object] = lambda: None
    ) -> T:
        """Raises HungError after `patience` seconds in which `progress` gave nothing new."""
        clock, waiter = asyncio.get_running_loop().time, asyncio.wrap_future(outcome)
        stopwatch, shown = Stopwatch(self._tick, clock()), progress()
        try:
            while not (await asyncio.wait([waiter], timeout=self._tick))[0]:
                stopwatch.advance(clock())
                if shown != (shown := progress()):
                    stopwatch.seconds = 0.0
                if stopwatch.seconds > patience:
                    raise HungError(f"{what} hung: it had not ended after {patience:.0f} s")
            return waiter.result()
        finally:
            waiter.cancel()


class Attempt:
    """One try at a model, which ends at its next report once it is no longer wanted."""

    def __init__(
        self, choice: ModelChoice, threads: Threads, is_wanted: Callable[[], bool], show: Report
    ) -> None:
        self.choice = choice
        self._threads = threads
        self._is_wanted = is_wanted
        self._show = show
        self._loop = asyncio.get_running_loop()
        self._reports = 0
        self.is_abandoned = False

    async def prepare(self, preparer: Preparer, patience: float) -> bool:
        def progress() -> int:
            # It holds no model, so once it is unwanted nothing need wait for its thread.
            self.check()
            return self._reports

        outcome = self._threads.start(lambda: preparer(self.choice, self._report))
        return await self._wait(outcome, patience, progress)

    async def load(self, loader: Loader, patience: float) -> Scorer:
        outcome = self._threads.start(lambda: loader(self.choice, self._report))
        try:
            return await self._wait(outcome, patience, lambda: self._reports)
        except (HungError, asyncio.CancelledError):
            outcome.add_done_callback(self._free_latecomer)
            raise

    def check(self) -> None:
        if self.is_abandoned or not self._is_wanted():
            # Remembered, since a step may wrap the exception in one of its own.
            self.is_abandoned = True
            raise AbandonedError

    async def _wait(self, outcome: Future[T], patience: float, progress: Callable[[], int]) -> T:
        try:
            return await self._threads.wait(outcome, "the load", patience, progress)
        except (HungError, asyncio.CancelledError):
            self._is_wanted = lambda: False
            raise

    def _report(self, progress: Progress) -> None:
        self.check()
        self._reports += 1
        self._loop.call_soon_threadsafe(lambda: self.is_abandoned or self._show(progress))

    def _free_latecomer(self, outcome: Future[Scorer]) -> None:
        if outcome.exception() is None:
            self._threads.start(outcome.result().close)
