"""Scores a stream of jobs in order, holding only a few at a time."""

import asyncio
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice, starmap
from typing import TypeVar

from nimble_worker.aio import LoopThread
from nimble_worker.checkpoints.files import OnProgress, ignore_progress
from nimble_worker.core.blocking import wait_for
from nimble_worker.core.errors import (
    DeadlineError,
    InvalidJobError,
    NimbleError,
    OverdueError,
    ScoringError,
    UnavailableError,
)
from nimble_worker.core.job import Job
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import ModelInfo, Scorer
from nimble_worker.core.settings import Settings

Tag = TypeVar("Tag")
Outcome = Result | NimbleError
_Group = list[tuple[Job | NimbleError, Future[Outcome]]]

# What lies in the job itself. Any other error would strike the next row too, so it ends the run.
_ROW_ERRORS = (InvalidJobError, ScoringError, DeadlineError)
# Before each further try, in which a passing fault may pass.
_PAUSES = (0.1, 0.5)
# Jobs held for each that runs, so that one long job does not leave the others' places idle.
_LOOKAHEAD = 4
_MOST_IMAGE_BYTES = 2**28

# The scorers' loop. It has a thread of its own, as reading and writing rows can block for any time.
_loop = LoopThread()


@contextmanager
def open_scorer(
    settings: Settings,
    on_progress: OnProgress = ignore_progress,
    *,
    fingerprint: str | None = None,
    max_wait_seconds: float | None = None,
) -> Iterator[Scorer]:
    """The fleet behind `settings.balancer`, or else a model loaded here.

    A fleet keeps to `fingerprint`, or to that of the first worker to answer. It waits out an
    outage, for at most `max_wait_seconds` if that is given.
    """
    if settings.balancer:
        from nimble_worker.batch.fleet import BatchFleet

        start = BatchFleet(settings, fingerprint, max_wait_seconds).start
        scorer: Scorer = wait_for(_loop.submit(start))
    else:
        from nimble_worker.worker.loaded_model import LoadedModel
        from nimble_worker.worker.pipeline import Pipeline

        scorer = wait_for(_loop.submit(LoadedModel(Pipeline(settings, on_progress, in_bulk=True)).start))
    try:
        yield scorer
    finally:
        wait_for(_loop.submit(scorer.close))


def model_of(scorer: Scorer) -> ModelInfo:
    """The one that answers every job of a run."""
    (model,) = wait_for(_loop.submit(scorer.health)).models
    return model


def most_open(scorer: Scorer) -> int:
    """A bound on the jobs that `score_in_order` has begun, and not yet given back."""
    return (_LOOKAHEAD + 1) * scorer.capacity


def score_in_order(
    scorer: Scorer, jobs: Iterable[tuple[Tag, Job | NimbleError]]
) -> Generator[tuple[Tag, Outcome]]:
    """Each tag with its job's result, or its job's own error.

    An error given in place of a job passes through. Closing the generator withdraws the open jobs.
    """
    waiting: deque[tuple[Tag, Future[Outcome], int]] = deque()
    groups: deque[Future[None]] = deque()
    rest, held_bytes = iter(jobs), 0
    try:
        while True:
            # Several go at once, as waking the loop for each would slow short jobs.
            group: _Group = []
            for tag, job in islice(rest, max(1, scorer.capacity // 2)):
                size = sum(len(image.data) for image in job.images) if isinstance(job, Job) else 0
                group.append((job, outcome := Future[Outcome]()))
                outcome.set_running_or_notify_cancel()
                waiting.append((tag, outcome, size))
                if (held_bytes := held_bytes + size) > _MOST_IMAGE_BYTES:
                    break
            if group:
                groups.append(_loop.submit(_score_group, scorer, group))
            while groups and groups[0].done():
                groups.popleft()
            most = _LOOKAHEAD * scorer.capacity if group else 1
            while len(waiting) >= most or held_bytes > _MOST_IMAGE_BYTES:
                first, outcome, size = waiting.popleft()
                held_bytes -= size
                yield first, wait_for(outcome)
            if not group:
                return
    finally:
        for sent in reversed(groups):
            sent.cancel()


async def _score_group(scorer: Scorer, group: _Group) -> None:
    async def settle(job: Job | NimbleError, outcome: Future[Outcome]) -> None:
        try:
            outcome.set_result(await _outcome_of(scorer, job))
        except (Exception, asyncio.CancelledError) as error:
            outcome.set_exception(error)

    await asyncio.gather(*starmap(settle, group))


async def _outcome_of(scorer: Scorer, job: Job | NimbleError, tries: int = 0) -> Outcome:
    if isinstance(job, NimbleError):
        return job
    try:
        return await scorer.score(job)
    except _ROW_ERRORS as error:
        if not error.retryable or tries == len(_PAUSES):
            return error
        failure = error
    await asyncio.sleep(_PAUSES[tries])
    try:
        return await _outcome_of(scorer, job, tries + 1)
    except UnavailableError:
        if isinstance(failure, OverdueError):
            # It has hung the model. Without its error in the output, no resumed run would get past it.
            return failure
        raise
