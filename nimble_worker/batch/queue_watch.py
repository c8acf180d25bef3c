"""Tells a `ConcurrencyLimit` whether jobs are queueing at the balancer."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from time import monotonic

from nimble_worker.batch.concurrency import ConcurrencyLimit
from nimble_worker.core.logs import log
from nimble_worker.fleet.failures import Cause, Failure
from nimble_worker.fleet.link import Link
from nimble_worker.fleet.messages import EncodedJob, request_of
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.management import Management, ManagementError
from nimble_worker.paddler.prompts import QUEUE_PROBE

_PROBE = EncodedJob(request_of(QUEUE_PROBE.encode()))
_ALLOWED_WAIT_SECONDS = 0.015
# The quickest probe shows what the balancer and a worker cost, unless even that one had to queue.
_MOST_OVERHEAD_SECONDS = 0.02
_PROBE_INTERVAL, _QUEUED_PROBE_INTERVAL = 0.2, 0.02
# A probe that went to a frozen worker must not hold the run until Paddler gives up on it.
_LOST_SECONDS = 2.0
_COUNT_SECONDS = 1.0
_RECOUNT_SECONDS = 30.0


class QueueWatch:
    """The inference address says nothing of its queue, so without `management` the wait is measured."""

    def __init__(
        self,
        balancers: Sequence[str],
        management: Endpoint | None,
        limit: ConcurrencyLimit,
        on_change: Callable[[], None],
    ) -> None:
        self._links = [Link(address) for address in balancers]
        self._management, self._limit, self._on_change = management, limit, on_change
        self._round_trips: dict[Link, float] = {}
        self._quickest: dict[Link, float] = {}
        # Those whose last probe no worker answered. Their queues hold back no other balancer's jobs.
        self._unserved: set[Link] = set()

    async def run(self) -> None:
        """Until cancelled."""
        async with AsyncExitStack() as stack:
            for link in self._links:
                stack.push_async_callback(link.close)
            if self._management is None:
                await self._probe_all()
                return
            management = await stack.enter_async_context(Management(self._management))
            while True:
                try:
                    await self._count(management)
                except (ManagementError, TimeoutError) as error:
                    log.warning("cannot count the fleet's slots for now", reason=str(error) or "no answer")
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._probe_all(), _RECOUNT_SECONDS)

    async def _count(self, management: Management) -> None:
        while True:
            async with asyncio.timeout(_COUNT_SECONDS):
                agents, queued = await management.agents(), await management.queue_length()
            slots = sum(agent.slots_total for agent in agents)
            busy = sum(min(agent.slots_processing, agent.slots_total) for agent in agents)
            # A worker with several models offers a further slot for each job that it queues itself.
            queued += sum(
                max(0, each.slots_total - each.desired_slots_total)
                for each in agents
                if each.desired_slots_total
            )
            self._limit.counted(slots=slots, busy=busy, queued=queued, now=monotonic())
            self._on_change()
            await asyncio.sleep(_PROBE_INTERVAL)

    async def _probe_all(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for link in self._links:
                tasks.create_task(self._keep_probing(link))

    async def _keep_probing(self, link: Link) -> None:
        while True:
            await asyncio.sleep(await self._probe(link))

    async def _probe(self, link: Link) -> float:
        """The seconds until the next."""
        overhead = max(await self._round_trip(link), self._quickest.get(link, _MOST_OVERHEAD_SECONDS))
        allowed, sent_at = _ALLOWED_WAIT_SECONDS + 2 * overhead, monotonic()
        sending = asyncio.create_task(link.send(_PROBE, lambda _: None))
        try:
            is_in_time, _ = await asyncio.wait([sending], timeout=allowed)
            if not is_in_time and link not in self._unserved:
                self._limit.saw_queue(monotonic())
            outcome = await asyncio.wait_for(sending, _LOST_SECONDS)
        except TimeoutError:
            self._unserved.add(link)
            return 0.0
        finally:
            sending.cancel()
        if isinstance(outcome, Failure) and outcome.cause is not Cause.REFUSED:
            if outcome.cause is Cause.QUEUE_FULL:
                self._limit.saw_queue(monotonic())
            else:
                self._unserved.add(link)
            return _PROBE_INTERVAL
        self._unserved.discard(link)
        self._quickest[link] = min(self._quickest.get(link, _MOST_OVERHEAD_SECONDS), monotonic() - sent_at)
        if not is_in_time:
            return _QUEUED_PROBE_INTERVAL
        self._limit.saw_free_slot(monotonic())
        self._on_change()
        return _PROBE_INTERVAL

    async def _round_trip(self, link: Link) -> float:
        """The network's part of a probe's time, which is that of opening a connection."""
        if link not in self._round_trips:
            host, _, port = link.address.rpartition(":")
            with suppress(OSError):
                async with asyncio.timeout(_COUNT_SECONDS):
                    self._round_trips[link] = min([await _connect(host.strip("[]"), port) for _ in range(3)])
        return self._round_trips.get(link, 0.0)


async def _connect(host: str, port: str) -> float:
    started = monotonic()
    _, writer = await asyncio.open_connection(host, port)
    writer.close()
    return monotonic() - started
