"""Scores a bulk run on a fleet: on one fingerprint, at a pace that yields to live jobs, through outages."""

import asyncio
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from nimble_worker.batch.concurrency import DEFAULT_SLOTS, ConcurrencyLimit
from nimble_worker.batch.queue_watch import QueueWatch
from nimble_worker.core.changes import Changes
from nimble_worker.core.errors import (
    DeadlineError,
    FingerprintMismatchError,
    NimbleError,
    QuarantinedError,
    ScoringError,
    UnavailableError,
)
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.result import Result
from nimble_worker.core.settings import Settings
from nimble_worker.fleet.dispatcher import Dispatcher
from nimble_worker.fleet.messages import GREETING
from nimble_worker.paddler.endpoint import Endpoint

_MOST_COUNTED_SLOTS = 256
_NO_DEADLINE = 1e9
_RETRY_SECONDS = 0.5
_OUTAGE_SECONDS = 3.0
_WARNING_SECONDS = 30.0
# Time for the run's own workers to restart among others. After it, the fleet has changed its model.
_OTHER_MODEL_SECONDS = 120.0


class _Fleet:
    def __init__(self, settings: Settings, pin: str | None, max_wait_seconds: float | None) -> None:
        most = settings.max_in_flight if "max_in_flight" in settings.model_fields_set else None
        management = Endpoint.of(settings) if settings.management_addr else None
        if management and len(settings.balancer) > 1:
            log.warning("--management-addr has no effect with several balancers: it counts only its own")
            management = None
        self.concurrency = most or (_MOST_COUNTED_SLOTS if management else DEFAULT_SLOTS)
        self._pin = pin
        self._max_wait = math.inf if max_wait_seconds is None else max_wait_seconds
        self._first, self._second = (
            Dispatcher(
                settings.balancer,
                max_in_flight=self.concurrency,
                deadline_seconds=_NO_DEADLINE,
                outage_seconds=min(_OUTAGE_SECONDS, self._max_wait),
            )
            for _ in range(2)
        )
        self._pace, self._room, self._line = ConcurrencyLimit(most), Changes(), asyncio.Lock()
        self._watch = QueueWatch(list(self._first.links), management, self._pace, self._room.announce)
        self._failing_since, self._warned_at = math.inf, -math.inf
        self._yield_told_at = -math.inf
        self._watching: asyncio.Task[None] | None = None
        self.closing = asyncio.Event()

    async def serve(self) -> None:
        await self.closing.wait()
        jobs = asyncio.all_tasks() - {asyncio.current_task()}
        for task in jobs:
            task.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)
        await asyncio.gather(self._first.close(), self._second.close(), return_exceptions=True)

    async def greet(self) -> Result:
        """Learns the fingerprint, before any row depends on it."""
        greeting = await self._through_outages(self._first, GREETING)
        self._pin = greeting.fingerprint.id
        self._watching = asyncio.create_task(self._watch.run())
        return greeting

    async def answer(self, job: Job) -> Result:
        async with self._line:
            if self._watching and self._watching.done():
                self._watching.result()  # without it, the run would crawl and never say why
            while not self._pace.start(_now()):
                await self._room.wait(until=self._pace.trickle_at)
            if self._pace.is_yielding and _now() - self._yield_told_at >= _WARNING_SECONDS:
                self._yield_told_at = _now()
                log.info("going slowly, since jobs are queueing at the balancer")
        try:
            try:
                return await self._through_outages(self._first, job)
            except QuarantinedError:
                # An outage that takes workers one by one can get a job quarantined too. An error row is
                # for ever, so the job must earn its quarantine a second time.
                return await self._through_outages(self._second, job)
        finally:
            self._pace.end(_now())
            self._room.announce()

    async def _through_outages(self, dispatcher: Dispatcher, job: Job) -> Result:
        while True:
            sent_at = _now()
            try:
                result = await dispatcher.answer(job, self._pin)
            except NimbleError as error:
                self._bear(error, sent_at)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                if self._warned_at >= self._failing_since:
                    log.info("the fleet answers again", after_seconds=round(_now() - self._failing_since))
                self._failing_since, self._warned_at = math.inf, -math.inf
                return result

    def _bear(self, error: NimbleError, sent_at: float) -> None:
        """Raises, unless the error is an outage that may yet end."""
        patience = self._max_wait
        if isinstance(error, FingerprintMismatchError) and self._watching:
            patience = min(patience, _OTHER_MODEL_SECONDS)
        elif not error.retryable or isinstance(error, ScoringError | DeadlineError):
            raise error
        self._failing_since = min(self._failing_since, max(sent_at, self._first.heard_at))
        if (waited := _now() - self._failing_since) >= patience:
            raise UnavailableError(f"gave up on the fleet after {waited:.0f} seconds: {error}") from error
        if _now() - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = _now()
            log.warning("waiting for the fleet", reason=str(error), seconds=round(waited))


@contextmanager
def open_fleet(
    settings: Settings, pin: str | None, max_wait_seconds: float | None
) -> Iterator[tuple[Result, Callable[[Job], Future[Result]], int]]:
    """A first result, the call that submits a job, and the most that run at once."""
    fleet, loop = _Fleet(settings, pin, max_wait_seconds), asyncio.new_event_loop()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(fleet.serve())

    thread = threading.Thread(target=run, name="nimble-bulk", daemon=True)
    thread.start()
    try:
        greeting = asyncio.run_coroutine_threadsafe(fleet.greet(), loop).result()
        yield (
            greeting,
            lambda job: asyncio.run_coroutine_threadsafe(fleet.answer(job), loop),
            fleet.concurrency,
        )
    finally:
        loop.call_soon_threadsafe(fleet.closing.set)
        thread.join()


def _now() -> float:
    return asyncio.get_running_loop().time()
