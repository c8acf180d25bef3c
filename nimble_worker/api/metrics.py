"""What /metrics shows. No label holds anything that a client wrote."""

import time
from collections.abc import Iterator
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

from nimble_worker.api.admission import Admission
from nimble_worker.api.errors import STATUSES
from nimble_worker.decisions.errors import NimbleError

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_NOT_JOBS = {"unauthorized", "forbidden", "not_found", "method_not_allowed"}


class Metrics:
    def __init__(self, admission: Admission) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        jobs = Counter("nimble_jobs", "Jobs, by how they ended.", ["outcome"], registry=registry)
        # Every series starts at zero, or a rate would miss its first event.
        outcomes = ["ok", "cancelled", *(code for code in STATUSES if code not in _NOT_JOBS)]
        self._outcomes = {outcome: jobs.labels(outcome) for outcome in outcomes}
        self._duration = Histogram(
            "nimble_job_duration_seconds",
            "From a job's arrival to its answer, for jobs that were answered.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.input_tokens = Counter("nimble_input_tokens", "Tokens in answered jobs.", registry=registry)
        Gauge("nimble_jobs_in_flight", "Jobs arriving, waiting or running.", registry=registry).set_function(
            lambda: admission.admitted
        )
        Gauge(
            "nimble_jobs_in_flight_limit", "Jobs in flight at which more are refused.", registry=registry
        ).set_function(lambda: admission.limit)

    @contextmanager
    def job(self) -> Iterator[None]:
        started, outcome = time.perf_counter(), "internal_error"
        try:
            yield
        except ClientDisconnect:
            outcome = "cancelled"
            raise
        except NimbleError as error:
            outcome = error.code if error.code in self._outcomes else outcome
            raise
        else:
            outcome = "ok"
            self._duration.observe(time.perf_counter() - started)
        finally:
            self._outcomes[outcome].inc()

    def exposition(self) -> bytes:
        return generate_latest(self._registry)
