"""A compressed body's bytes, at a cost that is bounded by their size."""

import sys
import zlib

from nimble_worker.server.errors import RequestError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Gzip's members or zstd's frames. bgzip cuts the largest body into 643.
MAX_MEMBERS = 4096
# What the input may have beyond twice its output. A zstd block gives nothing until all of it is read.
_SLACK_BYTES = 2**18
_STEP_BYTES = 2**14


def decompressed(packed: bytes, encoding: str, most: int) -> bytes | None:
    """None once it is known to be more than `most` bytes."""
    pieces: list[bytes] = []
    size = members = 0
    member = None
    try:
        for start in range(0, len(packed), _STEP_BYTES):
            if start > 2 * size + _SLACK_BYTES:
                raise _unreadable(
                    f"has more than {_SLACK_BYTES} bytes of {encoding} that hold next to nothing"
                )
            rest = packed[start : start + _STEP_BYTES]
            # Zeros may follow a gzip member.
            while rest := rest.lstrip(b"\0") if members and not member and encoding == "gzip" else rest:
                if member is None:
                    if (members := members + 1) > MAX_MEMBERS:
                        raise _unreadable(
                            f"has more than the limit of {MAX_MEMBERS} {encoding} members or frames"
                        )
                    member = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(wbits=31)
                pieces.append(member.decompress(rest, most + 1 - size))
                if (size := size + len(pieces[-1])) > most:
                    return None
                rest, member = (member.unused_data, None) if member.eof else (b"", member)
        if member is None:
            return b"".join(pieces)
    except (zlib.error, zstd.ZstdError):
        pass
    raise _unreadable(f"is cut off, or is not {encoding} as Content-Encoding says")


def _unreadable(reason: str) -> RequestError:
    return RequestError("invalid_request", f"the body {reason}")
