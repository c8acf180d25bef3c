"""The backend that hands jobs to a Paddler fleet."""

import asyncio
import math
from collections.abc import Sequence

from nimble_worker.core.changes import Changes
from nimble_worker.core.job import Job
from nimble_worker.core.result import Result
from nimble_worker.fleet.dispatcher import Dispatcher
from nimble_worker.fleet.failures import Cause
from nimble_worker.fleet.link import Link
from nimble_worker.fleet.messages import GREETING, EncodedJob

_PROBE = EncodedJob.of(GREETING)
# How long a sign of life holds. It also bounds how often callers of /ready can cause a probe.
_FRESH_SECONDS = 1.0
# Longer than the second between a working job's keep-alives.
_PROBE_SECONDS = 1.5


class GatewayBackend:
    """Paddler's inference address says nothing of workers, so only a job can show that one is there."""

    def __init__(
        self, balancers: Sequence[str], *, max_in_flight: int, deadline_seconds: float, outage_seconds: float
    ) -> None:
        self.capacity = max_in_flight
        self._fleet = Dispatcher(
            balancers,
            max_in_flight=max_in_flight,
            deadline_seconds=deadline_seconds,
            outage_seconds=outage_seconds,
        )
        self._probes: dict[Link, asyncio.Task[None]] = {}
        self._probe_heard_at = -math.inf
        self._queue_full_at = -math.inf
        self._news = Changes()
        self._models_seen_at: dict[str, float] = {}

    async def start(self) -> None:
        """Nothing to wait for: a gateway may well start before its fleet."""

    async def answer(self, job: Job, *, fingerprint: str | None = None) -> Result:
        result = await self._fleet.answer(job, fingerprint)
        self._note(result)
        return result

    async def is_ready(self) -> bool:
        asked_at = _now()
        if self._heard_at > asked_at - _FRESH_SECONDS:
            return True
        await self._probe_until_heard(asked_at)
        return self._heard_at >= asked_at

    async def models(self) -> Sequence[str]:
        """Those that answered within a second of the latest answer, which is fetched if stale."""
        if max(self._models_seen_at.values(), default=-math.inf) < _now() - _FRESH_SECONDS:
            await self._probe_until_heard(_now())
        return sorted(self._models_seen_at)

    async def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        await asyncio.gather(*self._probes.values(), return_exceptions=True)
        await self._fleet.close()

    @property
    def _heard_at(self) -> float:
        return max(self._fleet.heard_at, self._probe_heard_at)

    async def _probe_until_heard(self, since: float) -> None:
        for link in self._fleet.links.values():
            # One that is still queued stays there, and is answered as soon as a worker joins.
            if link not in self._probes:
                self._probes[link] = asyncio.create_task(self._probe(link))
        until = since + _PROBE_SECONDS
        # A full queue turns the probe away, but this gateway's own jobs may yet be heard from.
        while self._heard_at < since and _now() < until and (self._probes or self._queue_full_at >= since):
            await self._news.wait(until=until)

    async def _probe(self, link: Link) -> None:
        try:
            outcome = await link.send(_PROBE, self._note_life)
            if isinstance(outcome, Result):
                self._note(outcome)
                self._note_life()
            elif outcome.cause is Cause.QUEUE_FULL:
                self._queue_full_at = _now()
        finally:
            del self._probes[link]
            self._news.announce()

    def _note_life(self) -> None:
        self._probe_heard_at = _now()
        self._news.announce()

    def _note(self, result: Result) -> None:
        now = _now()
        recent = {name: at for name, at in self._models_seen_at.items() if at > now - _FRESH_SECONDS}
        self._models_seen_at = recent | {result.model: now}
        self._news.announce()


def _now() -> float:
    return asyncio.get_running_loop().time()
