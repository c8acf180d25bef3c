"""The agent's life: connect, serve, reconnect, and leave in good order."""

import asyncio
import math
import random
import uuid
from collections.abc import Sequence
from time import monotonic

from websockets.exceptions import WebSocketException

from nimble_worker.agent.connection import Connection
from nimble_worker.agent.health import AgentHealth
from nimble_worker.agent.loading import Loader, Preparer
from nimble_worker.agent.model_host import ModelHost
from nimble_worker.agent.model_state import ModelState
from nimble_worker.agent.timing import ReconnectBackoff, Timing
from nimble_worker.agent.turn_taker import TurnTaker
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import Question
from nimble_worker.core.logs import log
from nimble_worker.paddler.dialect import ProtocolError, dialect_of
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.incoming import read_version
from nimble_worker.paddler.model_choice import ModelChoice
from nimble_worker.worker.observer import Observer

# For the socket's closing handshake, and again for freeing the model.
_CLOSE_SECONDS = 1.5
# After a second signal: just enough for the balancer to forward the errors that the jobs got.
_HURRIED_SECONDS = 0.25


class Agent:
    """Serves one balancer with one model or catalogue at a time.

    `slots` is for each model, and `None` follows its lanes. `questions` are asked of plain text.
    Without `prepare`, no two models are taken to fit together. `allowed` holds the patterns of
    `--allow-model`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        load: Loader,
        model: ModelChoice,
        slots: int | None,
        name: str | None,
        timing: Timing,
        questions: Sequence[Question] | None = None,
        prepare: Preparer | None = None,
        allowed: Sequence[str] = (),
        observer: Observer | None = None,
    ) -> None:
        self._endpoint = endpoint
        self._questions = questions
        self._name = name
        self._timing = timing
        self._host = ModelHost(
            ModelState(model, slots, timing, allowed),
            load=load,
            prepare=prepare,
            slots=slots,
            turns=TurnTaker(self._endpoint, self._id_among_peers, timing),
            timing=timing,
            observer=observer or Observer(),
        )
        self._connection: Connection | None = None
        self._reconnecting: asyncio.Task[None] | None = None
        self._id: str | None = None
        self._connection_failure: str | None = None
        self._peers_back_at = -math.inf
        self._answered_for = 0.0
        self._close_seconds = _CLOSE_SECONDS
        self._stopping = False

    @property
    def has_given_up(self) -> bool:
        """It met a fault that only a new process can repair, and left."""
        return self._host.state.has_given_up

    def health(self) -> AgentHealth:
        state = self._host.state
        offered, busy = self._connection.slots if self._connection else (0, 0)
        return AgentHealth(
            fault=state.fault,
            connected=self._connection is not None,
            slots_offered=offered,
            slots_busy=busy,
            model=str(state.loaded.choice) if state.loaded else None,
            tasks=state.loaded.tasks if state.loaded else (),
            connection_failure=self._connection_failure,
        )

    async def run(self) -> bool:
        """Serve until `stop`, or until it gives up. False if a busy thread was left running."""
        try:
            async with asyncio.TaskGroup() as tasks:
                hosting = tasks.create_task(self._host_models())
                self._reconnecting = tasks.create_task(self._stay_connected())
                self._reconnecting.add_done_callback(lambda _: hosting.cancel())
        finally:
            closed = await self._host.close(self._close_seconds)
        return closed

    def stop(self) -> None:
        """Take no more jobs, answer the open ones and leave. A second call fails them, at once."""
        if self._stopping:
            self._close_seconds = _HURRIED_SECONDS
            self._leave(0.0, min(_HURRIED_SECONDS, self._timing.quiet_before_leaving))
        else:
            self._leave(self._timing.drain_grace, self._timing.quiet_before_leaving)

    def _leave(self, grace: float, quiet: float) -> None:
        log.info("stopping", grace_seconds=grace)
        self._stopping = True
        self._host.state.leave()
        timeout = 0.0
        if self._connection:
            self._connection.drain(monotonic() + grace, quiet)
            timeout = grace + quiet + self._close_seconds
        if self._reconnecting:
            # A balancer that has stopped reading must not keep the worker alive.
            asyncio.get_running_loop().call_later(timeout, self._reconnecting.cancel)

    async def _host_models(self) -> None:
        await self._host.run()
        self._leave(0.0, self._timing.quiet_before_leaving)

    def _id_among_peers(self) -> str | None:
        is_settled = self._connection and monotonic() >= self._peers_back_at
        return self._id if is_settled else None

    async def _stay_connected(self) -> None:
        reconnects = ReconnectBackoff(self._timing)
        while not self._stopping:
            self._answered_for, reason = 0.0, None
            try:
                await self._serve_one_connection()
            except (OSError, WebSocketException, ProtocolError, SettingsError, MemoryError) as error:
                reason = str(error) or type(error).__name__
            if self._stopping:
                return
            self._connection_failure = reason
            delay = reconnects.delay(self._answered_for, random.random())
            log.warning(
                "no connection to the balancer",
                addr=str(self._endpoint),
                reason=reason,
                retry_seconds=round(delay, 2),
            )
            await asyncio.sleep(delay)

    async def _serve_one_connection(self) -> None:
        # An id that the balancer still remembers would unroute both sockets.
        agent_id = uuid.uuid4().hex
        async with self._endpoint.connect(
            f"/api/v1/agent_socket/{agent_id}",
            # The balancer bounds what it forwards; a limit here would let one large job close
            # the socket under all the others.
            max_size=None,
            compression=None,
            # The library's pings wait for ever behind data that the peer does not read.
            ping_interval=None,
            open_timeout=self._timing.handshake,
            close_timeout=_CLOSE_SECONDS,
        ) as socket:
            try:
                async with asyncio.timeout(self._timing.handshake):
                    version = read_version(await socket.recv())
                if not self._stopping:
                    dialect = dialect_of(version)
                    log.info(
                        "connected", addr=str(self._endpoint), paddler=version[:20], dialect=dialect.name
                    )
                    self._connected_as(agent_id)
                    await self._serve(
                        Connection(socket, dialect, self._host, self._name, self._timing, self._questions)
                    )
            except BaseException:
                # A closing handshake would wait for a peer that has just failed.
                socket.transport.abort()
                raise

    def _connected_as(self, agent_id: str) -> None:
        if self._id is not None:
            self._host.observer.happened("reconnected")
            self._peers_back_at = monotonic() + self._timing.longest_reconnect
        self._id = agent_id

    async def _serve(self, connection: Connection) -> None:
        self._connection, self._connection_failure = connection, None
        try:
            await connection.run()
        finally:
            self._connection, self._answered_for = None, connection.answered_for
