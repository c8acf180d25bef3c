"""Refuses a plain job whose queue is full straight from its bytes.

On its way through h11 and the routes, a refusal costs a fifth of a small model's job, so that ten times
the capacity would leave the model nothing. Any request that is not plain goes that way all the same.
"""

import asyncio
import json
import re
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from http import HTTPStatus
from random import getrandbits

from nimble_worker.core.errors import NimbleError
from nimble_worker.server.access import Access
from nimble_worker.server.admission import Admission, queue_full
from nimble_worker.server.bodies import SMALL_BODY_BYTES
from nimble_worker.server.envelope import REQUEST_ID_HEADERS, SAFE_ID
from nimble_worker.server.errors import error_response
from nimble_worker.server.jobs import Jobs

_HEAD = re.compile(
    r"POST (?P<path>/v1/(?:systemone|chat/completions|decisions)|/classify|/"
    r"|(?:/tasks/(?P<task>[\w.-]+))?/predict) HTTP/1\.1(?:\r\n[A-Za-z0-9-]+: [ -~]*)+",
    re.ASCII,
)
_LONGEST_HEAD = 4096
# In a flood, the event loop rests, so that refusals come in batches. Waking for each one takes the
# processor and its cache from the model, and doubles its cost.
_FLOOD_GAP_SECONDS, _FLOOD_REFUSALS = 0.002, 32
_WORK_SECONDS, _REST_SECONDS = 0.001, 0.02
_NOT_PLAIN = frozenset({"transfer-encoding", "content-encoding", "expect", "upgrade", "origin"})


@dataclass(frozen=True, slots=True)
class PlainRequest:
    path: str
    task: str | None
    body_at: int
    size: int
    closes: bool
    request_id: bytes


class Shedder:
    def __init__(self, jobs: Jobs, access: Access) -> None:
        self._jobs, self._access = jobs, access
        # A client sends much the same head each time.
        self._read_head = lru_cache(1024)(self._parsed)
        self._refused_at: deque[float] = deque(maxlen=_FLOOD_REFUSALS)
        self._will_rest = False
        self._unopened: dict[socket.socket, Admission] = {}

    def plain_request(self, data: bytes) -> PlainRequest | None:
        """The request that `data` starts with, if it is plain."""
        end = data.find(b"\r\n\r\n", 0, _LONGEST_HEAD)
        return self._read_head(data[:end]) if end > 0 else None

    def refusal(self, request: PlainRequest, queue: Admission) -> bytes:
        self._jobs.metrics.count_refusal()
        self._refused_at.append(time.monotonic())
        if not self._will_rest and self._is_flooded:
            self._will_rest = True
            asyncio.get_running_loop().call_later(_WORK_SECONDS, self._rest)
        request_id = request.request_id or b"%032x" % getrandbits(128)
        return request_id.join(_reply(request.path, queue.limit, request.closes))

    def refuse_unopened(self, client: socket.socket) -> bool:
        """In a surge, clients connect faster than their connections can be opened.

        So one whose queue is full is refused and closed as it is. Another keeps its place until `opened`.
        """
        try:
            data = client.recv(_LONGEST_HEAD + SMALL_BODY_BYTES, socket.MSG_PEEK)
        except OSError:
            return False
        request = self.plain_request(data)
        if not request or len(data) != request.size or not (queue := self.queue_of(request, data)):
            return False
        if not queue.will_be_full:
            queue.expected.add(client)
            self._unopened[client] = queue
            return False
        with client, suppress(OSError):
            # Unread bytes would turn the close into a reset, which can overtake the reply.
            client.recv(len(data))
            client.send(self.refusal(replace(request, closes=True), queue))
        return True

    def opened(self, client: socket.socket) -> None:
        if queue := self._unopened.pop(client, None):
            queue.expected.discard(client)

    def queue_of(self, request: PlainRequest, data: bytes) -> Admission | None:
        queues = self._jobs.queues
        if queues is None or queues.only:
            return queues.only if queues else None
        if request.path.endswith(("/", "/predict")):
            return queues.of(request.task)
        if rb"\"model\"" in data:
            # A chat message may be a job that names a task of its own.
            return None
        try:
            task = json.loads(data[request.body_at :]).get("model")
        except (ValueError, AttributeError, RecursionError):
            return None
        return queues.of(task) if isinstance(task, str | None) else None

    @property
    def _is_flooded(self) -> bool:
        """Never with several tasks, as a rest would delay those whose queues are empty."""
        times, queues = self._refused_at, self._jobs.queues
        is_fast = len(times) == _FLOOD_REFUSALS and times[-1] - times[0] < len(times) * _FLOOD_GAP_SECONDS
        return is_fast and queues is not None and queues.only is not None

    def _rest(self) -> None:
        time.sleep(_REST_SECONDS)
        self._will_rest = False

    def _parsed(self, head: bytes) -> PlainRequest | None:
        if not (found := _HEAD.fullmatch(text := head.decode("latin-1"))):
            return None
        lines = [line.split(":", 1) for line in text.split("\r\n")[1:]]
        headers = {name.lower(): value.strip() for name, value in lines}
        length, connection = (
            headers.get("content-length", ""),
            headers.get("connection", "keep-alive").lower(),
        )
        if len(headers) < len(lines) or _NOT_PLAIN & headers.keys() or "host" not in headers:
            return None
        if (
            not length.isdigit()
            or int(length) > SMALL_BODY_BYTES
            or connection not in ("keep-alive", "close")
        ):
            return None
        try:
            self._access.check_request(headers)
        except NimbleError:
            return None
        offered = headers.get("x-request-id", "")
        request_id = offered.encode() if SAFE_ID.fullmatch(offered) else b""
        body_at = len(head) + 4
        return PlainRequest(
            found["path"], found["task"], body_at, body_at + int(length), connection == "close", request_id
        )


@lru_cache(256)
def _reply(path: str, limit: int, closes: bool) -> list[bytes]:
    """In pieces, between which the request's id goes."""
    response = error_response(queue_full(limit), path)
    response.headers.update(dict.fromkeys(REQUEST_ID_HEADERS, "\0") | {"x-content-type-options": "nosniff"})
    if closes:
        response.headers["connection"] = "close"
    status = HTTPStatus(response.status_code)
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode()
    head += b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
    return (b"%s\r\n%s" % (head, response.body)).split(b"\0")
