"""Parses an image file's blocks, decoding nothing: is the file whole, and how large is its picture?

Pillow cannot do this. It opens a JPEG or GIF that is cut off, limits neither scans nor blocks, and fails
a sound PNG with a large profile. So it is given only the blocks that hold the first picture.
"""

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.images.sizes import Size

Format = Literal["PNG", "JPEG", "WebP", "GIF"]

# Far more than an encoder writes, and few enough to parse in a fraction of a second.
MAX_BLOCKS = 2**18
# A progressive JPEG has about ten scans, and each is a pass over the whole picture.
MAX_SCANS = 64

_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# Comments and application data, but for JFIF's and Adobe's, which say how colours are coded.
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}
_ORIENTATION_TAG = 0x0112


@dataclass(frozen=True, slots=True)
class Container:
    """`size` is as stored, before EXIF's `orientation`. `stripped` is a file with the first picture alone."""

    format: Format
    size: Size
    stripped: bytes = field(repr=False)
    orientation: int = 1
    animated: bool = False


def read_container(data: bytes, at: Location) -> Container:
    parsers: dict[Format, tuple[bytes, Callable[[bytes], Container]]] = {
        "PNG": (rb"\x89PNG\r\n\x1a\n", _png),
        "JPEG": (rb"\xff\xd8\xff", _jpeg),
        "WebP": (rb"(?s)RIFF....WEBP", _webp),
        "GIF": (rb"GIF8[79]a", _gif),
    }
    for name, (signature, parse) in parsers.items():
        if re.match(signature, data):
            try:
                return parse(data)
            except (EOFError, IndexError, struct.error):
                raise InvalidJobError(
                    at, f"is a {name} file that is cut off after {len(data)} bytes"
                ) from None
            except ValueError as error:
                raise InvalidJobError(at, f"is a damaged {name} file: {error}") from None
    raise InvalidJobError(at, "is not a PNG, JPEG, WebP or GIF file")


def _blocks() -> Iterator[int]:
    yield from range(MAX_BLOCKS)
    raise ValueError(f"it has more than {MAX_BLOCKS} blocks")


def _read(data: bytes, start: int, length: int) -> bytes:
    if start + length > len(data):
        raise EOFError
    return data[start : start + length]


def _png(data: bytes) -> Container:
    kept, at, orientation, animated = [data[:8]], 8, 1, False
    for number in _blocks():
        length, kind = struct.unpack_from(">I4s", data, at)
        chunk = _read(data, at, length + 12)
        at += len(chunk)
        if (kind == b"IHDR") != (number == 0):
            raise ValueError("its header is missing or repeated")
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"):
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise ValueError("a checksum is wrong")
            kept.append(chunk)
        elif kind == b"eXIf":
            orientation = _orientation(chunk[8:-4])
        elif kind == b"acTL":
            animated = int.from_bytes(chunk[8:12]) > 1
        if kind == b"IEND":
            break
    return Container("PNG", Size(*struct.unpack_from(">II", data, 16)), b"".join(kept), orientation, animated)


def _jpeg(data: bytes) -> Container:
    kept, at, size, orientation, scans = [data[:2]], 2, None, None, 0
    for _ in _blocks():
        start = _next_marker(data, at)
        marker = data[start + 1]
        if marker == 0xD9:
            break
        segment = _read(data, start, 2 + max(2, *struct.unpack_from(">H", data, start + 2)))
        at = start + len(segment)
        if marker in _JPEG_FRAMES:
            if size is not None:
                raise ValueError("its header is repeated")
            size = Size(*reversed(struct.unpack_from(">HH", segment, 5)))
        elif marker == 0xE1 and segment.startswith(b"Exif\0", 4):
            orientation = orientation or _orientation(segment[10:])
        elif marker == 0xDA:
            at, scans = _next_marker(data, at), scans + 1
            if scans > MAX_SCANS:
                raise ValueError(f"it has more than {MAX_SCANS} scans")
        if marker not in _JPEG_METADATA:
            kept.append(data[start:at])
    if size is None or not scans:
        raise ValueError("it holds no picture")
    return Container("JPEG", size, b"".join([*kept, b"\xff\xd9"]), orientation or 1)


def _next_marker(data: bytes, at: int) -> int:
    found = _JPEG_MARKER.search(data, at)
    if found is None:
        raise EOFError
    return found.start()


def _webp(data: bytes) -> Container:
    data = _read(data, 0, 8 + int.from_bytes(data[4:8], "little"))
    at, size, orientation, frames = 12, None, 1, 0
    for _ in _blocks():
        if at >= len(data):
            break
        kind, length = struct.unpack_from("<4sI", data, at)
        body = _read(data, at + 8, length)
        at += 8 + length + length % 2
        size = size or _webp_size(kind, body)
        frames += kind == b"ANMF"
        if kind == b"EXIF":
            orientation = _orientation(body)
    if size is None:
        raise ValueError("it holds no picture")
    return Container("WebP", size, data, orientation, frames > 1)


def _webp_size(kind: bytes, body: bytes) -> Size:
    if kind == b"VP8X":
        return Size(*(1 + int.from_bytes(side, "little") for side in struct.unpack_from("3s3s", body, 4)))
    if kind == b"VP8L":
        (bits,) = struct.unpack_from("<I", body, 1)
        return Size(1 + (bits & 0x3FFF), 1 + (bits >> 14 & 0x3FFF))
    if kind == b"VP8 ":
        return Size(*(side & 0x3FFF for side in struct.unpack_from("<HH", body, 6)))
    raise ValueError("its header is missing")


def _gif(data: bytes) -> Container:
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at, frames, blocks = 13 + _gif_palette_bytes(flags), 0, _blocks()
    screen, control, first = data[:at], b"", b""
    for _ in blocks:
        start, kind = at, data[at : at + 1]
        if kind == b";":
            break
        if kind == b",":
            left, top, columns, rows, flags = struct.unpack_from("<4HB", data, at + 1)
            at = _skip_gif_sub_blocks(data, at + 11 + _gif_palette_bytes(flags), blocks)
            if not frames:
                first, width, height = data[start:at], max(width, left + columns), max(height, top + rows)
            frames += 1
        elif kind == b"!":
            at = _skip_gif_sub_blocks(data, at + 2, blocks)
            if data[start + 1] == 0xF9 and not frames:  # it names the transparent colour
                control = data[start:at]
        else:
            at += len(_read(data, at, 1))  # some encoders leave a stray byte between blocks
    if not frames:
        raise ValueError("it holds no picture")
    return Container("GIF", Size(width, height), screen + control + first + b";", animated=frames > 1)


def _gif_palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0


def _skip_gif_sub_blocks(data: bytes, at: int, blocks: Iterator[int]) -> int:
    while length := data[at]:
        next(blocks)
        at += 1 + length
    return at + 1


def _orientation(exif: bytes) -> int:
    """As in a browser, damaged EXIF leaves a picture as it is stored."""
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        # Tags are in ascending order, and few are defined below this one.
        for entry in range(min(entries, 64)):
            at = directory + 2 + 12 * entry
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                value: int = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, at + 8)[0]
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
