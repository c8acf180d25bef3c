"""A `multipart/form-data` body: the job in a part named `request`, and its images' files beside it."""

import logging
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.images import MAX_IMAGES, Image
from nimble_worker.core.job import Job, parse_job
from nimble_worker.server.errors import RequestError

_JOB_PART, _IMAGE_PARTS = "request", "images"

# Its warnings quote the body.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


@dataclass
class _Part:
    name: str | None = None
    pieces: list[bytes] = field(default_factory=list)


def multipart_job(body: bytes, content_type: str) -> Job:
    """Parts named `images` are the job's list of that name. Any other must be named by an asset."""
    listed: list[Image] = []
    named: dict[str, bytes] = {}
    for part in _parts(body, content_type):
        data = b"".join(part.pieces)
        if part.name == _IMAGE_PARTS:
            listed.append(Image(data, (_IMAGE_PARTS, len(listed))))
        elif part.name is None or part.name in named:
            raise _unreadable("has a part without a name, or two of one name")
        else:
            named[part.name] = data
    if _JOB_PART not in named:
        raise _unreadable(f'has no part named "{_JOB_PART}", which holds the job as JSON')
    return parse_job(named.pop(_JOB_PART), listed, named)


def _parts(body: bytes, content_type: str) -> list[_Part]:
    parts: list[_Part] = []
    key, value = bytearray(), bytearray()
    is_whole = False

    def begin() -> None:
        if len(parts) > MAX_IMAGES:
            raise InvalidJobError((), f"has too many images; the limit is {MAX_IMAGES} a job")
        parts.append(_Part())

    def end_header() -> None:
        if key.lower() == b"content-disposition":
            name = parse_options_header(bytes(value))[1].get(b"name", b"")
            parts[-1].name = name.decode(errors="replace") or None
        key.clear()
        value.clear()

    def finish() -> None:
        nonlocal is_whole
        is_whole = True

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    if not boundary:
        raise _unreadable("has no boundary in its Content-Type")
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": begin,
                "on_header_field": lambda data, start, end: key.extend(data[start:end]),
                "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                "on_header_end": end_header,
                "on_part_data": lambda data, start, end: parts[-1].pieces.append(data[start:end]),
                "on_end": finish,
            },
        )
        parser.write(body)
    except FormParserError:
        raise _unreadable("is malformed") from None
    if not is_whole:
        raise _unreadable("is cut off, or has another boundary than its Content-Type says")
    return parts


def _unreadable(reason: str) -> RequestError:
    return RequestError("invalid_request", f"the multipart body {reason}")
