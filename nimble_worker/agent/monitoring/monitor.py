"""Serves an agent's metrics and probes from its event loop, so that a stuck loop fails them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from nimble_worker.agent.health import AgentHealth
from nimble_worker.agent.monitoring.agent_metrics import AgentMetrics
from nimble_worker.agent.monitoring.answer_metrics import watched_sets
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.logs import log
from nimble_worker.core.settings import Settings
from nimble_worker.server.listener import HttpServer, listen, url_of
from nimble_worker.worker.observer import Observer


class Monitor:
    """Binds at once, so that a taken port is found before any model loads. Idle without an address."""

    def __init__(self, settings: Settings) -> None:
        self.observer, self.url = Observer(), None
        if settings.metrics_addr is None:
            if settings.watch_questions:
                raise SettingsError("watch_questions: its answers are counted in metrics; set --metrics-addr")
            return
        sets = watched_sets([*filter(None, [settings.questions]), *settings.watch_questions])
        self.observer = self._metrics = AgentMetrics(sets)
        self._socket = listen(settings.metrics_addr, "metrics_addr")
        self.url = url_of(self._socket)

    @asynccontextmanager
    async def serving(self, health: Callable[[], AgentHealth]) -> AsyncIterator[None]:
        if self.url is None:
            yield
            return
        server = HttpServer(_app(self._metrics, health))
        running = asyncio.create_task(server.serve([self._socket]))
        log.info("serving metrics", url=self.url)
        try:
            yield
        finally:
            # No scrape is worth holding up an exit for.
            server.should_exit = server.force_exit = True
            await running
            self._socket.close()


def _app(metrics: AgentMetrics, health: Callable[[], AgentHealth]) -> Starlette:
    async def exposition(_: Request) -> Response:
        return Response(metrics.exposition(health()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def alive(_: Request) -> Response:
        return _probe_response(health().fault)

    async def ready(_: Request) -> Response:
        return _probe_response(health().obstacle)

    return Starlette(routes=[Route("/metrics", exposition), Route("/health", alive), Route("/ready", ready)])


def _probe_response(obstacle: str | None) -> Response:
    if obstacle is None:
        return JSONResponse({"status": "ok"})
    return JSONResponse({"status": "failing", "reason": obstacle}, 503)
