"""HTTP connections that a stalled client cannot keep open, or keep from a client that works."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

if TYPE_CHECKING:
    from nimble_worker.server.admission import Admission
    from nimble_worker.server.shedding import PlainRequest, Shedder

# Longer than clients and load balancers keep an idle connection, so that they close it first.
IDLE_SECONDS = 75
STOPPING_SECONDS = 10
# Replies that clients have yet to read, together.
MAX_UNREAD_BYTES = 256 * 2**20
# The key in a request's scope of what to call just before its jobs take their places.
ARRIVED = "arrived"
# A client that sends less than this is not making progress.
_STEP_BYTES = 2**14


class HttpConnection(H11Protocol):
    """Uvicorn waits for ever for a request's headers, and for a client to read its reply.

    Such a client would hold a descriptor and the reply's memory, and keep the server from
    stopping. Unlike httptools, h11 bounds the size of headers.
    """

    shedder: "Shedder | None" = None
    # When its client last began a request, sent much of one, or was answered.
    progress_at = 0.0
    _received = 0
    _is_stopping = False
    # A request that h11 has not seen, as it may be refused once its body is here.
    _held: "tuple[PlainRequest, bytes] | None" = None
    # The queue that counts on this connection's request. Or a burst would all pass for its last place.
    _expected_by: "Admission | None" = None

    @property
    def awaits_client(self) -> bool:
        return not self._has_request or self.cycle.more_body or self.flow.write_paused

    @property
    def _has_request(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._progressed()

    def data_received(self, data: bytes) -> None:
        if not self._received or self._received % _STEP_BYTES + len(data) >= _STEP_BYTES:
            self.progress_at = monotonic()
        self._received += len(data)
        if self.shedder is None or (data := self._unless_refused(self.shedder, data)):
            super().data_received(data)
            if self._expected_by and self.scope:
                self.scope[ARRIVED] = self._arrived  # type: ignore[literal-required]

    def connection_lost(self, exc: Exception | None) -> None:
        self._arrived()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._arrived()
        self._progressed()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        unread = [each for each in self.connections if isinstance(each, HttpConnection) and each._unread]
        total = sum(each._unread for each in unread)
        for each in sorted(unread, key=lambda each: each.progress_at):
            if total > MAX_UNREAD_BYTES and each is not self:
                total -= each._unread
                each.transport.abort()

    def shutdown(self) -> None:
        self._is_stopping = True
        self._progressed()
        self._let_go()
        self.shedder = None
        super().shutdown()

    def send_400_response(self, msg: str) -> None:
        """A body can break after its request's reply, or just before: only one of the two is sent."""
        if self._has_request:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:
            self.transport.close()

    def drop_if_stalled(self, now: float) -> None:
        # The routes time an upload.
        self._let_go()
        is_due = now - self.progress_at > (STOPPING_SECONDS if self._is_stopping else IDLE_SECONDS)
        # The upload and the job have deadlines of their own.
        if is_due and (not self._has_request or self.flow.write_paused):
            self.transport.abort()

    @property
    def _unread(self) -> int:
        return self.transport.get_write_buffer_size()

    def _let_go(self) -> None:
        if self._held:
            (_, data), self._held = self._held, None
            super().data_received(data)

    def _arrived(self) -> None:
        if self._expected_by:
            self._expected_by.expected.discard(self)
            self._expected_by = None

    def _progressed(self) -> None:
        self.progress_at, self._received = monotonic(), 0

    def _unless_refused(self, shedder: "Shedder", data: bytes) -> bytes:
        """What h11 is to read."""
        if self._held:
            request, data, self._held = self._held[0], self._held[1] + data, None
        elif (found := shedder.plain_request(data)) and self._is_between_requests:
            request = found
            self._unset_keepalive_if_required()
        else:
            return data
        if len(data) < request.size:
            self._held = request, data
            return b""
        if len(data) > request.size or (queue := shedder.queue_of(request, data)) is None:
            return data
        if not queue.will_be_full:
            queue.expected.add(self)
            self._expected_by = queue
            return data
        self.transport.write(shedder.refusal(request, queue))
        self._progressed()
        if request.closes:
            self.transport.close()
        return b""

    @property
    def _is_between_requests(self) -> bool:
        is_idle = self.conn.their_state is h11.IDLE and not self.conn.trailing_data[0]
        return is_idle and not self.flow.write_paused
