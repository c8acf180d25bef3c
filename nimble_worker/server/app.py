"""The routes."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache, partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp

from nimble_worker.core.errors import UnavailableError
from nimble_worker.core.question_sets import load_questions
from nimble_worker.core.result import Result
from nimble_worker.core.settings import Settings
from nimble_worker.server import openapi, playground
from nimble_worker.server.access import Access
from nimble_worker.server.chat import chat_call
from nimble_worker.server.envelope import REQUEST_ID_HEADERS, Refusals, RequestIds
from nimble_worker.server.errors import RequestError, error_response
from nimble_worker.server.jobs import FINGERPRINT_HEADER, Jobs, system_one_call


def create_app(
    jobs: Jobs, settings: Settings, access: Access, table_routes: Mapping[str, playground.Route]
) -> ASGIApp:
    questions = load_questions(settings.questions) if settings.questions else None
    started = datetime.now(UTC)
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(docs_url=None, redoc_url=None, generate_unique_id_function=lambda route: route.name)

    @app.post(
        "/v1/systemone",
        response_model=Result,
        responses=openapi.JOB_REFUSALS,
        openapi_extra=openapi.JOB_REQUEST,
    )
    async def system_one(request: Request) -> Response:
        """Answer typed questions about a text, images, or both."""
        return await jobs.respond(request, system_one_call)

    @app.post(
        "/v1/chat/completions",
        response_model=openapi.ChatCompletion,
        responses={200: {"content": {"text/event-stream": {}}}} | openapi.JOB_REFUSALS,
        openapi_extra=openapi.CHAT_REQUEST,
    )
    async def chat_completion(request: Request) -> Response:
        """Fill in a JSON schema about a conversation, or answer the job or text in its last user message."""
        return await jobs.respond(request, partial(chat_call, questions=questions))

    @app.get("/v1/models", responses=openapi.refusals(401, 403, 503), openapi_extra=openapi.KEYED)
    async def list_models() -> openapi.Models:
        """The models that answer, with their own questions. Their dates are when this server started."""
        # In a rollout a name may be there twice, and the last is the newest.
        newest = {model.name: model for model in (await jobs.health()).models}
        names = sorted(newest)
        return openapi.Models(
            models=[
                openapi.TypeSafeModel(
                    name=name,
                    description="Served by nimble-worker.",
                    release_date=f"{started:%Y-%m-%d}",
                    questions=newest[name].questions,
                    fingerprint=newest[name].fingerprint,
                    default=newest[name].is_default,
                )
                for name in names
            ],
            data=[
                openapi.OpenAiModel(id=name, created=int(started.timestamp()), owned_by="nimble-worker")
                for name in names
            ],
        )

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> openapi.Status:
        """The process is alive."""
        return openapi.Status()

    @app.head("/ready", include_in_schema=False)
    @app.get("/ready", responses=openapi.refusals(503))
    async def ready() -> openapi.Status:
        """A job could be answered."""
        if obstacle := (await jobs.health()).obstacle:
            raise UnavailableError(obstacle)
        return openapi.Status()

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Prometheus's text format."""
        return Response(jobs.metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    playground.add_routes(app, settings, table_routes)
    app.openapi = cache(partial(openapi.document_of, app))  # type: ignore[method-assign]
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(Refusals, access=access)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=(*REQUEST_ID_HEADERS, FINGERPRINT_HEADER, "retry-after"),
        )
    return RequestIds(app)


async def _no_such_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code != 405:
        return error_response(RequestError("not_found", "there is no such route; /openapi.json lists them"))
    allowed = (error.headers or {})["Allow"]
    response = error_response(RequestError("method_not_allowed", f"this route takes {allowed}"))
    response.headers["allow"] = allowed
    return response
