"""Serves the playground: its static files, and the routes that read the files which a user gives it."""

import asyncio
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import is_wrapped, questions_from
from nimble_worker.core.question_sets import BUILT_IN, questions_document
from nimble_worker.core.settings import Settings
from nimble_worker.core.strict_json import parse_json
from nimble_worker.core.text_files import decode_text
from nimble_worker.server.bodies import BodyMemory, read_body
from nimble_worker.server.errors import RequestError

MAX_FILE_BYTES = 2**20
# A file in base64, and the answers to its rows.
_MAX_BODY_BYTES = 16 * 2**20

# From a request's body to its reply. It blocks, and raises SettingsError or ValidationError to refuse.
Route = Callable[[bytes], Mapping[str, Any]]

# Named here, as Windows takes media types from a registry that is often wrong.
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
}


def add_routes(app: FastAPI, settings: Settings, table_routes: Mapping[str, Route]) -> None:
    """`table_routes` are handed in, as the readers of tables lie above the server."""
    for file in files(__package__).joinpath("static").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/playground/{file.name}"
            _add(app, path, file.read_bytes(), media_type)
    sets = {name: questions_document(name) for name in BUILT_IN}
    limits = {"deadlineSeconds": settings.job_deadline_seconds, "fileBytes": MAX_FILE_BYTES}
    for name, document in (("question-sets", sets), ("limits", limits)):
        _add(app, f"/playground/{name}.json", json.dumps(document).encode(), "application/json")
    # One thread for all, so that files never take the threads that jobs need.
    thread, memory = ThreadPoolExecutor(1, "nimble-playground"), BodyMemory()
    for name, route in {"questions": _read_questions, **table_routes}.items():
        _add_guarded(app, f"/v1/playground/{name}", route, thread, memory)


def _read_questions(file: bytes) -> Mapping[str, Any]:
    """A set that `--questions` would take, as it was written."""
    document = parse_json(decode_text(file, "the file"), ("questions",))
    questions_from(document)
    return document if is_wrapped(document) else {"questions": document}


def _add(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    async def send(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    app.add_route(path, send, include_in_schema=False)


def _add_guarded(
    app: FastAPI, path: str, route: Route, thread: ThreadPoolExecutor, memory: BodyMemory
) -> None:
    def reply(body: bytes) -> Response:
        try:
            return Response(json.dumps(route(body)), media_type="application/json")
        except SettingsError as error:
            raise RequestError("invalid_request", str(error)) from None
        except ValidationError as error:
            fault = error.errors()[0]
            field = fault["loc"][0] if fault["loc"] else "the body"
            raise RequestError("invalid_request", f"{field}: {fault['msg']}") from None

    async def answer(request: Request) -> Response:
        if "content-encoding" in request.headers:
            raise RequestError("unsupported_media_type", "this route takes no Content-Encoding")
        with memory.share() as share:
            body = await read_body(request, memory, share, _MAX_BODY_BYTES)
            return await asyncio.get_running_loop().run_in_executor(thread, reply, body.data)

    app.add_route(path, answer, ["POST"], include_in_schema=False)
