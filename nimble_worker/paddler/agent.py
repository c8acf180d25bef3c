"""The agent's life: connect, serve, reconnect, and leave in good order."""

import asyncio
import math
import random
import uuid
from collections.abc import Sequence

from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from nimble_worker.decisions.job import Question
from nimble_worker.logs import log
from nimble_worker.paddler.addresses import checked_address
from nimble_worker.paddler.connection import Connection
from nimble_worker.paddler.dialect import ProtocolError, dialect_of
from nimble_worker.paddler.incoming import read_version
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.paddler.model_host import Loader, ModelHost
from nimble_worker.paddler.model_state import ModelState
from nimble_worker.paddler.timing import Timing, backoff

_CLOSE_SECONDS = 2.0


class Agent:
    """Serves one balancer with one model at a time.

    `slots=None` follows the model's lanes. `questions` are asked of a prompt that is plain text.
    """

    def __init__(
        self,
        management_addr: str,
        *,
        load: Loader,
        model: ModelChoice,
        slots: int | None,
        name: str | None,
        timing: Timing,
        questions: Sequence[Question] | None = None,
    ) -> None:
        self._addr = checked_address(management_addr, "--management-addr", "127.0.0.1:8060")
        self._questions = questions
        self._name = name
        self._timing = timing
        self._host = ModelHost(ModelState(model, slots, timing), load, slots)
        self._connection: Connection | None = None
        self._reconnecting: asyncio.Task[None] | None = None
        self._connected_at = math.inf
        self._stopping = False

    async def run(self) -> bool:
        """Serve until `stop`. False if a thread that is loading or scoring was left running."""
        try:
            async with asyncio.TaskGroup() as tasks:
                hosting = tasks.create_task(self._host.run())
                self._reconnecting = tasks.create_task(self._stay_connected())
                self._reconnecting.add_done_callback(lambda _: hosting.cancel())
        finally:
            closed = await self._host.close(_CLOSE_SECONDS)
        return closed

    def stop(self) -> None:
        """Take no more jobs, answer the open ones and leave. A second call fails them instead."""
        grace = 0.0 if self._stopping else self._timing.drain_grace
        self._stopping = True
        log.info("stopping", grace_seconds=grace)
        loop, patience = asyncio.get_running_loop(), 0.0
        if self._connection:
            self._connection.drain(loop.time() + grace)
            patience = grace + self._timing.quiet_before_leaving + _CLOSE_SECONDS
        if self._reconnecting:
            # A balancer that has stopped reading must not keep the worker alive.
            loop.call_later(patience, self._reconnecting.cancel)

    async def _stay_connected(self) -> None:
        clock, timing = asyncio.get_running_loop().time, self._timing
        failures = 0
        while not self._stopping:
            self._connected_at = math.inf
            try:
                await self._serve_one_connection()
            except (OSError, WebSocketException, ProtocolError) as error:
                reason = str(error) or type(error).__name__
                log.warning("no connection to the balancer", addr=self._addr, reason=reason)
            if self._stopping:
                return
            # A peer that accepts and then drops us must not be dialled in a tight loop.
            was_healthy = clock() - self._connected_at >= timing.healthy_after
            failures = 1 if was_healthy else failures + 1
            delay = backoff(failures, timing.first_retry, timing.longest_reconnect)
            await asyncio.sleep(delay * random.uniform(0.5, 1.0))

    async def _serve_one_connection(self) -> None:
        async with connect(
            # An id that the balancer still remembers would unroute both sockets.
            f"ws://{self._addr}/api/v1/agent_socket/{uuid.uuid4().hex}",
            # The balancer bounds what it forwards; a limit here would let one large job close
            # the socket under all the others.
            max_size=None,
            compression=None,
            proxy=None,
            open_timeout=self._timing.handshake,
            close_timeout=_CLOSE_SECONDS,
        ) as socket:
            async with asyncio.timeout(self._timing.handshake):
                version = read_version(await socket.recv())
            if self._stopping:
                return
            dialect = dialect_of(version)
            log.info("connected", addr=self._addr, paddler=version[:20], dialect=dialect.name)
            self._connected_at = asyncio.get_running_loop().time()
            self._connection = Connection(
                socket, dialect, self._host, self._name, self._timing, self._questions
            )
            try:
                await self._connection.run()
            finally:
                self._connection = None
