"""Runs the API on a socket, from the first health check to the last reply."""

import asyncio

from nimble_worker.core.logs import log
from nimble_worker.core.settings import Settings
from nimble_worker.server.access import Access
from nimble_worker.server.app import create_app
from nimble_worker.server.backend import Backend
from nimble_worker.server.listener import HttpServer, listen, url_of


class Server:
    """Binds at once, so that a bad setting or a taken port is found before any model loads."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        access = Access.from_settings(settings)
        self._backend, self._uvicorn = backend, HttpServer(create_app(backend, settings, access))
        self._socket = listen(settings.addr, "addr", access.check_listener)
        self.url = url_of(self._socket)

    def stop(self) -> None:
        """Take no new connection, and finish the accepted requests. Safe from any thread."""
        self._uvicorn.should_exit = True

    async def run(self) -> None:
        log.info("listening", url=self.url)
        starting = asyncio.create_task(self._start())
        try:
            await self._uvicorn.serve([self._socket])
            if starting.done():
                starting.result()
        finally:
            starting.cancel()
            self._socket.close()
            await self._backend.close()
        log.info("stopped")

    async def _start(self) -> None:
        try:
            await self._backend.start()
        except Exception:
            self.stop()
            raise
        log.info("started", playground=self.url)
