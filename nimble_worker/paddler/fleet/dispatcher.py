"""Runs the `Policy` over the balancers' sockets. Both clients and the gateway stand on this."""

import asyncio
import math
from collections.abc import Sequence
from random import Random

from nimble_worker.decisions.errors import DeadlineError, SettingsError, UnavailableError
from nimble_worker.decisions.job import Job
from nimble_worker.decisions.result import Result
from nimble_worker.logs import log
from nimble_worker.paddler.addresses import checked_address
from nimble_worker.paddler.changes import Changes
from nimble_worker.paddler.fleet.failures import Cause, Failure
from nimble_worker.paddler.fleet.link import Link
from nimble_worker.paddler.fleet.messages import Parcel
from nimble_worker.paddler.fleet.policy import Attempt, Delivery, Policy

OUTAGE_SECONDS = 15.0


class Dispatcher:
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
        # When a worker last showed that it was at work on one of these jobs.
        self.heard_at = -math.inf
        self._policy = Policy(
            list(self.links), max_in_flight=max_in_flight, outage_seconds=outage_seconds, random=Random()
        )
        self._deadline_seconds = deadline_seconds
        self._turns = asyncio.Semaphore(max_in_flight)
        self._room = Changes()
        self._open_jobs = 0
        self._all_ended = Changes()
        self._closed = False

    async def answer(self, job: Job, pin: str | None = None) -> Result:
        if self._closed:
            raise UnavailableError("this classifier has been closed")
        self._open_jobs += 1
        failure: Failure | None = None
        try:
            # A job keeps its turn between attempts, so that it does not go to the back of the line.
            async with asyncio.timeout(self._deadline_seconds), self._turns:
                parcel = Parcel.of(job, pin)
                delivery = Delivery(parcel.digest, pin)
                while True:
                    outcome, delay = await self._attempt(parcel, delivery)
                    if isinstance(outcome, Result):
                        return outcome
                    failure = outcome
                    await asyncio.sleep(delay)
        except TimeoutError:
            late = f"the job was not answered within the deadline of {self._deadline_seconds:g} seconds"
            raise DeadlineError(f"{late}; its last failure: {failure.error}" if failure else late) from None
        finally:
            self._open_jobs -= 1
            if not self._open_jobs:
                self._all_ended.announce()

    async def close(self) -> None:
        """Finish the jobs already accepted, then close the sockets."""
        self._closed = True
        while self._open_jobs:
            await self._all_ended.wait()
        await asyncio.gather(*(link.close() for link in self.links.values()))

    async def _attempt(self, parcel: Parcel, delivery: Delivery) -> tuple[Result | Failure, float]:
        """The outcome, and the delay before another attempt."""
        clock = asyncio.get_running_loop().time
        while (begun := self._policy.begin(delivery, clock())) is None:
            await self._room.wait()
        attempt: Attempt = begun
        address = attempt.balancer.address

        def on_keep_alive() -> None:
            self.heard_at = clock()
            self._policy.heard(attempt, parcel.pin, self.heard_at)
            self._room.announce()

        try:
            outcome = await self.links[address].send(parcel, on_keep_alive)
            if isinstance(outcome, Result):
                self.heard_at = clock()
                self._policy.answered(attempt, outcome.fingerprint.id, self.heard_at)
                return outcome, 0.0
            report = log.warning if outcome.cause is Cause.WORKER_LOST else log.debug
            report("an attempt failed", addr=address, cause=outcome.cause.name, job=parcel.digest.hex()[:16])
            return outcome, self._policy.failed(attempt, outcome, clock())
        finally:
            self._policy.end(attempt)
            self._room.announce()
