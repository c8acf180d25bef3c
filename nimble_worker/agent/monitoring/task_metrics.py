"""A worker's jobs and answers by task. A single model counts as one task, of its own name."""

from collections.abc import Iterator, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from nimble_worker.core.errors import InvalidJobError
from nimble_worker.core.job import Job
from nimble_worker.core.scorer import ModelInfo
from nimble_worker.server.metrics import SECONDS
from nimble_worker.worker.ticket import Ticket

_OUTCOMES, _FLAGS = ("ok", "refused", "failed", "cancelled"), ("true", "false")


class TaskMetrics:
    """Only the tasks that are served have series, so swaps add none."""

    def __init__(self, registry: CollectorRegistry) -> None:
        counter = partial(Counter, registry=registry)
        jobs = counter("nimble_task_jobs", "Jobs that reached a task.", ["task", "outcome"])
        answers = counter(
            "nimble_task_answers", "Answers, by whether they are for review.", ["task", "review"]
        )
        inputs = counter(
            "nimble_trained_inputs",
            "Jobs that a trained task answered, by whether they were unlike its training rows.",
            ["task", "unfamiliar"],
        )
        self._duration = Histogram(
            "nimble_task_duration_seconds",
            "From a job's reaching its task to its answer.",
            ["task"],
            buckets=(0.001, 0.0025, *SECONDS),
            registry=registry,
        )
        self._counters = {jobs: _OUTCOMES, answers: _FLAGS, inputs: _FLAGS}
        # Replaced whole, as a pipeline's thread may be reading it.
        self._series: dict[str, _Series] = {}
        self._tasks: Sequence[ModelInfo] = ()
        self._default = ""
        registry.register(self)

    def now_serving(self, tasks: Sequence[ModelInfo]) -> None:
        gone = self._series.keys() - {task.name for task in tasks}
        self._series = {
            task.name: _Series(
                *(
                    {value: each.labels(task.name, value) for value in its}
                    for each, its in self._counters.items()
                ),
                duration=self._duration.labels(task.name),
            )
            for task in tasks
        }
        self._tasks, self._default = tasks, next((task.name for task in tasks if task.is_default), "")
        for name in gone:
            self._duration.remove(name)
            for counter, values in self._counters.items():
                for value in values:
                    counter.remove(name, value)

    def count(self, job: Job, ticket: Ticket, now: float) -> None:
        """On the pipeline's thread."""
        series = self._series.get(job.model or "") or self._series.get(self._default)
        if series is None:
            return
        series.jobs[_outcome(ticket)].inc()
        if ticket.is_answered:
            answers = list(ticket.result().answers.values())
            for_review = sum(bool(answer.review) for answer in answers)
            series.duration.observe(now - ticket.submitted_at)
            series.answers["true"].inc(for_review)
            series.answers["false"].inc(len(answers) - for_review)
            if answers[0].unfamiliar is not None:
                series.inputs[str(answers[0].unfamiliar).lower()].inc()

    def collect(self) -> Iterator[Metric]:
        info = GaugeMetricFamily(
            "nimble_task_info", "The tasks that are served.", labels=["task", "fingerprint"]
        )
        for task in self._tasks:
            info.add_metric([task.name, task.fingerprint.id], 1)
        yield info


class _Series:
    def __init__(self, *counters: dict[str, Counter], duration: Histogram) -> None:
        (self.jobs, self.answers, self.inputs), self.duration = counters, duration


def _outcome(ticket: Ticket) -> str:
    if ticket.is_answered:
        return "ok"
    if ticket.is_withdrawn or ticket.cancelled():
        return "cancelled"
    return "refused" if isinstance(ticket.exception(), InvalidJobError) else "failed"
