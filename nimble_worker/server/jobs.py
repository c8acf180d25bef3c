"""One job's way through the server: admit, read, decode, wait, answer, encode."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from nimble_worker.core.errors import DeadlineError, InvalidJobError, UnavailableError
from nimble_worker.core.job import Job, parse_job
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Health, Scorer
from nimble_worker.server.admission import Admission
from nimble_worker.server.bodies import LARGE_BODY_BYTES, Body, BodyMemory, Hold, read_body
from nimble_worker.server.errors import RequestError
from nimble_worker.server.metrics import Metrics
from nimble_worker.server.multipart import multipart_job

FINGERPRINT_HEADER = "X-Nimble-Fingerprint"
FINGERPRINT_PATTERN = "^[0-9a-f]{16}$"


@dataclass(frozen=True)
class Call:
    """A job, and how to write its result or its refusal in the dialect that it came in."""

    job: Job
    encode: Callable[[Result], Response]
    explain: Callable[[InvalidJobError], InvalidJobError] = lambda refusal: refusal


# Given a body that is no longer compressed.
Decode = Callable[[Body], Call]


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
        with self.metrics.job(), self._admission.place(), self._memory.share() as hold:
            pinned = _pinned(request)
            body = await read_body(request, hold)
            return await _while_connected(request, self._answer(body, hold, decode, pinned))

    async def _answer(self, body: Body, hold: Hold, decode: Decode, pinned: str | None) -> Response:
        try:
            async with asyncio.timeout(self._deadline_seconds):
                call = await self._decoded(body, hold, decode)
                if self.scorer is None:
                    raise UnavailableError("the model is still loading; /ready says when it can answer")
                async with self._admission.turn():
                    try:
                        result = await self.scorer.score(replace(call.job, pin=pinned))
                    except InvalidJobError as refusal:
                        raise call.explain(refusal) from None
        except TimeoutError:
            raise DeadlineError(
                f"the job was not answered within the deadline of {self._deadline_seconds:g} seconds"
            ) from None
        response = await asyncio.to_thread(call.encode, result)
        response.headers[FINGERPRINT_HEADER] = result.fingerprint.id
        self.metrics.input_tokens.inc(result.usage.input_tokens)
        return response

    async def _decoded(self, body: Body, hold: Hold, decode: Decode) -> Call:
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
