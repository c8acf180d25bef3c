"""What /metrics shows. No label holds anything that a client wrote."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from starlette.requests import ClientDisconnect

from nimble_worker.core.errors import NimbleError, OverloadedError
from nimble_worker.core.result import Result
from nimble_worker.server.errors import STATUSES

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_NOT_JOBS = {"unauthorized", "forbidden", "not_found", "method_not_allowed"}


def new_registry() -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


class JobCounts:
    """An outcome that is not among `errors` counts as an internal error, which bounds the labels."""

    def __init__(self, errors: Iterable[str], registry: CollectorRegistry) -> None:
        jobs = Counter("nimble_jobs", "Jobs, by how they ended.", ["outcome"], registry=registry)
        # Every series starts at zero, or a rate would miss its first event.
        self._outcomes = {name: jobs.labels(name) for name in ("ok", "cancelled", "internal_error", *errors)}
        self._duration = Histogram(
            "nimble_job_duration_seconds",
            "From a job's arrival to its answer, for jobs that were answered.",
            buckets=SECONDS,
            registry=registry,
        )

    def count(self, outcome: str, seconds: float) -> None:
        self._outcomes.get(outcome, self._outcomes["internal_error"]).inc()
        if outcome == "ok":
            self._duration.observe(seconds)


class Metrics:
    def __init__(self, in_flight: Callable[[], int], limit: Callable[[], int]) -> None:
        self._registry = registry = new_registry()
        self._jobs = JobCounts((code for code in STATUSES if code not in _NOT_JOBS), registry)
        self._input_tokens = Counter("nimble_input_tokens", "Tokens in answered jobs.", registry=registry)
        Gauge(
            "nimble_jobs_in_flight", "Jobs being checked, waiting or running.", registry=registry
        ).set_function(in_flight)
        Gauge(
            "nimble_jobs_in_flight_limit", "Jobs in flight at which more are refused.", registry=registry
        ).set_function(limit)

    @contextmanager
    def request(self) -> Iterator["Tally"]:
        tally = Tally(self._jobs, self._input_tokens)
        try:
            yield tally
        except ClientDisconnect:
            tally.rest = "cancelled"
            raise
        except NimbleError as error:
            tally.rest = error.code
            raise
        finally:
            for _ in range(tally.open):
                self._jobs.count(tally.rest, 0)

    def count_refusal(self) -> None:
        self._jobs.count(OverloadedError.code, 0)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class Tally:
    """Counts a request's jobs. Those still `open` when it ends count as `rest`."""

    def __init__(self, jobs: JobCounts, input_tokens: Counter) -> None:
        self._jobs, self._input_tokens, self._arrived = jobs, input_tokens, time.perf_counter()
        self.open, self.rest = 1, "internal_error"

    def settle(self, outcome: Result | NimbleError) -> None:
        self.open -= 1
        if isinstance(outcome, Result):
            self._input_tokens.inc(outcome.usage.input_tokens)
        self._jobs.count(
            "ok" if isinstance(outcome, Result) else outcome.code, time.perf_counter() - self._arrived
        )
