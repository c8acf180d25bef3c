"""Scores a batch run on a fleet: on one fingerprint, at a pace that yields to live jobs, through outages."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from time import monotonic
from typing import Self

from nimble_worker.aio import Changes
from nimble_worker.batch.concurrency import DEFAULT_SLOTS, ConcurrencyLimit
from nimble_worker.batch.queue_watch import QueueWatch
from nimble_worker.core.errors import (
    DeadlineError,
    FingerprintMismatchError,
    InvalidJobError,
    NimbleError,
    ScoringError,
    SettingsError,
    UnavailableError,
)
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Health, ModelInfo
from nimble_worker.core.settings import Settings
from nimble_worker.core.task_names import task_named
from nimble_worker.fleet.scorer import FleetScorer
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.greeting import GREETING, models_in

_MOST_COUNTED_SLOTS = 256
_NO_DEADLINE = 1e9
_RETRY_SECONDS = 0.5
_OUTAGE_SECONDS = 3.0
_WARNING_SECONDS = 30.0
# Time for the run's own workers to restart among others. After it, the fleet has changed its model.
_OTHER_MODEL_SECONDS = 120.0


class BatchFleet:
    def __init__(self, settings: Settings, pin: str | None, max_wait_seconds: float | None) -> None:
        for key in ("model", "calibration"):
            if getattr(settings, key) is not None:
                log.warning(f"--{key} has no effect with --balancer: the workers have their own")
        most = settings.max_in_flight if "max_in_flight" in settings.model_fields_set else None
        management = Endpoint.of(settings) if settings.management_addr else None
        if management and len(settings.balancer) > 1:
            log.warning("--management-addr has no effect with several balancers: it counts only its own")
            management = None
        self.capacity = most or (_MOST_COUNTED_SLOTS if management else DEFAULT_SLOTS)
        self._pin, self._task = pin, settings.task
        self._max_wait = math.inf if max_wait_seconds is None else max_wait_seconds
        self._fleet = FleetScorer(
            settings.balancer,
            max_in_flight=self.capacity,
            deadline_seconds=_NO_DEADLINE,
            outage_seconds=min(_OUTAGE_SECONDS, self._max_wait),
        )
        self._limit, self._limit_changes, self._entry = ConcurrencyLimit(most), Changes(), asyncio.Lock()
        self._watch = QueueWatch(
            list(self._fleet.links), management, self._limit, self._limit_changes.announce
        )
        self._failing_since, self._warned_at = math.inf, -math.inf
        self._slowdown_logged_at = -math.inf
        self._watching: asyncio.Task[None] | None = None

    async def start(self) -> Self:
        """Learns the fingerprint and the model's own questions, before any row depends on them."""
        try:
            self._model = self._chosen(models_in(await self._through_outages(GREETING)))
        except BaseException:
            await self.close()
            raise
        self._pin = self._model.fingerprint.id
        self._task = self._model.name if self._model.is_task else None
        self._watching = asyncio.create_task(self._watch.run())
        return self

    def _chosen(self, served: Sequence[ModelInfo]) -> ModelInfo:
        by_name = {each.name: each for each in served}
        default = next((each.name for each in served if each.is_default), None)
        try:
            return by_name[task_named(self._task, by_name, default)]
        except InvalidJobError as error:
            raise SettingsError(f"--task: {error.reason}") from None

    async def health(self) -> Health:
        """An outage is no obstacle, since jobs wait it out."""
        return Health([self._model])

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self._fleet.close()

    async def score(self, job: Job) -> Result:
        if job.questions == self._model.questions:
            # They may have more options than a job can list.
            job = replace(job, questions=())
        async with self._entry:
            if self._watching and self._watching.done():
                self._watching.result()  # without it, the run would crawl and never say why
            while not self._limit.start(monotonic()):
                await self._limit_changes.wait(until=self._limit.trickle_at)
            if self._limit.is_yielding and monotonic() - self._slowdown_logged_at >= _WARNING_SECONDS:
                self._slowdown_logged_at = monotonic()
                log.info("going slowly, since jobs are queueing at the balancer")
        try:
            return await self._through_outages(job)
        finally:
            self._limit.end(monotonic())
            self._limit_changes.announce()

    async def _through_outages(self, job: Job) -> Result:
        while True:
            sent_at = monotonic()
            try:
                result = await self._fleet.score(replace(job, model=self._task or job.model, pin=self._pin))
            except NimbleError as error:
                self._raise_unless_outage(error, sent_at)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                if self._warned_at >= self._failing_since:
                    log.info(
                        "the fleet answers again", after_seconds=round(monotonic() - self._failing_since)
                    )
                self._failing_since, self._warned_at = math.inf, -math.inf
                return result

    def _raise_unless_outage(self, error: NimbleError, sent_at: float) -> None:
        """An outage that has outlasted the longest wait raises too."""
        timeout = self._max_wait
        if isinstance(error, FingerprintMismatchError) and self._watching:
            timeout = min(timeout, _OTHER_MODEL_SECONDS)
        elif not error.retryable or isinstance(error, ScoringError | DeadlineError):
            # The client has tried it on three workers, and it may harm each that it reaches.
            error.retryable = False
            raise error
        self._failing_since = min(self._failing_since, max(sent_at, self._fleet.heard_at))
        if (waited := monotonic() - self._failing_since) >= timeout:
            raise UnavailableError(f"gave up on the fleet after {waited:.0f} seconds: {error}") from error
        if monotonic() - self._warned_at >= _WARNING_SECONDS:
            self._warned_at = monotonic()
            log.warning("waiting for the fleet", reason=str(error), seconds=round(waited))
