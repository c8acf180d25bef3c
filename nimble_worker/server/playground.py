"""Serves the playground: a few static files, and the built-in question sets."""

import json
from importlib.resources import files

from fastapi import FastAPI, Request, Response

from nimble_worker.core.question_sets import BUILT_IN, questions_document

# Named here, as Windows takes media types from a registry that is often wrong.
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
}


def add_routes(app: FastAPI) -> None:
    for file in files(__package__).joinpath("static").iterdir():
        if media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/playground/{file.name}"
            _add(app, path, file.read_bytes(), media_type)
    sets = {name: questions_document(name) for name in BUILT_IN}
    _add(app, "/playground/question-sets.json", json.dumps(sets).encode(), "application/json")


def _add(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    async def send(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    app.add_route(path, send, include_in_schema=False)
