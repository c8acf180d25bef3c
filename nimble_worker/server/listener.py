"""A listening socket, and uvicorn set up as each of this project's servers needs it."""

import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from nimble_worker.core.errors import SettingsError
from nimble_worker.server.connections import IDLE_SECONDS, HttpConnection

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:/\s]+)):(?P<port>[0-9]{1,5})")


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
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

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the command's. Uvicorn would raise them again, and a clean stop would look a crash."""
        yield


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
