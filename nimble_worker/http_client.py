"""`Classifier`'s call, answered over HTTP by `serve` or a gateway."""

import json
import random
import re
from collections.abc import Callable, Iterable, Sequence
from time import sleep
from typing import Any, Self

import httpx

from nimble_worker.core.backoff import backoff
from nimble_worker.core.blocking import Questions, job_asking
from nimble_worker.core.errors import (
    DeadlineError,
    InvalidJobError,
    NimbleError,
    SettingsError,
    UnavailableError,
    error_from,
)
from nimble_worker.core.images import ImageFile
from nimble_worker.core.job import Content, Job
from nimble_worker.core.many_jobs import batches, document_of, with_state
from nimble_worker.core.result import Result

Outcome = Result | NimbleError

_FIRST_DELAY, _LONGEST_DELAY, _CONNECT_SECONDS = 0.5, 8.0, 10.0
# What a proxy answers while the server behind it is away or busy.
_PASSING = (408, 429, 502, 503, 504)
_OF_SETTINGS = (401, 403, 405)


class _TimedOutError(DeadlineError):
    """The caller's own time is up, so the client does not send the job again."""


class HttpClassifier:
    """Answers typed questions through `serve` or a gateway. Safe to share between threads.

        with HttpClassifier("http://127.0.0.1:8070") as server:
            result = server.classify("I was charged twice.", task="routing")

    Every error raised is a NimbleError.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        fingerprint: str | None = None,
        retries: int = 4,
        timeout_seconds: float = 330.0,
    ) -> None:
        """With `fingerprint`, a `Fingerprint.id`, no other answer is returned.

        A job is sent again up to `retries` times, after an error that is retryable. Each request
        waits `timeout_seconds`, which by default outlasts the server's own deadline.
        """
        if not _matches(r"https?://[^/\s]+\S*", url):
            raise SettingsError("url: must be the server's, such as http://127.0.0.1:8070")
        if api_key is not None and not _matches("[!-~]+", api_key):
            raise SettingsError("api_key: must be printable ASCII without spaces")
        if fingerprint is not None and not _matches("[0-9a-f]{16}", fingerprint):
            raise SettingsError("fingerprint: must be a result's fingerprint.id, 16 lower-case hex digits")
        if not (isinstance(retries, int) and retries >= 0):
            raise SettingsError("retries: must be an integer, 0 or more")
        if not (isinstance(timeout_seconds, int | float) and 0 < timeout_seconds <= 86_400):
            raise SettingsError("timeout_seconds: must be a number above 0, and at most 86400")
        headers = {"content-type": "application/json"}
        headers |= {"authorization": f"Bearer {api_key}"} if api_key else {}
        headers |= {"x-nimble-fingerprint": fingerprint} if fingerprint else {}
        timeout = httpx.Timeout(timeout_seconds, connect=min(timeout_seconds, _CONNECT_SECONDS))
        try:
            self._http = httpx.Client(base_url=url, headers=headers, timeout=timeout)
        except httpx.InvalidURL as error:
            raise SettingsError(f"url: {error}") from None
        self._retries = retries

    def classify(
        self,
        state: Content,
        questions: Questions | None = None,
        *,
        images: Sequence[ImageFile] = (),
        logits: bool = False,
        threshold: float | None = None,
        task: str | None = None,
    ) -> Result:
        """`questions` maps ids to questions, or names a built-in set or a file that does.

        Without it, the model's own are asked. `images` are paths, which are read here, or files' bytes.
        `task` is the job's `model`: one of a catalogue's.
        """
        job = job_asking(state, questions, images, logits, threshold, task)
        (outcome,) = self._with_retries(self._send_one, [job])
        if isinstance(outcome, NimbleError):
            raise outcome
        return outcome

    def classify_many(
        self,
        states: Iterable[Content],
        questions: Questions | None = None,
        *,
        logits: bool = False,
        threshold: float | None = None,
        task: str | None = None,
    ) -> list[Result | NimbleError]:
        """A result or an error for each state, in order. Invalid questions, or a wrong key or URL, raise."""
        if isinstance(states, str | bytes | dict):
            raise InvalidJobError(("states",), "must be a list of texts; for one text, call classify")
        shared = job_asking("unread", questions, (), logits, threshold, task)
        checked = [with_state(shared, state) for state in states]
        jobs = [job for job in checked if isinstance(job, Job)]
        outcomes: list[Outcome] = []
        for batch in batches(jobs):
            outcomes += (latest := self._with_retries(self._send_many, batch))
            if all(isinstance(each, UnavailableError) for each in latest):
                # Each further batch would only wait out the same retries.
                outcomes += latest[-1:] * (len(jobs) - len(outcomes))
                break
        answered = iter(outcomes)
        return [next(answered) if isinstance(each, Job) else each for each in checked]

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _with_retries(self, send: Callable[[list[Job]], list[Outcome]], jobs: list[Job]) -> list[Outcome]:
        """Only the jobs whose errors are retryable are sent again."""
        if self._http.is_closed:
            raise UnavailableError("this classifier has been closed")
        outcomes: dict[int, Outcome] = {}
        due = list(range(len(jobs)))
        for failures in range(self._retries + 1):
            if failures:
                sleep(backoff(failures, _FIRST_DELAY, _LONGEST_DELAY) * random.uniform(0.5, 1))
            try:
                outcomes |= zip(due, send([jobs[index] for index in due]), strict=True)
            except SettingsError:
                raise
            except NimbleError as error:
                outcomes |= dict.fromkeys(due, error)
            if not (due := [index for index in due if _is_worth_a_retry(outcomes[index])]):
                break
        return [outcomes[index] for index in range(len(jobs))]

    def _send_one(self, jobs: list[Job]) -> list[Outcome]:
        return [_outcome(self._post("/v1/systemone", jobs[0].to_document()))]

    def _send_many(self, jobs: list[Job]) -> list[Outcome]:
        match self._post("/v1/systemone/batch", document_of(jobs)):
            case {"results": list(results)} if len(results) == len(jobs):
                return [_outcome(each) for each in results]
        raise _foreign("it lacks a result for each text")

    def _post(self, path: str, document: object) -> Any:
        try:
            response = self._http.post(path, content=json.dumps(document, ensure_ascii=False))
        except httpx.ReadTimeout:
            raise _TimedOutError(f"no reply came within {self._http.timeout.read:g} seconds") from None
        except httpx.HTTPError as error:
            reason = str(error) or type(error).__name__
            raise UnavailableError(f"{self._http.base_url.netloc.decode()} gave no reply: {reason}") from None
        try:
            reply = response.json()
        except ValueError:
            reply = None
        status = response.status_code
        match reply:
            case _ if status == 200:
                return reply
            case {"error": {"code": "not_found"}}:
                remedy = "give the server's root, without /v1, or upgrade the server"
                raise SettingsError(f"url: there is no route {response.url.path}; {remedy}")
            case {"error": {"code": str(), "message": str(message)} as fault}:
                raise SettingsError(message) if status in _OF_SETTINGS else error_from(fault)
        if status in _PASSING:
            raise UnavailableError(f"a proxy answered with the status {status}")
        if status == 413:
            raise InvalidJobError((), "is larger than a proxy on the way allows")
        raise _foreign(f"its status is {status}")


def _outcome(reply: object) -> Outcome:
    match reply:
        case {"error": {"code": str(), "message": str()} as fault}:
            return error_from(fault)
    try:
        return Result.model_validate(reply)
    except ValueError:
        raise _foreign("it is no result") from None


def _is_worth_a_retry(outcome: Outcome) -> bool:
    return isinstance(outcome, NimbleError) and outcome.retryable and not isinstance(outcome, _TimedOutError)


def _foreign(reason: str) -> SettingsError:
    return SettingsError(f"url: the reply is not a nimble-worker's: {reason}")


def _matches(pattern: str, value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(pattern, value))
