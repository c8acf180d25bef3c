"""A job's images, as the bytes of their files. Only a model that reads images decodes them."""

import binascii
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.text_files import user_path

MAX_IMAGES = 16
MAX_IMAGE_BYTES = 16 * 2**20
# In base64 and beside the longest text, these still fit the 50 MiB of one of Paddler's frames.
MAX_JOB_IMAGE_BYTES = 24 * 2**20

SEND_CONTENT = "send the file's content, in base64 or a base64 data URI: no URL is fetched and no path read"

_TOO_LARGE = f"is larger than the limit of {MAX_IMAGE_BYTES} bytes"
_LONGEST_PATH_SHOWN = 200
_DATA_URI = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
# A JPEG's base64 begins with a slash too.
_URL_OR_PATH = re.compile(r"\s*(?:[a-z][a-z0-9+.-]{0,30}:|[~.\\]|/(?!9j/))", re.IGNORECASE)

ImageFile = str | os.PathLike[str] | bytes | bytearray | memoryview


@dataclass(frozen=True, slots=True)
class Image:
    """`location` is the field that an error names; `placeholder` stands for it in the job's text."""

    data: bytes = field(repr=False)
    location: Location
    placeholder: str | None = None

    def to_base64(self) -> str:
        text = binascii.b2a_base64(self.data, newline=False).decode()
        return f"data:;base64,{text}" if _URL_OR_PATH.match(text) else text


def from_base64(text: object, at: Location = ()) -> bytes:
    """The file in base64 text, bare or in a data URI. Line breaks and missing padding are let pass.

    Its sender may be on another machine, so a path or a URL is never opened.
    """
    if not isinstance(text, str):
        raise InvalidJobError(at, f"must be a string; {SEND_CONTENT}")
    if prefix := _DATA_URI.match(text):
        text = text[prefix.end() :]
    elif _URL_OR_PATH.match(text):
        raise InvalidJobError(at, f"is a URL or a path; {SEND_CONTENT}")
    try:
        digits = text.encode("ascii").translate(None, b" \t\r\n")
        # Two of its bytes may be padding.
        if len(digits) * 3 // 4 - 2 <= MAX_IMAGE_BYTES:
            return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError:
        raise InvalidJobError(at, f"is not valid base64; {SEND_CONTENT}") from None
    raise InvalidJobError(at, _TOO_LARGE)


def local_images(files: Iterable[ImageFile] | ImageFile) -> tuple[Image, ...]:
    """Files, by path or by content. For a caller on this machine only: a remote job never names a path."""
    if isinstance(files, str | bytes | bytearray | memoryview) or not isinstance(files, Iterable):
        files = [files]
    return within_limits(
        Image(_content(file, ("images", index)), ("images", index)) for index, file in enumerate(files)
    )


def within_limits(images: Iterable[Image]) -> tuple[Image, ...]:
    """Stops at the first image that is past a limit, so that a generator reads no further."""
    kept: list[Image] = []
    total = 0
    for image in images:
        total += len(image.data)
        if len(kept) == MAX_IMAGES:
            raise InvalidJobError(image.location, f"is one image too many; the limit is {MAX_IMAGES} a job")
        if not image.data:
            raise InvalidJobError(image.location, "is an empty file")
        if len(image.data) > MAX_IMAGE_BYTES:
            raise InvalidJobError(image.location, _TOO_LARGE)
        if total > MAX_JOB_IMAGE_BYTES:
            raise InvalidJobError(
                image.location,
                f"brings the job's images to {total} bytes; the limit is {MAX_JOB_IMAGE_BYTES}",
            )
        kept.append(image)
    return tuple(kept)


def _content(file: object, at: Location) -> bytes:
    if isinstance(file, bytes | bytearray | memoryview):
        return bytes(file)
    if not isinstance(file, str | os.PathLike):
        raise InvalidJobError(at, f"must be a path or a file's bytes, not of type {type(file).__name__}")
    path = os.fsdecode(file)
    if not path:
        raise InvalidJobError(at, "is an empty path")
    if path.lower().startswith(("http://", "https://", "file://", "data:")):
        raise InvalidJobError(at, "is a URL, which is never fetched; give a file's path or its bytes")
    try:
        with user_path(path).open("rb") as opened:
            return opened.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not a valid path"
        raise InvalidJobError(at, f"cannot read {path[:_LONGEST_PATH_SHOWN]!r}: {reason}") from None
