"""A Paddler fleet as a scorer: runs the `Policy` over the balancers' sockets."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from time import monotonic

from nimble_worker.aio import Changes
from nimble_worker.core.errors import DeadlineError, SettingsError, UnavailableError
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Health
from nimble_worker.fleet.failures import Cause, Failure
from nimble_worker.fleet.health import FleetHealth
from nimble_worker.fleet.hedging import SILENCE_SECONDS
from nimble_worker.fleet.link import Link
from nimble_worker.fleet.messages import EncodedJob
from nimble_worker.fleet.policy import Attempt, Delivery, Policy
from nimble_worker.fleet.shared_limit import SharedLimit
from nimble_worker.paddler.addresses import checked_address
from nimble_worker.paddler.terms import WAITING

OUTAGE_SECONDS = 15.0

_Sending = asyncio.Task[Result | Failure]


@dataclass
class _PendingJob:
    """One job, and its open sendings from the oldest to the newest."""

    encoded: EncodedJob
    delivery: Delivery
    sendings: dict[Attempt, _Sending] = field(default_factory=dict)
    last_failure: Failure | None = None


class FleetScorer:
    """Belongs to the event loop that first uses it."""

    def __init__(
        self,
        balancers: Sequence[str],
        *,
        max_in_flight: int,
        deadline_seconds: float,
        outage_seconds: float = OUTAGE_SECONDS,
    ) -> None:
        addresses = [checked_address(address, "balancer", "127.0.0.1:8061") for address in balancers]
        if not addresses:
            raise SettingsError("balancer: at least one HOST:PORT is needed")
        self.links = {address: Link(address) for address in addresses}
        self.capacity = max_in_flight
        self._health = FleetHealth(self.links.values())
        self._policy = Policy(
            list(self.links), max_in_flight=max_in_flight, outage_seconds=outage_seconds, random=Random()
        )
        self._deadline_seconds = deadline_seconds
        self._in_flight = SharedLimit(max_in_flight)
        self._attempt_changes = Changes()
        self._sendings: set[_Sending] = set()
        self._open_jobs = 0
        self._all_ended = Changes()
        self._closed = False

    @property
    def heard_at(self) -> float:
        """When a worker last showed that it was at work on one of these jobs."""
        return self._health.heard_at

    async def score(self, job: Job) -> Result:
        if self._closed:
            raise UnavailableError("this classifier has been closed")
        self._open_jobs += 1
        pending: _PendingJob | None = None
        try:
            # A job keeps its turn between attempts, so that it does not go to the back of the line.
            async with asyncio.timeout(self._deadline_seconds), self._in_flight.place(job.model):
                # Images are megabytes to encode and hash.
                encoded = await asyncio.to_thread(EncodedJob.of, job) if job.images else EncodedJob.of(job)
                pending = _PendingJob(
                    encoded, Delivery(encoded.digest, job.pin, len(encoded.request), job.model)
                )
                try:
                    return await self._deliver(pending)
                finally:
                    self._withdraw(pending, [*pending.sendings])
        except TimeoutError:
            late = f"the job was not answered within the deadline of {self._deadline_seconds:g} seconds"
            failure = pending.last_failure if pending else None
            raise DeadlineError(f"{late}; its last failure: {failure.error}" if failure else late) from None
        finally:
            self._open_jobs -= 1
            if not self._open_jobs:
                self._all_ended.announce()

    async def health(self) -> Health:
        return await self._health.check()

    async def close(self) -> None:
        """Finish the jobs already accepted, then close the sockets."""
        self._closed = True
        while self._open_jobs:
            await self._all_ended.wait()
        for sending in self._sendings:
            sending.cancel()
        await asyncio.gather(*self._sendings, return_exceptions=True)
        await self._health.close()
        await asyncio.gather(*(link.close() for link in self.links.values()))

    async def _deliver(self, pending: _PendingJob) -> Result:
        retry_at = -math.inf
        while True:
            now = monotonic()
            due = min(retry_at, self._policy.copy_due(pending.delivery, now))
            due = max(due, self._policy.calm_at(pending.delivery, now))
            if due <= now and (attempt := self._policy.begin(pending.delivery, now)):
                self._send(pending, attempt)
                retry_at = math.inf
            elif pending.sendings:
                # Keep-alives move the time for a copy without waking this loop.
                seconds = min(due - now, SILENCE_SECONDS) if due > now else SILENCE_SECONDS
                await asyncio.wait(
                    pending.sendings.values(), timeout=seconds, return_when=asyncio.FIRST_COMPLETED
                )
            else:
                await (self._attempt_changes.wait() if due <= now else asyncio.sleep(due - now))
            ended = {attempt: task.result() for attempt, task in pending.sendings.items() if task.done()}
            for attempt, outcome in ended.items():
                if isinstance(outcome, Result):
                    self._answered(pending, attempt, outcome)
                    return outcome
            for attempt, outcome in ended.items():
                assert isinstance(outcome, Failure)
                retry_at = monotonic() + self._failed(pending, attempt, outcome)

    def _send(self, pending: _PendingJob, attempt: Attempt) -> None:
        def on_keep_alive(notice: str) -> None:
            self._health.heard()
            if attempt not in pending.sendings:
                sending.cancel()
                return
            self._policy.heard(attempt, pending.encoded.pin, self.heard_at, notice)
            self._withdraw(pending, _newer(pending, attempt))
            self._attempt_changes.announce()

        sending = asyncio.create_task(
            self.links[attempt.balancer.address].send(pending.encoded, on_keep_alive, attempt.terms)
        )
        pending.sendings[attempt] = sending
        self._sendings.add(sending)
        sending.add_done_callback(self._sendings.discard)

    def _answered(self, pending: _PendingJob, attempt: Attempt, result: Result) -> None:
        self._health.heard(result)
        self._policy.answered(attempt, result.fingerprint.id, self.heard_at)
        self._withdraw(pending, _newer(pending, attempt))
        # A sending that was overtaken runs on until Paddler times it out: the slot that it holds
        # on a frozen worker is one that no other job can fall into.
        for other in [*pending.sendings]:
            self._end(pending, other)

    def _failed(self, pending: _PendingJob, attempt: Attempt, failure: Failure) -> float:
        """The delay before another attempt."""
        pending.last_failure = failure
        is_loss = failure.cause in (Cause.WORKER_LOST, Cause.OVERDUE)
        report = log.warning if is_loss or failure.cause is Cause.WORKER_SILENT else log.debug
        job = pending.encoded.digest.hex()[:16]
        report("an attempt failed", addr=attempt.balancer.address, cause=failure.cause.name, job=job)
        if is_loss and attempt.notice != WAITING:
            # Each could take another worker down, and one that runs alone is all the proof that is needed.
            others = [each for each, task in pending.sendings.items() if not task.done()]
            kept = [each for each in others if each.terms.alone][-1:]
            self._withdraw(pending, [each for each in others if each not in kept])
        try:
            return self._policy.failed(attempt, failure, monotonic())
        finally:
            self._end(pending, attempt)

    def _withdraw(self, pending: _PendingJob, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            pending.sendings[attempt].cancel()
            self._end(pending, attempt)

    def _end(self, pending: _PendingJob, attempt: Attempt) -> None:
        del pending.sendings[attempt]
        self._policy.end(attempt)
        self._attempt_changes.announce()


def _newer(pending: _PendingJob, attempt: Attempt) -> list[Attempt]:
    attempts = [*pending.sendings]
    return attempts[attempts.index(attempt) + 1 :]
