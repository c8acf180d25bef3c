"""A `multipart/form-data` body: the job in a part named `request`, and its images' files beside it."""

import logging
from threading import Event

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.images import MAX_IMAGES, Image
from nimble_worker.core.job import Job, parse_job
from nimble_worker.server.errors import RequestError

# It would log each malformed body, with some of its bytes.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


def multipart_job(body: bytes, content_type: str) -> Job:
    """Parts named `images` are the job's list of that name. Any other must be named by an asset."""
    listed: list[Image] = []
    named: dict[str, bytes] = {}
    ended = Event()

    def add(part: Field | File) -> None:
        name = (part.field_name or b"").decode(errors="replace")
        data = part.file_object.getvalue() if isinstance(part, File) else part.value or b""  # type: ignore[union-attr]
        if len(listed) + len(named) > MAX_IMAGES:
            raise InvalidJobError((), f"has too many images; the limit is {MAX_IMAGES} a job")
        if name == "images":
            listed.append(Image(data, (name, len(listed))))
        elif not name or name in named:
            raise _unreadable("has a part without a name, or two of one name")
        else:
            named[name] = data

    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise _unreadable("has no boundary in its Content-Type")
    # Starlette's wrapper of this parser would decode parts as text, spool to disk and accept a cut body.
    in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
    try:
        FormParser("multipart/form-data", add, add, ended.set, boundary, config=in_memory).write(body)
    except FormParserError:
        raise _unreadable("is malformed, or has a part without a name") from None
    if not ended.is_set():
        raise _unreadable("is cut off, or has another boundary than its Content-Type says")
    if "request" not in named:
        raise _unreadable('has no part named "request", which holds the job as JSON')
    return parse_job(named.pop("request"), listed, named)


def _unreadable(reason: str) -> RequestError:
    return RequestError("invalid_request", f"the multipart body {reason}")
