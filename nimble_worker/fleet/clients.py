"""`Classifier`'s call, answered by a fleet."""

import asyncio
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Self

from nimble_worker.aio import LoopThread
from nimble_worker.core.blocking import BlockingClassifier, Questions, job_asking, submit_checked
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.images import ImageFile
from nimble_worker.core.job import Content, Job
from nimble_worker.core.result import Result
from nimble_worker.fleet.scorer import OUTAGE_SECONDS, FleetScorer


class _Client:
    def __init__(
        self,
        balancers: str | Sequence[str],
        *,
        fingerprint: str | None = None,
        deadline_seconds: float = 300.0,
        outage_seconds: float = OUTAGE_SECONDS,
        max_in_flight: int = 64,
    ) -> None:
        """`balancers` are Paddler's inference addresses, as HOST:PORT. Nothing is dialled yet.

        With `fingerprint`, a `Fingerprint.id`, no other worker's answer is returned. A job has
        `deadline_seconds` from the call, and is not sent again once no worker has been heard
        from for `outage_seconds`. Jobs beyond `max_in_flight` wait here, in order.
        """
        if fingerprint is not None and not (
            isinstance(fingerprint, str) and re.fullmatch("[0-9a-f]{16}", fingerprint)
        ):
            raise SettingsError("fingerprint: must be a result's fingerprint.id, 16 lower-case hex digits")
        if not (isinstance(deadline_seconds, int | float) and deadline_seconds > 0):
            raise SettingsError("deadline_seconds: must be a number above 0")
        if not (isinstance(outage_seconds, int | float) and outage_seconds >= 0):
            raise SettingsError("outage_seconds: must be a number, 0 or more")
        if not (isinstance(max_in_flight, int) and max_in_flight >= 1):
            raise SettingsError("max_in_flight: must be an integer, 1 or more")
        self._pin = fingerprint
        self._scorer = FleetScorer(
            balancers if isinstance(balancers, Sequence) and not isinstance(balancers, str) else [balancers],
            max_in_flight=max_in_flight,
            deadline_seconds=deadline_seconds,
            outage_seconds=outage_seconds,
        )
        # Its event loop: the caller's own, or else one on a thread.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread = LoopThread()

    async def _score(self, job: Job) -> Result:
        return await self._scorer.score(replace(job, pin=self._pin))


class AsyncFleetClassifier(_Client):
    """`FleetClassifier` for asyncio. Cancelling a call withdraws its job.

    async with AsyncFleetClassifier("127.0.0.1:8061") as fleet:
        result = await fleet.classify("I was charged twice.", "triage")
    """

    async def classify(
        self,
        state: Content,
        questions: Questions | None = None,
        *,
        images: Sequence[ImageFile] = (),
        logits: bool = False,
        threshold: float | None = None,
        task: str | None = None,
    ) -> Result:
        """`questions` maps ids to questions, or names a built-in set or a file that does.

        Without it, the model's own are asked. `images` are paths, which are read here, or files' bytes.
        `task` is the job's `model`: one of a catalogue's.
        """
        running = asyncio.get_running_loop()
        self._loop = self._loop or running
        if self._loop is not running:
            raise SettingsError("this classifier belongs to another event loop; make one for each loop")
        read = partial(job_asking, state, questions, images, logits, threshold, task)
        return await self._score(await asyncio.to_thread(read) if images else read())

    async def close(self) -> None:
        """Finish the jobs already begun, then close the connections."""
        await self._scorer.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class FleetClassifier(_Client, BlockingClassifier):
    """Answers typed questions on a Paddler fleet. Safe to share between threads.

        with FleetClassifier("127.0.0.1:8061") as fleet:
            result = fleet.classify("I was charged twice.", "triage")

    A job that is lost on the way is sent again; see docs/clients.md. Every error raised is a
    NimbleError.
    """

    def submit(self, job: Job | Mapping[str, Any]) -> Future[Result]:
        """Queue a job without blocking. Cancelling the future withdraws the job."""
        return submit_checked(job, partial(self._loop_thread.submit, self._score))

    def close(self) -> None:
        """Finish the jobs already submitted, then close the connections."""
        self._loop_thread.close(self._scorer.close)
