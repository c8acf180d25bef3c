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
# A busy fleet is ready, so its list of tasks is not worth a long wait.
_LISTING_SECONDS = 0.25


class FleetHealth:
    """Paddler's inference address says nothing of workers, so only a job can show that one is there."""

    def __init__(self, links: Collection[Link]) -> None:
        self._links = links
        self._probes: dict[Link, asyncio.Task[None]] = {}
        self.heard_at = self._queue_full_at = -math.inf
        # Those that answered within a second of the latest answer, and when.
        self._models: dict[tuple[str, Fingerprint], float] = {}
        # Only a greeting's reply has a model's own questions, and the tasks that are served beside it.
        self._greeted: dict[tuple[str, Fingerprint], list[ModelInfo]] = {}
        self._greeted_at = -math.inf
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
        # One task's answers say nothing of a change to another.
        is_dated = self._greeted_at < since and any(each.is_task for each in self._served())
        if self.heard_at < since or not self._models or self._has_ungreeted or is_dated:
            # One that is still queued stays there, and is answered as soon as a worker joins.
            for link in set(self._links) - self._probes.keys():
                self._probes[link] = asyncio.create_task(self._probe(link))
        # A full queue turns the probe away, but this client's own jobs may yet be heard from.
        while monotonic() < until and (
            (self.heard_at < since and (self._probes or self._queue_full_at >= asked_at))
            or (self._has_ungreeted and self._probes)
        ):
            await self._changes.wait(until=until)
        while is_dated and self._greeted_at < since and monotonic() < asked_at + _LISTING_SECONDS:
            await self._changes.wait(until=asked_at + _LISTING_SECONDS)
        return Health(self._served(), None if self.heard_at >= since else "no model is ready to answer")

    def _served(self) -> list[ModelInfo]:
        """In a rollout a task may be there twice, and the one that answered last comes last."""
        latest = sorted(self._models, key=self._models.__getitem__)
        listed = (each for key in latest for each in self._greeted.get(key) or [ModelInfo(*key)])
        return list({(each.name, each.fingerprint): each for each in listed}.values())

    @property
    def _has_ungreeted(self) -> bool:
        return not self._models.keys() <= self._greeted.keys()

    async def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        await asyncio.gather(*self._probes.values(), return_exceptions=True)

    async def _probe(self, link: Link) -> None:
        try:
            outcome = await link.send(_PROBE, lambda _: self.heard())
            if isinstance(outcome, Result):
                models, self._greeted_at = models_in(outcome), monotonic()
                self._greeted |= {(model.name, model.fingerprint): models for model in models}
                self.heard(outcome)
            elif outcome.cause is Cause.QUEUE_FULL:
                self._queue_full_at = monotonic()
        finally:
            del self._probes[link]
            self._changes.announce()
