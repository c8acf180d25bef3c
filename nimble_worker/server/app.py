"""The routes."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import cache, partial
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp

from nimble_worker.core.errors import UnavailableError
from nimble_worker.core.question_sets import load_questions
from nimble_worker.core.settings import Settings
from nimble_worker.peers.classes import Asked
from nimble_worker.server import openapi, playground
from nimble_worker.server.access import Access
from nimble_worker.server.calls import WARNINGS_HEADER, batch_call, classify_call, decision_call, predict_call
from nimble_worker.server.chat import chat_call
from nimble_worker.server.envelope import REQUEST_ID_HEADERS, Refusals, RequestIds
from nimble_worker.server.errors import RequestError, error_response
from nimble_worker.server.jobs import FINGERPRINT_HEADER, Jobs, system_one_call

_Question = Annotated[str | None, Query(description="The one to score, where there are several.")]


def create_app(
    jobs: Jobs, settings: Settings, access: Access, table_routes: Mapping[str, playground.Route]
) -> ASGIApp:
    questions = load_questions(settings.questions) if settings.questions else None
    started = datetime.now(UTC)
    # FastAPI's own documentation pages load their scripts from a CDN.
    app = FastAPI(docs_url=None, redoc_url=None, generate_unique_id_function=lambda route: route.name)

    def post(path: str) -> Callable[[Callable[..., Any]], object]:
        return app.post(path, **openapi.operation(path))

    @post("/v1/systemone")
    async def system_one(request: Request) -> Response:
        """Answer typed questions about a text, images, or both."""
        return await jobs.respond(request, system_one_call)

    @post("/v1/systemone/batch")
    async def batch(request: Request) -> Response:
        """Ask the same questions about many texts. Each gets a result or an error, in order."""
        return await jobs.respond(request, batch_call)

    @post("/v1/decisions")
    async def decide(request: Request) -> Response:
        """Answer questions as OpenAI's decisions do."""
        return await jobs.respond(request, decision_call)

    @post("/predict")
    # huggingface_hub posts to the very URL that it is given, and the peer answers at its root too.
    @app.post("/", include_in_schema=False)
    async def predict(request: Request, question: _Question = None) -> Response:
        """Score each class, as text-embeddings-inference does."""
        return await jobs.respond(request, partial(predict_call, asked=Asked(questions or (), question)))

    @post("/tasks/{task}/predict")
    async def predict_task(request: Request, task: str, question: _Question = None) -> Response:
        """/predict for one of a catalogue's tasks."""
        return await jobs.respond(request, partial(predict_call, asked=Asked((), question), task=task))

    @post("/classify")
    async def classify(request: Request, question: _Question = None) -> Response:
        """Score each class, as vLLM does."""
        asked, request_id = Asked(questions or (), question), request.scope["request_id"]
        return await jobs.respond(request, partial(classify_call, asked=asked, request_id=request_id))

    @post("/v1/chat/completions")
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
            expose_headers=(*REQUEST_ID_HEADERS, FINGERPRINT_HEADER, WARNINGS_HEADER, "retry-after"),
        )
    return RequestIds(app)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code != 405:
        return error_response(RequestError("not_found", "there is no such route; /openapi.json lists them"))
    allowed = (error.headers or {})["Allow"]
    response = error_response(
        RequestError("method_not_allowed", f"this route takes {allowed}"), request.url.path
    )
    response.headers["allow"] = allowed
    return response
