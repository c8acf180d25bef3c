"""Any server of `POST /v1/systemone` as a benchmark's subject."""

import json
from collections.abc import Callable
from functools import partial

import httpx

from nimble_worker.bench.workload import TextWorkload
from nimble_worker.core.errors import SettingsError, UnavailableError

_ROUTE = "/v1/systemone"
_TIMEOUT_SECONDS = 300


class RemoteSubject:
    def __init__(self, url: str, workload: TextWorkload, model: str | None, api_key: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise SettingsError("--url: expected a server's address, such as http://127.0.0.1:8000")
        self._url = url.rstrip("/").removesuffix(_ROUTE).removesuffix("/v1") + _ROUTE
        self.workload, self._model = workload, model or "jev-latest"
        self.answered_by = self._model
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT_SECONDS, limits=httpx.Limits())

    def has_own_questions(self) -> bool:
        """Another server may list its models in another shape, or not at all."""
        try:
            listed = self._client.get(self._url.removesuffix(_ROUTE) + "/v1/models").json()["models"]
            return any("questions" in model for model in listed)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError):
            return False

    def prepare(self, number: int) -> Callable[[], None]:
        job = self.workload.job(number).to_document()
        # The plainest form, as other servers refuse nulls and fields that they do not know.
        for question in job.get("questions", {}).values():
            if question["type"] == "noul" and not any(question["criteria"].values()):
                del question["criteria"]
        body = {"model": self._model} | {key: job[key] for key in ("state", "questions") if key in job}
        return partial(self._send, json.dumps(body).encode())

    def close(self) -> None:
        self._client.close()

    def _send(self, body: bytes) -> None:
        try:
            response = self._client.post(self._url, content=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnavailableError(f"--url: no answer from the server: {error}") from error
        if response.status_code != httpx.codes.OK:
            raise UnavailableError(
                f"--url: the server replied {response.status_code}: {response.text[:200]!r}"
            )
        try:
            result = response.json()
            answered = len(result["answers"])
        except (ValueError, KeyError, TypeError):
            answered = 0
        if not answered or len(self.workload.questions) not in (0, answered):
            raise UnavailableError("--url: the server replied 200, but not with an answer to each question")
        self.answered_by = str(result.get("model"))
