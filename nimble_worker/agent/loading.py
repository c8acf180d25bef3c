"""Getting a model ready, in blocking steps whose threads may never come back."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from time import monotonic
from typing import Any, TypeVar

from nimble_worker.agent.timing import Timing
from nimble_worker.aio import in_daemon_thread
from nimble_worker.core.errors import HungError, ModelError
from nimble_worker.core.scorer import Progress, Scorer
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.worker.loaded_model import unless_hung
from nimble_worker.worker.pipelines import Pipelines
from nimble_worker.worker.router import ModelPool

T = TypeVar("T")

# It may be called from any thread. It ends a step that is no longer wanted with an exception,
# which the step must let through.
Report = Callable[[Progress], None]
Step = Callable[[ModelChoice, Report], T]
# Downloads and builds without loading, and says whether the model fits beside what is loaded.
Preparer = Step[bool]
# Gives a scorer that is ready for jobs.
Loader = Callable[["Attempt"], Awaitable[Scorer]]

_RELOAD_SLOWDOWN = 10


class AbandonedError(Exception):
    """The model is no longer wanted."""


class Attempt:
    """One try at a model, which ends at its next report once it is no longer wanted."""

    def __init__(
        self, choice: ModelChoice, is_wanted: Callable[[], bool], show: Report, timing: Timing
    ) -> None:
        self.choice, self.is_wanted = choice, is_wanted
        self._show, self._timing = show, timing
        self._loop = asyncio.get_running_loop()
        self._reports = 0
        self.latest_step: Future[Any] | None = None
        self.is_abandoned = False

    async def run(self, step: Step[T], timeout: float, free: Callable[[T], None] | None = None) -> T:
        """Raises HungError after `timeout` seconds without a report. `free` gets a late result."""

        def progress() -> int:
            if free is None:
                # It holds no model, so once it is unwanted nothing need wait for its thread.
                self.check()
            return self._reports

        def free_late_result(_: object) -> None:
            if free and outcome.exception() is None:
                in_daemon_thread(lambda: free(outcome.result()))

        self.check()
        outcome = in_daemon_thread(lambda: self._take_step(step))
        self.latest_step = outcome
        try:
            return await unless_hung(outcome, "the load", timeout, self._timing, progress)
        except (HungError, asyncio.CancelledError):
            self.is_wanted = lambda: False
            outcome.add_done_callback(free_late_result)
            raise

    def check(self) -> None:
        if self.is_abandoned or not self.is_wanted():
            # Remembered, since a step may wrap the exception in one of its own.
            self.is_abandoned = True
            raise AbandonedError

    def _take_step(self, step: Step[T]) -> T:
        try:
            return step(self.choice, self._report)
        except Exception:
            raise
        except BaseException as error:
            # A library's panic, which would end the task that follows the desired state.
            raise ModelError(f"{type(error).__name__}: {error}") from error

    def _report(self, progress: Progress) -> None:
        self.check()
        self._reports += 1
        self._loop.call_soon_threadsafe(lambda: self.is_abandoned or self._show(progress))


class LocalLoader:
    """Loads models in this process, into `pool`."""

    def __init__(self, open_pipelines: Step[Pipelines], pool: ModelPool, timing: Timing) -> None:
        self._open_pipelines, self._pool, self._timing = open_pipelines, pool, timing
        self._load_seconds: dict[ModelChoice, float] = {}

    async def __call__(self, attempt: Attempt) -> Scorer:
        # A new model that takes all the memory must not be held against the model that serves.
        self._pool.may_check = False
        try:
            return await self._pool.start(await self._open(attempt))
        finally:
            self._pool.may_check, self._pool.wanted = True, ()
            await self._pool.free_unused()

    async def _open(self, attempt: Attempt) -> Pipelines:
        started, timeout = monotonic(), self._timing.longest_load
        if (seconds := self._load_seconds.get(attempt.choice)) is not None:
            timeout = min(timeout, self._timing.first_run + _RELOAD_SLOWDOWN * seconds)
        pipelines = await attempt.run(self._open_pipelines, timeout, free=Pipelines.close)
        self._load_seconds[attempt.choice] = max(seconds or 0.0, monotonic() - started)
        return pipelines
