"""What every request gets, whatever its route: an id, the access check, and errors in one shape."""

import re
import time
import traceback
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nimble_worker.core.errors import NimbleError
from nimble_worker.core.logs import log
from nimble_worker.server.access import Access
from nimble_worker.server.errors import error_response, status_of

# TypeSafe's SDK reads the first, OpenAI's the second.
REQUEST_ID_HEADERS = ("x-typesafe-request-id", "x-request-id")

SAFE_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        scope["request_id"] = request_id = offered if SAFE_ID.fullmatch(offered) else uuid.uuid4().hex
        started = time.perf_counter()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(dict.fromkeys(REQUEST_ID_HEADERS, request_id))
                headers["x-content-type-options"] = "nosniff"
                log.debug(
                    "replied",
                    request_id=request_id,
                    # The route's own path: the one that was asked for is the client's text.
                    route=getattr(scope.get("route"), "path", None),
                    status=message["status"],
                    seconds=round(time.perf_counter() - started, 4),
                )
            await send(message)

        await self._app(scope, receive, send_with_id)


class Refusals:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, path = scope["request_id"], scope["path"]
        try:
            # By method too, as some peers' routes lie outside /v1/.
            if path.startswith("/v1/") or scope["method"] not in ("GET", "HEAD"):
                self._access.check_request(Headers(scope=scope))
            await self._app(scope, receive, send)
        except ClientDisconnect:
            log.debug("the client left", request_id=request_id)
        except NimbleError as error:
            if status_of(error) in (500, 504):
                log.warning("a job failed", request_id=request_id, code=error.code, reason=str(error))
            await error_response(error, path)(scope, receive, send)
        except Exception as error:
            # Its message could quote the request, so only its type and place are logged.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("a request failed", request_id=request_id, error=type(error).__name__, frames=frames)
            fault = NimbleError(f"the server failed; its log has the cause under the request id {request_id}")
            await error_response(fault, path)(scope, receive, send)
