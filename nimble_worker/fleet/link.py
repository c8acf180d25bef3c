"""The sockets to one balancer, each of which carries one job at a time.

Paddler's HTTP route takes only 2 MiB, and on 4.1 needs a new connection for every job. Its
websocket has neither limit; but before 4.1 a job on it is cancelled only by closing the socket,
which is why jobs do not share one.
"""

import asyncio
import logging
import os
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.protocol import State

from nimble_worker.core.errors import UnavailableError
from nimble_worker.core.logs import log
from nimble_worker.core.result import Result
from nimble_worker.fleet.failures import Cause, Failure
from nimble_worker.fleet.messages import Done, EncodedJob, is_decline, read_frame, read_reply
from nimble_worker.paddler.terms import STARTED, WAITING, Terms

_OPEN_SECONDS = 5.0
_PING_SECONDS = 5.0
_CLOSE_SECONDS = 1.0
_SHUTDOWN_SECONDS = 0.25

# At the debug level, which a program may set for all its loggers, websockets logs users' text.
_socket_log = logging.getLogger("nimble_worker.sockets")
_socket_log.setLevel(logging.WARNING)


class Link:
    def __init__(self, address: str) -> None:
        self.address = address
        self._idle: list[ClientConnection] = []
        self._background: set[asyncio.Task[None]] = set()
        self._was_reachable = True

    async def send(
        self, job: EncodedJob, on_keep_alive: Callable[[str], None], terms: Terms | None = None
    ) -> Result | Failure:
        """One attempt. Cancelling it withdraws the job from the balancer's queue or its worker.

        `on_keep_alive` gets an empty token or, under `terms`, a notice.
        """
        try:
            socket = await self._take_socket()
            try:
                outcome = await self._request(socket, job, on_keep_alive, terms)
            except BaseException:
                self._later(socket.close())
                raise
        except (OSError, WebSocketException) as error:
            return self._lost(error)
        self._was_reachable = True
        return outcome

    async def close(self) -> None:
        await asyncio.gather(*self._background)
        idle, self._idle = self._idle, []
        await asyncio.gather(*(socket.close() for socket in idle))

    async def _take_socket(self) -> ClientConnection:
        while self._idle:
            if (socket := self._idle.pop()).state is State.OPEN:
                return socket
        return await self._dial()

    async def _dial(self) -> ClientConnection:
        return await connect(
            f"ws://{self.address}/api/v1/inference_socket",
            compression=None,
            proxy=None,
            max_size=None,
            open_timeout=_OPEN_SECONDS,
            ping_interval=_PING_SECONDS,
            ping_timeout=2 * _PING_SECONDS,
            close_timeout=_CLOSE_SECONDS,
            logger=_socket_log,
        )

    async def _request(
        self,
        socket: ClientConnection,
        job: EncodedJob,
        on_keep_alive: Callable[[str], None],
        terms: Terms | None,
    ) -> Result | Failure:
        # All of a balancer's clients share one space of ids.
        request_id = uuid.uuid4().hex
        await socket.send(job.frame(request_id, terms), text=True)
        tokens: list[str] = []
        while True:
            match read_frame(await socket.recv(), request_id):
                case "":
                    on_keep_alive("")
                case str(notice) if not tokens and notice in (WAITING, STARTED):
                    on_keep_alive(notice)
                    await socket.pong()
                case str(token) if not tokens and is_decline(token):
                    self._later(self._await_done(socket))
                    return read_reply(token, job)
                case str(token):
                    tokens.append(token)
                    # 4.0.0 holds `Done` back until TCP acknowledges this token, which takes
                    # 40 ms unless something is sent. Paddler ignores a pong.
                    await socket.pong()
                case Done():
                    self._idle.append(socket)
                    return read_reply("".join(tokens), job)
                case Failure(cause=Cause.FAULT) as failure:
                    # Whatever sent this may not have finished.
                    self._later(socket.close())
                    return failure
                case Failure() as failure:
                    if failure.cause is Cause.WORKER_LOST:
                        await self._require_balancer_alive(socket)
                    self._idle.append(socket)
                    return failure

    async def _require_balancer_alive(self, socket: ClientConnection) -> None:
        """A balancer that shuts down drops its workers, and may report that as their death."""
        await asyncio.sleep(_SHUTDOWN_SECONDS)
        # It still listens, and is still the same process.
        self._later((await self._dial()).close())
        await (await socket.ping())

    async def _await_done(self, socket: ClientConnection) -> None:
        """Closing now would free the slot that a declining worker holds for this job's sake."""
        with suppress(TimeoutError, ConnectionClosed):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await socket.recv()
                self._idle.append(socket)
                return
        await socket.close()

    def _later(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    def _lost(self, error: Exception) -> Failure:
        reason = _reason_for(error)
        if self._was_reachable:
            log.warning("no connection to the balancer", addr=self.address, reason=reason)
        self._was_reachable = False
        message = f"no connection to the balancer at {self.address}: {reason}"
        return Failure(Cause.BALANCER_LOST, UnavailableError(message))


def _reason_for(error: Exception) -> str:
    match error:
        case InvalidStatus():
            return f"it answers HTTP {error.response.status_code}; is this Paddler's --inference-addr?"
        case ConnectionClosed():
            return "the connection ended"
        case OSError(errno=int(number)) if number > 0:
            return os.strerror(number)
    return str(error) or type(error).__name__
