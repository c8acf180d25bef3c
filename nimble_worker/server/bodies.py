"""Reads a request's body within its limits of size, time and memory."""

import asyncio
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.requests import Request

from nimble_worker.core.job import MAX_DOCUMENT_SIZE
from nimble_worker.server.errors import RequestError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = MAX_DOCUMENT_SIZE
LARGE_BODY_BYTES = 2**18
MAX_HELD_BYTES = 256 * 2**20
# And one more for each LARGE_BODY_BYTES that arrive.
UPLOAD_SECONDS = 30.0

# Told a body's size each time that it grows. Raises if there is no room for that.
Hold = Callable[[int], None]


class BodyMemory:
    """Bounds what large bodies hold together. Small ones are bounded by their count alone."""

    def __init__(self) -> None:
        self._held = 0

    @contextmanager
    def share(self) -> Iterator[Hold]:
        own = 0

        def hold(size: int) -> None:
            nonlocal own
            if size <= max(own, LARGE_BODY_BYTES):
                return
            if self._held + size - own > MAX_HELD_BYTES:
                raise RequestError(
                    "overloaded",
                    f"the server holds its limit of {MAX_HELD_BYTES} bytes of large jobs; "
                    "send this one again shortly",
                    retryable=True,
                )
            self._held, own = self._held + size - own, size

        try:
            yield hold
        finally:
            self._held -= own


@dataclass(frozen=True)
class Body:
    data: bytes
    encoding: str
    content_type: str = ""

    @property
    def is_multipart(self) -> bool:
        return self.content_type.lower().startswith("multipart/")

    def decompressed(self) -> bytes:
        """Stops at the limit, however far the data would expand. It blocks, so call it in a thread."""
        if self.encoding == "identity":
            return self.data
        packed = io.BytesIO(self.data)
        try:
            with zstd.ZstdFile(packed) if self.encoding == "zstd" else gzip.GzipFile(fileobj=packed) as file:
                data = file.read(MAX_BODY_BYTES + 1)
        except (OSError, EOFError, zlib.error, zstd.ZstdError):
            raise RequestError(
                "invalid_request", f"the body is cut off, or is not {self.encoding} as Content-Encoding says"
            ) from None
        if len(data) > MAX_BODY_BYTES:
            raise _too_large("the body, once decompressed,")
        return data


async def read_body(request: Request, hold: Hold) -> Body:
    encoding = ",".join(request.headers.getlist("content-encoding")).lower() or "identity"
    if encoding not in ("identity", "gzip", "zstd"):
        raise RequestError("unsupported_media_type", "Content-Encoding must be zstd, gzip, or absent")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large("the body")
    data = bytearray()
    try:
        # A stalled upload would otherwise hold its place in the queue for ever.
        due = asyncio.get_running_loop().time() + UPLOAD_SECONDS
        async with asyncio.timeout_at(due) as timer:
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise _too_large("the body")
                # Counted as it arrives, so that a length which is only announced takes no one's room.
                hold(len(data))
                if len(data) > LARGE_BODY_BYTES:
                    timer.reschedule(due + len(data) / LARGE_BODY_BYTES)
    except TimeoutError:
        allowed = f"{UPLOAD_SECONDS:g} seconds, and one more for each {LARGE_BODY_BYTES} bytes"
        raise RequestError(
            "request_timeout", f"the body did not arrive within {allowed}", retryable=True
        ) from None
    return Body(bytes(data), encoding, request.headers.get("content-type", ""))


def _too_large(subject: str) -> RequestError:
    return RequestError("body_too_large", f"{subject} is larger than the limit of {MAX_BODY_BYTES} bytes")
