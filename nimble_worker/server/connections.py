"""HTTP connections that a stalled client cannot keep open."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

# Longer than clients and load balancers keep an idle connection, so that they close it first.
IDLE_SECONDS = 75
# Within the 30 seconds that Kubernetes allows by default between SIGTERM and SIGKILL.
STOPPING_SECONDS = 10


class HttpConnection(H11Protocol):
    """Uvicorn waits for ever for a request's headers, and for a client to read its reply.

    Such a client would hold a descriptor and the reply's memory, and keep the server from
    stopping. Unlike httptools, h11 bounds the size of headers.
    """

    _is_stopping = False
    _watch: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_watch()

    def on_response_complete(self) -> None:
        self._restart_watch()
        super().on_response_complete()

    def shutdown(self) -> None:
        self._is_stopping = True
        self._restart_watch()
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._watch:
            self._watch.cancel()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        """A body can break after its request's reply, or just before: only one of the two is sent."""
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:
            self.transport.close()

    def _restart_watch(self) -> None:
        if self._watch:
            self._watch.cancel()
        seconds = STOPPING_SECONDS if self._is_stopping else IDLE_SECONDS
        self._watch = self.loop.call_later(seconds, self._drop_if_stalled)

    def _drop_if_stalled(self) -> None:
        if self.cycle and not self.cycle.response_complete and not self.flow.write_paused:
            # The upload and the job have deadlines of their own.
            self._restart_watch()
        else:
            self.transport.abort()
