"""A client of a balancer's management routes.

Replies are read leniently, since later releases add keys. What agents say of themselves (names,
paths, issues, metadata) comes from whoever reached the port, and is passed on unescaped.
"""

import asyncio
import os
import re
import ssl
import uuid
from collections.abc import Mapping
from typing import Any, Literal, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, TypeAdapter
from pydantic_core import from_json
from websockets.exceptions import InvalidStatus, WebSocketException

from nimble_worker.core.errors import UnavailableError
from nimble_worker.paddler.dialect import ProtocolError
from nimble_worker.paddler.endpoint import Endpoint
from nimble_worker.paddler.incoming import read_version

# Above the three seconds after which Paddler gives up on an agent's metadata.
_TIMEOUT_SECONDS = 10.0
_MOST_CONNECTIONS = 64
_METADATA_DELAYS = (0.0, 0.3, 0.6, 0.9)

MetadataReply = dict[str, str] | Literal["gone", "silent"]
T = TypeVar("T")


class ManagementError(UnavailableError):
    """The balancer was not reached, or did not answer as Paddler does."""

    def __init__(self, problem: str, repair: str) -> None:
        super().__init__(f"{problem}; {repair}")
        self.problem, self.repair = problem, repair


class AgentStatus(BaseModel, frozen=True):
    id: str
    name: str | None = None
    model_path: str | None = None
    state_application_status: str
    slots_processing: int
    slots_total: int
    desired_slots_total: int = 0
    download_filename: str | None = None
    download_current: int
    download_total: int
    # Each has one key, its kind.
    issues: list[dict[str, Any]]


class Management:
    """Use it with `async with`. Every method raises ManagementError."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._connections = asyncio.Semaphore(_MOST_CONNECTIONS)
        # A kept connection would fail the first request after a balancer's restart.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.AsyncClient(**endpoint.http_options(), timeout=None, limits=limits)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def release(self) -> str:
        """Paddler sends it only to agents. This socket never registers, so it gets no job."""
        route, asked = f"/api/v1/agent_socket/{uuid.uuid4().hex}", "an agent's websocket"
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                self.endpoint.connect(route, close_timeout=1) as socket,
            ):
                release = read_version(await socket.recv())
        except InvalidStatus as error:
            raise self._refusal(error.response.status_code, asked) from error
        except ProtocolError as error:
            raise self._not_paddler(asked) from error
        except (OSError, WebSocketException) as error:
            raise self._unreachable(error) from error
        if not re.fullmatch(r"[0-9A-Za-z.+-]{1,20}", release):
            raise self._not_paddler(asked)
        return release

    async def agents(self) -> list[AgentStatus]:
        return self._read(await self._request("agents"), list[AgentStatus], "agents")

    async def queue_length(self) -> int:
        return self._read(await self._request("buffered_requests"), int, "buffered_requests_current")

    async def desired_state(self) -> dict[str, Any]:
        return self._read(await self._request("balancer_desired_state"), dict[str, Any])

    async def store(self, state: Mapping[str, Any]) -> None:
        """Returns before any agent has heard of it."""
        response = await self._request("balancer_desired_state", state)
        if response.status_code == 400:
            raise ManagementError(
                f"the balancer refused the state ({response.text[:300]!r})", "correct the file"
            )
        self._check(response)

    async def state_sent_to_agents(self) -> dict[str, Any] | None:
        """None if the balancer cannot say, as 3.0.0 never can."""
        response = await self._request("balancer_applicable_state")
        if response.status_code == 404 or response.content == b"null":
            return None
        return self._read(response, dict[str, Any])

    async def metadata(self, agent_id: str) -> MetadataReply:
        """Asked of the agent itself. Empty if it has none.

        Paddler 4.0.0 starts to listen only after it has asked, and so can miss a quick reply. One
        timeout thus proves nothing, and the question is repeated while the first is still open.
        """
        attempts = [asyncio.create_task(self._metadata(agent_id, delay)) for delay in _METADATA_DELAYS]
        try:
            for first in asyncio.as_completed(attempts):
                if (reply := await first) != "silent":
                    return reply
            return "silent"
        finally:
            for task in attempts:
                task.cancel()
            await asyncio.gather(*attempts, return_exceptions=True)

    async def _metadata(self, agent_id: str, delay: float) -> MetadataReply:
        await asyncio.sleep(delay)
        # An id of dots would otherwise be taken for a step in the path.
        segment = quote(agent_id, safe="").replace(".", "%2E")
        response = await self._request(f"agent/{segment}/model_metadata")
        if response.status_code in (404, 502):
            return "gone"
        if response.status_code in (500, 504):
            return "silent"
        return {} if response.content == b"null" else self._read(response, dict[str, str], "metadata")

    async def _request(self, route: str, body: Mapping[str, Any] | None = None) -> httpx.Response:
        try:
            async with self._connections, asyncio.timeout(_TIMEOUT_SECONDS):
                return await self._http.request(
                    "GET" if body is None else "PUT", f"/api/v1/{route}", json=body
                )
        except (OSError, httpx.HTTPError) as error:
            raise self._unreachable(error) from error

    def _check(self, response: httpx.Response) -> None:
        if not response.is_success:
            raise self._refusal(response.status_code, f"{response.request.method} {response.url.path}")

    def _read(self, response: httpx.Response, shape: type[T], key: str | None = None) -> T:
        """The reply, or its `key`."""
        self._check(response)
        try:
            document = from_json(response.content)
            return TypeAdapter(shape).validate_python(document[key] if key else document)
        except (ValueError, KeyError, TypeError) as error:
            raise self._not_paddler(response.url.path) from error

    def _refusal(self, status: int, asked: str) -> ManagementError:
        repair = "check that this is Paddler's --management-addr, and that any proxy passes that on"
        if status in (403, 405) and asked.startswith("PUT"):
            repair = "its proxy passes no changes: run this on the balancer's own network"
        elif status in (401, 403):
            repair = "give the --bearer-token-file or --tls-cert-file that its proxy wants"
        elif status >= 500:
            repair = "read the logs of the balancer and of any proxy"
        return ManagementError(f"{self.endpoint} answers HTTP {status} to {asked}", repair)

    def _not_paddler(self, asked: str) -> ManagementError:
        problem = f"{self.endpoint} does not answer {asked} as Paddler does"
        return ManagementError(problem, "check that this is the balancer's --management-addr")

    def _unreachable(self, error: BaseException) -> ManagementError:
        repair = "check that it is running, and that this is its --management-addr"
        # The socket's own error, under the libraries' wrappers, says the most.
        while not isinstance(error, TimeoutError | ssl.SSLError) and (
            inner := error.__cause__ or error.__context__
        ):
            error = inner
        match error:
            case TimeoutError():
                reason = f"no answer within {_TIMEOUT_SECONDS:g} seconds"
            case ssl.SSLCertVerificationError():
                reason, repair = error.verify_message, "name its proxy's authority with --tls-ca-file"
            case ssl.SSLError():
                reason = f"TLS failed ({error.reason})"
                repair = "check that its proxy speaks TLS there, and which --tls-cert-file it wants"
            case OSError(errno=int(number)) if number > 0:
                reason = os.strerror(number)
            case _:
                reason = str(error) or type(error).__name__
        return ManagementError(f"no connection to the balancer at {self.endpoint}: {reason}", repair)
