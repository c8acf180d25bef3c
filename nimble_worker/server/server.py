"""Runs the API on a socket, from the first health check to the last reply."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from nimble_worker.core.errors import HungError, ModelError
from nimble_worker.core.logs import log
from nimble_worker.core.scorer import Scorer
from nimble_worker.core.settings import Settings
from nimble_worker.server.access import Access
from nimble_worker.server.app import create_app
from nimble_worker.server.jobs import Jobs
from nimble_worker.server.listener import MAX_CONNECTIONS, HttpServer, listen, url_of
from nimble_worker.server.playground import Route
from nimble_worker.server.shedding import Shedder

# What other models' jobs have after a fault, and what freeing the models has once time is up.
_LAST_SECONDS = 3.0


class Server:
    """Binds at once, so that a bad setting or a taken port is found before any model loads.

    `open_scorer` runs while the server already listens, and an error in it stops the server.
    """

    def __init__(
        self,
        open_scorer: Callable[[], Awaitable[Scorer]],
        settings: Settings,
        table_routes: Mapping[str, Route],
    ) -> None:
        access = Access.from_settings(settings)
        self._open_scorer = open_scorer
        self._jobs = Jobs(max_queue=settings.max_queue, deadline_seconds=settings.job_deadline_seconds)
        self._uvicorn = HttpServer(
            create_app(self._jobs, settings, access, table_routes),
            MAX_CONNECTIONS + settings.max_queue,
            # It would leave its refusals out of the log of requests.
            Shedder(self._jobs, access) if settings.log_level != "debug" else None,
        )
        # No job of a gateway's can hang, and its balancer may be about to come back.
        self._grace = settings.job_deadline_seconds if settings.balancer else settings.drain_grace_seconds
        self._socket = listen(settings.addr, "addr", access.check_listener)
        self.url = url_of(self._socket)
        self._fault: str | None = None

    def stop(self) -> None:
        """Take no new connection, and finish the accepted requests. Safe from any thread."""
        self._uvicorn.should_exit = True

    def fail(self, reason: str) -> None:
        """Stop, and have `run` raise ModelError: a new process gets a sound model."""
        self._fault = reason
        self.stop()

    async def run(self) -> bool:
        """False if it was stopped before it had a scorer, whose load may then still be under way."""
        log.info("listening", url=self.url)
        starting = asyncio.create_task(self._start())
        draining = asyncio.create_task(self._bound_the_stop())
        try:
            await self._uvicorn.serve([self._socket])
            if starting.done():
                starting.result()
        finally:
            starting.cancel()
            self._socket.close()
            try:
                if self._jobs.scorer:
                    await self._close(self._jobs.scorer, draining)
            finally:
                draining.cancel()
        if self._fault:
            raise ModelError(self._fault)
        log.info("stopped")
        return self._jobs.scorer is not None

    async def _bound_the_stop(self) -> None:
        while not self._uvicorn.should_exit:
            await asyncio.sleep(0.1)
        await asyncio.sleep(min(self._grace, _LAST_SECONDS) if self._fault else self._grace)
        self._jobs.abandon(self._fault or f"the server is stopping, and has waited {self._grace:g} seconds")

    async def _close(self, scorer: Scorer, draining: asyncio.Task[None]) -> None:
        closing = asyncio.create_task(scorer.close())
        if not self._fault:
            await asyncio.wait([closing, draining], return_when=asyncio.FIRST_COMPLETED)
        if not (await asyncio.wait([closing], timeout=_LAST_SECONDS))[0]:
            closing.cancel()
            raise HungError(self._fault or "a run had not ended when the time to stop was up")
        closing.result()

    async def _start(self) -> None:
        try:
            self._jobs.start(await self._open_scorer())
        except Exception:
            self.stop()
            raise
        log.info("started", playground=self.url)
