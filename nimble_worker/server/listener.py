"""A listening socket, and uvicorn set up as each of this project's servers needs it."""

import asyncio
import heapq
import itertools
import math
import os
import re
import select
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, cast

import uvicorn
from starlette.types import ASGIApp

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.logs import log
from nimble_worker.server.connections import IDLE_SECONDS, HttpConnection

if TYPE_CHECKING:
    from nimble_worker.server.shedding import Shedder

MAX_CONNECTIONS = 2048
# For a model's files and the sockets to a balancer.
_SPARE_DESCRIPTORS = 128
# A connection that has waited this long for its client may have to make way for a new one.
_STALLED_SECONDS = 0.5
_PAUSE_SECONDS = 0.05
_WARNING_SECONDS = 60
# With so many being opened, a further connection is opened only if its job has a place.
_SURGE = 64
# Before the open connections have a turn.
_ACCEPTED_AT_ONCE = 1024

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:/\s]+)):(?P<port>[0-9]{1,5})")


class HttpServer(uvicorn.Server):
    """It accepts connections itself: asyncio sets them no limit, and logs each one that it cannot accept."""

    def __init__(self, app: ASGIApp, max_connections: int = 64, shedder: "Shedder | None" = None) -> None:
        config = uvicorn.Config(
            app,
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)
        self._limit, self._shedder = _within_descriptors(max_connections), shedder
        self._connections = cast(set[HttpConnection], self.server_state.connections)
        self._opening: set[asyncio.Task[None]] = set()
        self._warned_at = -math.inf

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the command's. Uvicorn would raise them again, and a clean stop would look a crash."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in sockets or ()]
        self._sweeping = asyncio.create_task(self._drop_stalled())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.wait([*self._accepting, *self._opening])
        try:
            await super().shutdown(sockets)
        finally:
            self._sweeping.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen(self.config.backlog)
        for count in itertools.count(1):
            if count % _ACCEPTED_AT_ONCE == 0:
                await asyncio.sleep(0)
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:
                continue
            except OSError as error:
                self._make_room(error.strerror or "an error")
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            if self._opening and _has_hung_up(client):
                # Reading a backlog of abandoned requests would keep the next ones waiting until they are too.
                client.close()
                continue
            if self._shedder and self._is_crowded and self._shedder.refuse_unopened(client):
                continue
            self._opening.add(opening := asyncio.create_task(self._open(client)))
            opening.add_done_callback(self._opening.discard)
            if len(self._connections) + len(self._opening) > self._limit:
                await asyncio.wait(self._opening)
            # Meanwhile, the kernel keeps further clients waiting.
            while len(self._connections) > self._limit:
                has_room = self._make_room(f"the limit of {self._limit} connections is reached")
                await asyncio.sleep(0 if has_room else _PAUSE_SECONDS)

    @property
    def _is_crowded(self) -> bool:
        opening = len(self._opening)
        return opening >= _SURGE or len(self._connections) + opening >= self._limit

    async def _open(self, client: socket.socket) -> None:
        connection = HttpConnection(self.config, self.server_state, self.lifespan.state)
        connection.shedder = self._shedder
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client)
        except OSError:
            client.close()
        finally:
            if self._shedder:
                self._shedder.opened(client)

    def _make_room(self, reason: str) -> bool:
        now = monotonic()
        if now - self._warned_at > _WARNING_SECONDS:
            self._warned_at = now
            log.warning("new connections must wait, and stalled ones are closed", reason=reason)
        stalled = [
            each
            for each in self._connections
            if now - each.progress_at > _STALLED_SECONDS and each.awaits_client
        ]
        # Several at a time, as finding them takes a look at all.
        for connection in heapq.nsmallest(1 + self._limit // 64, stalled, key=lambda each: each.progress_at):
            connection.transport.abort()
        return bool(stalled)

    async def _drop_stalled(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            now = monotonic()
            for connection in [*self._connections]:
                connection.drop_if_stalled(now)


def _has_hung_up(client: socket.socket) -> bool:
    if sys.platform != "linux":
        return False
    events = select.poll()
    events.register(client, select.POLLRDHUP)
    return bool(events.poll(0))


def _within_descriptors(connections: int) -> int:
    if sys.platform == "win32":
        return connections
    import resource

    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed == resource.RLIM_INFINITY:
        return connections
    return min(connections, max(allowed - _SPARE_DESCRIPTORS, allowed // 2))


def listen(address: str, setting: str, check_host: Callable[[str], None] | None = None) -> socket.socket:
    found = _ADDRESS.fullmatch(address)
    if found is None or int(found["port"]) > 65535:
        raise SettingsError(f"{setting}: {address!r} is not HOST:PORT, such as 127.0.0.1:8070")
    try:
        places = socket.getaddrinfo(
            found["ipv6"] or found["name"], int(found["port"]), type=socket.SOCK_STREAM
        )
        # IPv4 first: for "localhost", that is where every client looks.
        family, kind, protocol, _, place = min(places, key=lambda place: place[0] != socket.AF_INET)
        if check_host:
            check_host(str(place[0]))
        # asyncio turns off Nagle's algorithm only on a socket that names TCP as its protocol.
        return socket.socket(family, kind, protocol, socket.create_server(place, family=family).detach())
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "the host name is not known"
        raise SettingsError(f"{setting}: cannot listen on {address}: {reason}") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
