"""Reads a request's body within its limits of size and time."""

import asyncio
import gzip
import io
import sys
import zlib
from dataclasses import dataclass

from starlette.requests import Request

from nimble_worker.api.errors import RequestError
from nimble_worker.decisions.job import MAX_JOB_SIZE

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = MAX_JOB_SIZE
UPLOAD_SECONDS = 30.0


@dataclass(frozen=True)
class Body:
    data: bytes
    encoding: str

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


async def read_body(request: Request) -> Body:
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise RequestError(
            "unsupported_media_type",
            "the body is multipart, as with images; send JSON, as the models here read text only",
        )
    encoding = ",".join(request.headers.getlist("content-encoding")).lower() or "identity"
    if encoding not in ("identity", "gzip", "zstd"):
        raise RequestError("unsupported_media_type", "Content-Encoding must be zstd, gzip, or absent")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large("the body")
    data = bytearray()
    try:
        # A stalled upload would otherwise hold its place in the queue for ever.
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise _too_large("the body")
    except TimeoutError:
        raise RequestError(
            "request_timeout", f"the body did not arrive within {UPLOAD_SECONDS:g} seconds", retryable=True
        ) from None
    return Body(bytes(data), encoding)


def _too_large(subject: str) -> RequestError:
    return RequestError("body_too_large", f"{subject} is larger than the limit of {MAX_BODY_BYTES} bytes")
