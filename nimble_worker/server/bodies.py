"""Reads a request's body within its limits of size, time and memory."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic

from starlette.requests import Request

from nimble_worker.core.errors import OverloadedError
from nimble_worker.core.job import MAX_DOCUMENT_SIZE
from nimble_worker.server.errors import RequestError

MAX_BODY_BYTES = MAX_DOCUMENT_SIZE
SMALL_BODY_BYTES = 2**13
LARGE_BODY_BYTES = 2**18
MAX_HELD_BYTES = 256 * 2**20
# And one more for each LARGE_BODY_BYTES that arrive.
UPLOAD_SECONDS = 30.0
# An upload that has not grown by a step in this time gives its memory up to any body that needs it.
STALLED_SECONDS = 2.0
_STEP_BYTES = 2**16

# A few references can spell a huge schema. The escapes are those that could hide one.
_REFERENCE = re.compile(rb"\$ref|\\u00[267]")


@dataclass(eq=False)
class Share:
    """One body's memory. It has a `timer` while it arrives."""

    size: int = 0
    grew_at: float = 0.0
    timer: asyncio.Timeout | None = None


class BodyMemory:
    """Bounds what bodies hold together. Only large ones are refused: small ones are bounded in number."""

    def __init__(self) -> None:
        self._held = 0
        self._shares: set[Share] = set()

    @contextmanager
    def share(self) -> Iterator[Share]:
        self._shares.add(share := Share())
        try:
            yield share
        finally:
            self._shares.remove(share)
            self._held -= share.size

    def hold(self, share: Share, size: int) -> None:
        if (more := size - share.size) <= 0:
            return
        if not share.size or size // _STEP_BYTES > share.size // _STEP_BYTES:
            share.grew_at = monotonic()
        if self._held + more > MAX_HELD_BYTES:
            self._end_stalled_uploads(but=share)
        if self._held + more > MAX_HELD_BYTES and size > LARGE_BODY_BYTES:
            raise OverloadedError(
                f"the server holds its limit of {MAX_HELD_BYTES} bytes of jobs; send this one again shortly"
            )
        self._held, share.size = self._held + more, size

    def _end_stalled_uploads(self, but: Share) -> None:
        stalled_before = monotonic() - STALLED_SECONDS
        for share in self._shares - {but}:
            if share.timer and share.size and share.grew_at < stalled_before and not share.timer.expired():
                share.timer.reschedule(0)
                self._held, share.size, share.timer = self._held - share.size, 0, None


@dataclass(frozen=True)
class Body:
    data: bytes
    encoding: str
    content_type: str = ""

    @property
    def is_multipart(self) -> bool:
        return self.content_type.lower().startswith("multipart/")

    @property
    def is_small(self) -> bool:
        """Whether reading it takes about as long as going to a thread and back would."""
        return len(self.data) <= SMALL_BODY_BYTES and not _REFERENCE.search(self.data)


async def read_body(request: Request, memory: BodyMemory, share: Share, most: int = MAX_BODY_BYTES) -> Body:
    encoding = ",".join(request.headers.getlist("content-encoding")).lower() or "identity"
    if encoding not in ("identity", "gzip", "zstd"):
        raise RequestError("unsupported_media_type", "Content-Encoding must be zstd, gzip, or absent")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large("the body", most)
    data = bytearray()
    try:
        due = asyncio.get_running_loop().time() + UPLOAD_SECONDS
        async with asyncio.timeout_at(due) as share.timer:
            async for chunk in request.stream():
                data += chunk
                if len(data) > most:
                    raise too_large("the body", most)
                # Counted as it arrives, so that a length which is only announced takes no one's room.
                memory.hold(share, len(data))
                if len(data) > LARGE_BODY_BYTES and share.timer:
                    share.timer.reschedule(due + len(data) / LARGE_BODY_BYTES)
    except TimeoutError:
        allowed = f"{UPLOAD_SECONDS:g} seconds, and one more for each {LARGE_BODY_BYTES} bytes"
        fault = (
            f"did not arrive within {allowed}" if share.timer else "stalled while others needed its memory"
        )
        raise RequestError("request_timeout", f"the body {fault}", retryable=True) from None
    finally:
        share.timer = None
    return Body(bytes(data), encoding, request.headers.get("content-type", ""))


def too_large(subject: str, most: int = MAX_BODY_BYTES) -> RequestError:
    return RequestError("body_too_large", f"{subject} is larger than the limit of {most} bytes")
