"""Whether a fleet has a worker, and with which models."""

import asyncio
import math
from collections.abc import Collection
from time import monotonic

from nimble_worker.aio import Changes
from nimble_worker.core.result import Fingerprint, Result
from nimble_worker.core.scorer import Health, ModelInfo
from nimble_worker.fleet.failures import Cause
from nimble_worker.fleet.link import Link
from nimble_worker.fleet.messages import EncodedJob
from nimble_worker.paddler.greeting import GREETING, models_in

_PROBE = EncodedJob.of(GREETING)
# How long a sign of life holds. It also bounds how often callers can cause a probe.
_FRESH_SECONDS = 1.0
# Longer than the second between a working job's keep-alives.
_PROBE_SECONDS = 1.5


class FleetHealth:
    """Paddler's inference address says nothing of workers, so only a job can show that one is there."""

    def __init__(self, links: Collection[Link]) -> None:
        self._links = links
        self._probes: dict[Link, asyncio.Task[None]] = {}
        self.heard_at = self._queue_full_at = -math.inf
        # Those that answered within a second of the latest answer, and when.
        self._models: dict[tuple[str, Fingerprint], float] = {}
        # Only a greeting's reply has a model's own questions.
        self._greeted: dict[tuple[str, Fingerprint], ModelInfo] = {}
        self._changes = Changes()

    def heard(self, result: Result | None = None) -> None:
        """A worker has answered a job, or shown that it is at work on one."""
        self.heard_at = now = monotonic()
        if result:
            recent = {model: at for model, at in self._models.items() if at > now - _FRESH_SECONDS}
            self._models = recent | {(result.model, result.fingerprint): now}
        self._changes.announce()

    async def check(self) -> Health:
        asked_at = monotonic()
        since, until = asked_at - _FRESH_SECONDS, asked_at + _PROBE_SECONDS
        if self.heard_at < since or not self._models or self._has_ungreeted:
            # One that is still queued stays there, and is answered as soon as a worker joins.
            for link in set(self._links) - self._probes.keys():
                self._probes[link] = asyncio.create_task(self._probe(link))
        # A full queue turns the probe away, but this client's own jobs may yet be heard from.
        while monotonic() < until and (
            (self.heard_at < since and (self._probes or self._queue_full_at >= asked_at))
            or (self._has_ungreeted and self._probes)
        ):
            await self._changes.wait(until=until)
        models = [self._greeted.get(key) or ModelInfo(*key) for key in self._models]
        return Health(models, None if self.heard_at >= since else "no model is ready to answer")

    @property
    def _has_ungreeted(self) -> bool:
        return not self._models.keys() <= self._greeted.keys()

    async def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        await asyncio.gather(*self._probes.values(), return_exceptions=True)

    async def _probe(self, link: Link) -> None:
        try:
            outcome = await link.send(_PROBE, self.heard)
            if isinstance(outcome, Result):
                self._greeted |= {(model.name, model.fingerprint): model for model in models_in(outcome)}
                self.heard(outcome)
            elif outcome.cause is Cause.QUEUE_FULL:
                self._queue_full_at = monotonic()
        finally:
            del self._probes[link]
            self._changes.announce()
