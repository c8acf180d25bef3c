"""Runs the API on a socket, from the first health check to the last reply."""

import asyncio
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from nimble_worker.api.access import Access
from nimble_worker.api.app import create_app
from nimble_worker.api.backend import Backend
from nimble_worker.api.connections import IDLE_SECONDS, HttpConnection
from nimble_worker.decisions.errors import SettingsError
from nimble_worker.logs import log
from nimble_worker.settings import Settings

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:/\s]+)):(?P<port>[0-9]{1,5})")


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the command's. Uvicorn would raise them again, and a clean stop would look a crash."""
        yield


class Server:
    """Binds at once, so that a bad setting or a taken port is found before any model loads."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        access = Access.from_settings(settings)
        config = uvicorn.Config(
            create_app(backend, settings, access),
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        self._backend, self._uvicorn = backend, _Uvicorn(config)
        self._socket = _bound(settings.addr, access)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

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


def _bound(address: str, access: Access) -> socket.socket:
    found = _ADDRESS.fullmatch(address)
    if found is None or int(found["port"]) > 65535:
        raise SettingsError(f"addr: {address!r} is not HOST:PORT, such as 127.0.0.1:8070")
    try:
        places = socket.getaddrinfo(
            found["ipv6"] or found["name"], int(found["port"]), type=socket.SOCK_STREAM
        )
        # IPv4 first: for "localhost", that is where every client looks.
        family, kind, protocol, _, place = min(places, key=lambda place: place[0] != socket.AF_INET)
        access.check_listener(str(place[0]))
        # asyncio turns off Nagle's algorithm only on a socket that names TCP as its protocol.
        return socket.socket(family, kind, protocol, socket.create_server(place, family=family).detach())
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "the host name is not known"
        raise SettingsError(f"addr: cannot listen on {address}: {reason}") from error
