"""What an agent's /metrics shows. No label holds anything that a client wrote."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from prometheus_client import Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from nimble_worker.agent.health import AgentHealth
from nimble_worker.agent.monitoring.answer_metrics import AnswerMetrics, QuestionSets
from nimble_worker.agent.monitoring.busy_time import BusyTime
from nimble_worker.agent.monitoring.task_metrics import TaskMetrics
from nimble_worker.core.job import Job
from nimble_worker.core.scorer import ModelInfo
from nimble_worker.core.task_names import fingerprint_id
from nimble_worker.server.metrics import SECONDS, JobCounts, new_registry
from nimble_worker.worker.observer import Event, Observer
from nimble_worker.worker.ticket import Ticket

_OUTCOMES = (
    "invalid_json", "invalid_job", "prompt_too_long", "fingerprint_mismatch", "deadline_exceeded",
    "unavailable", "scoring_failed", "device_unavailable", "superseded",
)  # fmt: skip


class AgentMetrics(Observer):
    def __init__(self, sets: QuestionSets) -> None:
        self._registry = registry = new_registry()
        counter = partial(Counter, registry=registry)
        seconds = partial(Histogram, buckets=(0.001, 0.0025, *SECONDS), registry=registry)
        self._jobs = JobCounts(_OUTCOMES, registry)
        self._queue = seconds("nimble_job_queue_seconds", "A job's wait in this worker for a lane.")
        self._tokenize = seconds("nimble_job_tokenize_seconds", "Tokenizing a job, and decoding its images.")
        self._run = seconds("nimble_job_run_seconds", "A job's time on the device.")
        self._computed = counter("nimble_tokens_computed", "Tokens computed for answered jobs.")
        self._saved = counter("nimble_tokens_saved", "Tokens that shared prefixes spared those jobs.")
        canaries = counter("nimble_canary_runs", "Runs of the known-answer job.", ["outcome"])
        loads = counter("nimble_model_loads", "Attempts to load a model.", ["outcome"])
        self._events: dict[Event, Counter] = {
            "reconnected": counter("nimble_reconnects", "Connections to the balancer after the first."),
            "run_hung": counter("nimble_hung_runs", "Runs that outlasted their deadline."),
            "canary_passed": canaries.labels("ok"),
            "canary_failed": canaries.labels("failed"),
            "load_succeeded": loads.labels("ok"),
            "load_failed": loads.labels("failed"),
        }
        self._answers = AnswerMetrics(sets, registry)
        self._tasks = TaskMetrics(registry)
        self._busy = BusyTime()
        self._health = AgentHealth()
        registry.register(self)

    def now_serving(self, models: Sequence[ModelInfo]) -> None:
        self._answers.watch_own_questions(models)
        self._tasks.now_serving(models)

    def job_submitted(self, job: Job, ticket: Ticket, lanes: int) -> None:
        self._busy.open(ticket, lanes)
        ticket.add_done_callback(lambda _: self._scored(job, ticket))

    def job_ended(self, outcome: str, seconds: float) -> None:
        self._jobs.count(outcome, seconds)

    def happened(self, event: Event) -> None:
        self._events[event].inc()

    def exposition(self, health: AgentHealth) -> bytes:
        self._health = health
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        health, gauge = self._health, GaugeMetricFamily
        yield CounterMetricFamily(
            "nimble_device_busy_seconds",
            "Time spent running jobs, over the number of lanes: its rate is the share of the device in use.",
            self._busy.seconds(time.monotonic()),
        )
        yield gauge("nimble_slots_offered", "Slots offered to the balancer.", health.slots_offered)
        yield gauge("nimble_slots_busy", "Jobs that are open here.", health.slots_busy)
        yield gauge("nimble_balancer_connected", "1 while connected.", int(health.connected))
        yield gauge("nimble_healthy", "1 while /health passes.", int(health.fault is None))
        yield gauge("nimble_ready", "1 while /ready passes.", int(health.obstacle is None))
        model = gauge(
            "nimble_model_info", "The loaded model.", labels=["model", "fingerprint", "precision", "device"]
        )
        if health.model and health.tasks:
            precisions = ", ".join(sorted({task.fingerprint.precision for task in health.tasks}))
            devices = ", ".join(sorted({task.fingerprint.device for task in health.tasks}))
            model.add_metric([health.model, fingerprint_id(health.tasks), precisions, devices], 1)
        yield model

    def _scored(self, job: Job, ticket: Ticket) -> None:
        """On the pipeline's thread."""
        now = time.monotonic()
        self._busy.close(ticket, now)
        self._tasks.count(job, ticket, now)
        if ticket.is_answered and ticket.run_started_at:
            self._answers.count(job, ticket.result())
            self._computed.inc(ticket.tokens)
            self._saved.inc(ticket.tokens_saved)
            self._tokenize.observe(ticket.tokenize_seconds)
            self._queue.observe(
                max(0.0, ticket.run_started_at - ticket.submitted_at - ticket.tokenize_seconds)
            )
            self._run.observe(ticket.run_seconds(now))
