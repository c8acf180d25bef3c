"""Scores a stream of jobs in order, here or on a fleet, holding only a few at a time."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from nimble_worker.core.errors import DeadlineError, InvalidJobError, NimbleError, ScoringError
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.result import Fingerprint, Result
from nimble_worker.core.scorer import Progress, Scorer
from nimble_worker.core.settings import Settings

Tag = TypeVar("Tag")
Outcome = Result | NimbleError

# What lies in the job itself. Any other error would strike the next row too, so it ends the run.
_ROW_ERRORS = (InvalidJobError, ScoringError, DeadlineError)
_MOST_TRIES = 3
# Jobs held for each that runs, so that one long job does not leave the others' places idle.
_LOOKAHEAD = 4
_MOST_IMAGE_BYTES = 2**28


@dataclass(frozen=True)
class BulkScorer:
    """Every result has `fingerprint`. `concurrency` is how many jobs can be running at once."""

    name: str
    fingerprint: Fingerprint
    submit: Callable[[Job], Future[Result]]
    concurrency: int

    @classmethod
    def local(cls, scorer: Scorer) -> "BulkScorer":
        return cls(scorer.name, scorer.fingerprint, scorer.submit, 2 * scorer.lanes)

    def score(self, jobs: Iterable[tuple[Tag, Job | NimbleError]]) -> Generator[tuple[Tag, Outcome]]:
        """Each tag, in order, with its job's result or its job's own error.

        An error given in place of a job passes through. Closing the generator withdraws the open jobs.
        """
        waiting: deque[tuple[Tag, Job, Future[Result]] | tuple[Tag, NimbleError, None]] = deque()
        image_bytes = 0

        def settle_first() -> tuple[Tag, Outcome]:
            nonlocal image_bytes
            first = waiting[0]
            outcome = first[1] if first[2] is None else self._settle(first[1], first[2])
            image_bytes -= _image_bytes(first[1])
            return waiting.popleft()[0], outcome

        try:
            for tag, job in jobs:
                waiting.append((tag, job, self.submit(job)) if isinstance(job, Job) else (tag, job, None))
                image_bytes += _image_bytes(job)
                while len(waiting) >= _LOOKAHEAD * self.concurrency or image_bytes > _MOST_IMAGE_BYTES:
                    yield settle_first()
            while waiting:
                yield settle_first()
        finally:
            for _, _, ticket in reversed(waiting):
                if ticket:
                    ticket.cancel()

    def _settle(self, job: Job, ticket: Future[Result], tries: int = 1) -> Outcome:
        try:
            return ticket.result()
        except _ROW_ERRORS as error:
            if not error.retryable or tries == _MOST_TRIES:
                return error
        finally:
            ticket.cancel()  # stops the run if the wait was interrupted
        return self._settle(job, self.submit(job), tries + 1)


def _image_bytes(job: Job | NimbleError) -> int:
    return sum(len(image.data) for image in job.images) if isinstance(job, Job) else 0


@contextmanager
def open_scorer(
    settings: Settings,
    on_progress: Callable[[Progress], None] | None = None,
    *,
    fingerprint: str | None = None,
    max_wait_seconds: float | None = None,
) -> Iterator[BulkScorer]:
    """The fleet behind `settings.balancer`, or else a model loaded here.

    A fleet keeps to `fingerprint`, or to that of the first worker to answer. It waits out an
    outage, for at most `max_wait_seconds` if that is given.
    """
    if not settings.balancer:
        from nimble_worker.worker.classifier import Classifier

        with Classifier(**settings.for_classifier(), on_progress=on_progress) as classifier:
            yield BulkScorer.local(classifier)
        return

    from nimble_worker.batch.fleet import open_fleet

    for key in ("model", "calibration"):
        if getattr(settings, key) is not None:
            log.warning(f"--{key} has no effect with --balancer: the workers have their own")
    with open_fleet(settings, fingerprint, max_wait_seconds) as (greeting, submit, concurrency):
        yield BulkScorer(greeting.model, greeting.fingerprint, submit, concurrency)
