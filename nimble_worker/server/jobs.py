"""One job's way through the server: admit, read, decode, wait, answer, encode."""

import asyncio
import re
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from nimble_worker.core.errors import DeadlineError, InvalidJobError, NimbleError, UnavailableError
from nimble_worker.core.job import Job, parse_job
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Health, Scorer
from nimble_worker.server.admission import Admission
from nimble_worker.server.bodies import LARGE_BODY_BYTES, Body, BodyMemory, Hold, read_body
from nimble_worker.server.errors import RequestError
from nimble_worker.server.metrics import Metrics, Tally
from nimble_worker.server.multipart import multipart_job

FINGERPRINT_HEADER = "X-Nimble-Fingerprint"
FINGERPRINT_PATTERN = "^[0-9a-f]{16}$"


@dataclass(frozen=True)
class Call:
    """A job, and how to write its result or its refusal in the dialect that it came in."""

    job: Job
    encode: Callable[[Result], Response]
    explain: Callable[[InvalidJobError], InvalidJobError] = lambda refusal: refusal


@dataclass(frozen=True)
class ManyCall:
    """`encode` gets each job's result or error, in order. An error in place of a job passes through."""

    jobs: Sequence[Job | NimbleError]
    encode: Callable[[Sequence[Result | NimbleError]], Response]


# Given a body that is no longer compressed.
Decode = Callable[[Body], Call | ManyCall]


def system_one_call(body: Body) -> Call:
    job = multipart_job(body.data, body.content_type) if body.is_multipart else parse_job(body.data)
    return Call(job, lambda result: Response(result.to_json(), media_type="application/json"))


class Jobs:
    def __init__(self, *, max_queue: int, deadline_seconds: float) -> None:
        # None while it loads.
        self.scorer: Scorer | None = None
        self._deadline_seconds = deadline_seconds
        self._admission = Admission(lambda: self.scorer.capacity if self.scorer else 1, max_queue)
        self._large_bodies = ThreadPoolExecutor(1, "nimble-decode")
        self._memory = BodyMemory()
        self.metrics = Metrics(self._admission)

    async def health(self) -> Health:
        return await self.scorer.health() if self.scorer else Health(obstacle="the model is still loading")

    async def respond(self, request: Request, decode: Decode) -> Response:
        with self.metrics.request() as tally, self._admission.place(), self._memory.share() as hold:
            pinned = _pinned(request)
            body = await read_body(request, hold)
            return await _while_connected(request, self._answer(body, hold, decode, pinned, tally))

    async def _answer(
        self, body: Body, hold: Hold, decode: Decode, pinned: str | None, tally: Tally
    ) -> Response:
        call: Call | ManyCall | None = None
        answered: dict[int, Result | NimbleError] = {}

        def settle(index: int, outcome: Result | NimbleError) -> None:
            answered[index] = outcome
            tally.settle(outcome)

        try:
            async with asyncio.timeout(self._deadline_seconds):
                call = await self._decoded(body, hold, decode)
                jobs = [call.job] if isinstance(call, Call) else call.jobs
                tally.open = len(jobs)
                await self._score_all(jobs, pinned, settle)
        except TimeoutError:
            if call is None:
                raise self._late() from None
        outcomes = [answered[index] if index in answered else self._late() for index in range(len(jobs))]
        tally.rest = DeadlineError.code
        if isinstance(call, ManyCall):
            response = await asyncio.to_thread(call.encode, outcomes)
        elif isinstance(outcome := outcomes[0], Result):
            response = await asyncio.to_thread(call.encode, outcome)
        else:
            raise call.explain(outcome) if isinstance(outcome, InvalidJobError) else outcome
        if len(ids := {each.fingerprint.id for each in outcomes if isinstance(each, Result)}) == 1:
            response.headers[FINGERPRINT_HEADER] = ids.pop()
        return response

    async def _score_all(
        self,
        jobs: Sequence[Job | NimbleError],
        pinned: str | None,
        settle: Callable[[int, Result | NimbleError], None],
    ) -> None:
        """Only one of the jobs stands in line at a time, so requests take turns."""
        if (scorer := self.scorer) is None:
            raise UnavailableError("the model is still loading; /ready says when it can answer")

        async def score(index: int, job: Job, called: asyncio.Event) -> None:
            try:
                async with self._admission.turn():
                    called.set()
                    settle(index, await scorer.score(replace(job, pin=pinned)))
            except NimbleError as error:
                settle(index, error)

        scoring = []
        try:
            for index, job in enumerate(jobs):
                if isinstance(job, NimbleError):
                    settle(index, job)
                else:
                    scoring.append(asyncio.create_task(score(index, job, called := asyncio.Event())))
                    await called.wait()
            await asyncio.gather(*scoring)
        finally:
            for task in scoring:
                task.cancel()

    def _late(self) -> DeadlineError:
        return DeadlineError(
            f"the job was not answered within the deadline of {self._deadline_seconds:g} seconds"
        )

    async def _decoded(self, body: Body, hold: Hold, decode: Decode) -> Call | ManyCall:
        """A large body can take seconds to check, so those wait for one thread and leave the rest free."""
        if body.encoding != "identity":
            body = replace(body, data=await asyncio.to_thread(body.decompressed), encoding="identity")
            hold(len(body.data))
        threads = self._large_bodies if len(body.data) > LARGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(threads, decode, body)


def _pinned(request: Request) -> str | None:
    pinned = request.headers.get(FINGERPRINT_HEADER)
    if pinned is not None and not re.fullmatch(FINGERPRINT_PATTERN, pinned):
        raise RequestError(
            "invalid_request", f"{FINGERPRINT_HEADER} must be a fingerprint's id: 16 lower-case hex digits"
        )
    return pinned


async def _while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """The server does not stop a handler whose client has gone, so this does."""
    working = asyncio.ensure_future(work)
    # The body has been read: the only message left to receive is the disconnection.
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        leaving.cancel()
        working.cancel()
