"""One job's way through the server: read, decode, wait, answer, encode."""

import asyncio
import re
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from nimble_worker.aio import off_loop
from nimble_worker.core.errors import (
    DeadlineError,
    InvalidJobError,
    NimbleError,
    OverloadedError,
    UnavailableError,
    drop_frames,
)
from nimble_worker.core.job import Job, Question, parse_job
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Health, Scorer
from nimble_worker.core.task_names import own_questions_of
from nimble_worker.server.admission import queue_full
from nimble_worker.server.bodies import (
    LARGE_BODY_BYTES,
    MAX_BODY_BYTES,
    Body,
    BodyMemory,
    Share,
    read_body,
    too_large,
)
from nimble_worker.server.compression import decompressed
from nimble_worker.server.connections import ARRIVED
from nimble_worker.server.errors import RequestError
from nimble_worker.server.metrics import Metrics, Tally
from nimble_worker.server.multipart import multipart_job
from nimble_worker.server.queues import Queues
from nimble_worker.server.turns import score_in_turn

FINGERPRINT_HEADER = "X-Nimble-Fingerprint"
FINGERPRINT_PATTERN = "^[0-9a-f]{16}$"


@dataclass(frozen=True)
class Call:
    """A job, and how to write its result or its refusal in the dialect that it came in."""

    job: Job
    encode: Callable[[Result], Response]
    explain: Callable[[InvalidJobError], InvalidJobError] = lambda refusal: refusal
    # For a job with unnamed questions: from the model's own, the call to make in this one's place.
    named: Callable[[Sequence[Question]], "Call"] | None = None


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
        # Both are None while it loads.
        self.scorer: Scorer | None = None
        self.queues: Queues | None = None
        self._max_queue, self._deadline_seconds = max_queue, deadline_seconds
        self._large_bodies = ThreadPoolExecutor(1, "nimble-decode")
        self._memory = BodyMemory()
        self._open: set[asyncio.Timeout] = set()
        self._why_abandoned = ""
        self._decoding = 0
        self.metrics = Metrics(
            lambda: self._decoding + (self.queues.admitted if self.queues else 0),
            lambda: self.queues.limit if self.queues else max_queue + 1,
        )

    def start(self, scorer: Scorer) -> None:
        self.scorer, self.queues = scorer, Queues(scorer, self._max_queue, self._deadline_seconds)

    def abandon(self, reason: str) -> None:
        """Refuse the open requests now, however far they have come."""
        self._why_abandoned = reason
        while self._open:
            self._open.pop().reschedule(0)

    async def health(self) -> Health:
        return await self.scorer.health() if self.scorer else Health(obstacle="the model is still loading")

    async def respond(self, request: Request, decode: Decode) -> Response:
        with self.metrics.request() as tally, self._memory.share() as share:
            if self.queues and (queue := self.queues.only) and queue.is_full:
                # Before the body is read, so that a refusal costs neither time nor memory.
                raise queue_full(queue.limit)
            pinned, timer = _pinned(request), asyncio.timeout(None)
            try:
                async with timer:
                    self._open.add(timer)
                    body = await read_body(request, self._memory, share)
                    answer = self._answer(body, share, decode, pinned, tally, request.scope.get(ARRIVED))
                    return await _while_connected(request, answer)
            except TimeoutError:
                raise UnavailableError(self._why_abandoned) from None
            except MemoryError:
                raise OverloadedError("the server ran out of memory; send the job again shortly") from None
            finally:
                self._open.discard(timer)

    async def _answer(
        self,
        body: Body,
        share: Share,
        decode: Decode,
        pinned: str | None,
        tally: Tally,
        arrived: Callable[[], None] | None,
    ) -> Response:
        call: Call | ManyCall | None = None
        answered: dict[int, Result | NimbleError] = {}

        def settle(index: int, outcome: Result | NimbleError) -> None:
            if isinstance(outcome, NimbleError):
                drop_frames(outcome)
            answered[index] = outcome
            tally.settle(outcome)

        try:
            async with asyncio.timeout(self._deadline_seconds):
                body, call = await self._decoded(body, share, decode)
                if isinstance(call, Call) and call.named:
                    own = own_questions_of(call.job.model, (await self.health()).models)
                    call = await off_loop(partial(call.named, own), is_small=body.is_small)
                jobs = [call.job] if isinstance(call, Call) else call.jobs
                tally.open = len(jobs)
                if self.scorer is None or self.queues is None:
                    raise UnavailableError("the model is still loading; /ready says when it can answer")
                if arrived:
                    arrived()
                await score_in_turn(self.scorer, self.queues, jobs, pinned, settle)
        except TimeoutError:
            if call is None:
                raise self._late() from None
            tally.rest = DeadlineError.code
        outcomes = [answered[index] if index in answered else self._late() for index in range(len(jobs))]
        if isinstance(call, ManyCall):
            encode = partial(call.encode, outcomes)
        elif isinstance(outcome := outcomes[0], Result):
            encode = partial(call.encode, outcome)
        else:
            raise call.explain(outcome) if isinstance(outcome, InvalidJobError) else outcome
        results = [each for each in outcomes if isinstance(each, Result)]
        is_small = body.is_small and len(outcomes) == 1 and all(each.is_small for each in results)
        response = await off_loop(encode, is_small=is_small)
        if len(fingerprints := {each.fingerprint for each in results}) == 1:
            response.headers[FINGERPRINT_HEADER] = fingerprints.pop().id
        return response

    def _late(self) -> DeadlineError:
        return DeadlineError(
            f"the job was not answered within the deadline of {self._deadline_seconds:g} seconds"
        )

    async def _decoded(self, body: Body, share: Share, decode: Decode) -> tuple[Body, Call | ManyCall]:
        """Large bodies wait for one thread, and leave the rest free."""
        in_large_thread = partial(asyncio.get_running_loop().run_in_executor, self._large_bodies)
        self._decoding += 1
        try:
            if body.encoding != "identity":
                unpack, data = partial(decompressed, body.data, body.encoding), None
                if len(body.data) <= LARGE_BODY_BYTES:
                    data = await off_loop(partial(unpack, LARGE_BODY_BYTES), is_small=body.is_small)
                if data is None and (data := await in_large_thread(unpack, MAX_BODY_BYTES)) is None:
                    raise too_large("the body, once decompressed,")
                self._memory.hold(share, len(data))
                body = Body(data, "identity", body.content_type)
            if len(body.data) > LARGE_BODY_BYTES:
                return body, await in_large_thread(decode, body)
            return body, await off_loop(partial(decode, body), is_small=body.is_small)
        finally:
            self._decoding -= 1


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
