"""Clients that send each job once and never again, and the check of what they got back."""

import http.client
import itertools
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import Self

from benchmarks.fleet_rig import PATIENCE

CLIENTS = 12
_WORDS = ("parcel", "invoice", "late", "refund", "broken", "twice", "login", "thanks", "never", "again")
MOOD = {"mood": {"type": "score", "criteria": ["calm", "angry"]}, "urgent": {"type": "noul"}}
_TASK_WEIGHTS = {"team": 12, "refund": 7, "mood": 1}

# Sends a job once, and returns its result as JSON text.
Send = Callable[[dict], str]


def job_numbered(number: int) -> dict:
    """No two are alike, so an answer that reaches the wrong client shows."""
    random = Random(number)
    words = random.choices(_WORDS, k=random.randint(1, 12))
    (task,) = random.choices(list(_TASK_WEIGHTS), list(_TASK_WEIGHTS.values()))
    return {"model": task, "state": f"Ticket {number}: {' '.join(words)}", "logits": True}


def through_gateways(addresses: Sequence[str]) -> Send:
    turns = itertools.cycle(addresses)
    return lambda job: _post(next(turns), "/v1/systemone", job).decode()


def straight_to_paddler(address: str) -> Send:
    def send(job: dict) -> str:
        request = {"max_tokens": 1, "raw_prompt": json.dumps(job)}
        *lines, last = _post(address, "/api/v1/continue_from_raw_prompt", request).splitlines()
        if b'"Done"' not in last:
            raise ConnectionError(last.decode())
        tokens = (json.loads(line)["Response"]["response"]["GeneratedToken"] for line in lines)
        return "".join(text for token in tokens for text in token.values())

    return send


def _post(address: str, path: str, document: object) -> bytes:
    with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("POST", path, json.dumps(document).encode(), {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"HTTP {response.status}: {response.read().decode()}")
        return response.read()


@dataclass(frozen=True)
class Outcome:
    number: int
    answer: str | None = None
    error: str | None = None


class Load:
    """Closed loops that take their jobs from `numbers` until the block ends."""

    def __init__(self, send: Send, numbers: Iterator[int]) -> None:
        self.outcomes: list[Outcome] = []
        self._send, self._numbers = send, numbers
        self._tickets = itertools.count()
        self._open: set[int] = set()
        self._pause = 0.0
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(CLIENTS)

    def __enter__(self) -> Self:
        self._loops = [self._pool.submit(self._loop) for _ in range(CLIENTS)]
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._pool.shutdown()
        for loop in self._loops:
            loop.result()

    @contextmanager
    def eased(self) -> Iterator[None]:
        """Jobs keep coming, with a pause after each."""
        self._pause = 0.3
        try:
            yield
        finally:
            self._pause = 0.0

    def open_now(self) -> Callable[[], bool]:
        """A probe that is true once every job that is open at this moment has ended."""
        tickets = self._open.copy()
        return lambda: tickets.isdisjoint(self._open.copy())

    def _loop(self) -> None:
        while not self._stop.wait(self._pause):
            number, ticket = next(self._numbers), next(self._tickets)
            self._open.add(ticket)
            try:
                answer = self._send(job_numbered(number))
                failed = "error" in json.loads(answer)
                outcome = Outcome(number, error=answer) if failed else Outcome(number, answer)
            except (OSError, ValueError, http.client.HTTPException) as error:
                outcome = Outcome(number, error=str(error) or type(error).__name__)
            self.outcomes.append(outcome)
            self._open.remove(ticket)


def compare_with_solo(
    outcomes: Iterable[Outcome], tasks: Sequence[Path], **settings: object
) -> tuple[Counter[str], list[int]]:
    """Run each job alone, in this process, on the task whose fingerprint its answer bears.

    Returns how many answers each task gave, and the jobs whose answer differs in any bit.
    """
    from nimble_worker import Classifier

    names, classifiers = {}, {}
    with ExitStack() as opened:
        for task in tasks:
            classifier = opened.enter_context(Classifier(task, **settings))
            own = classifier.fingerprint.id
            names.setdefault(own, f"{task.parent.name}/{task.name}")
            classifiers[own] = classifier
        solo = cache(lambda number, own: classifiers[own].submit(job_numbered(number)).result().to_json())
        counts, wrong = Counter(dict.fromkeys(names.values(), 0)), []
        for outcome in outcomes:
            if outcome.answer is not None:
                own = json.loads(outcome.answer)["fingerprint"]["id"]
                if own in classifiers and outcome.answer == solo(outcome.number, own):
                    counts[names[own]] += 1
                else:
                    wrong.append(outcome.number)
    return counts, wrong
