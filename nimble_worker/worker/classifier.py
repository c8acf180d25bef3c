"""The library's public face: a model, loaded once, that answers jobs."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.blocking import BlockingClassifier, submit_checked, wait_for
from nimble_worker.core.job import Job
from nimble_worker.core.result import Fingerprint, Result
from nimble_worker.core.scorer import Progress
from nimble_worker.core.settings import model_settings
from nimble_worker.worker.pipeline import Pipeline
from nimble_worker.worker.pipelines import open_pipelines
from nimble_worker.worker.supervisor import Supervisor

PathLike = str | os.PathLike[str]


class Classifier(BlockingClassifier):
    """Answers typed questions about a text. Safe to share between threads.

        with Classifier() as classifier:
            result = classifier.classify("I was charged twice.", "triage")

    The first use of a model downloads and builds it. Each argument is the command's flag of that
    name; see docs/settings.md. Of a catalogue it loads every task. Every error raised is a NimbleError.
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        revision: str | None = None,
        layout: str | None = None,
        adapter: PathLike | None = None,
        calibration: PathLike | None = None,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        precision: Literal["auto", "fp32", "fp16", "int8", "w8a8"] = "auto",
        threads: int | None = None,
        lanes: int = 1,
        gpu_tuning: str | None = None,
        cache_dir: PathLike | None = None,
        strict_model: bool = False,
        max_job_tokens: int | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> None:
        settings = model_settings(
            model=model, revision=revision, layout=layout, adapter=adapter, calibration=calibration,
            device=device, precision=precision, threads=threads, lanes=lanes, gpu_tuning=gpu_tuning,
            cache_dir=cache_dir, strict_model=strict_model, max_job_tokens=max_job_tokens,
        )  # fmt: skip
        self._pipelines = open_pipelines(settings, on_progress or ignore_progress, {}, to_serve=False)
        self._supervisors = {key: Supervisor() for key in self._pipelines.opened}

    @property
    def tasks(self) -> dict[str, Fingerprint]:
        """By name. A single model is one task; `name` and `fingerprint` are the default task's."""
        return {name: pipeline.fingerprint for name, pipeline in self._pipelines.by_task.items()}

    @property
    def _pipeline(self) -> Pipeline:
        return self._pipelines.by_task[self._pipelines.task_for(None)]

    @property
    def name(self) -> str:
        return self._pipeline.name

    @property
    def fingerprint(self) -> Fingerprint:
        return self._pipeline.fingerprint

    @property
    def lanes(self) -> int:
        """How many runs are on the device at once."""
        return next(iter(self._pipelines.by_task.values())).lanes

    def submit(self, job: Job | Mapping[str, Any], *, max_prompt_tokens: int | None = None) -> Future[Result]:
        """Queue a job without blocking. Cancelling the future drops the job, or stops its run."""
        return submit_checked(
            job, lambda job: self._enqueue(replace(job, max_prompt_tokens=max_prompt_tokens))
        )

    def _answer(self, job: Job) -> Result:
        return wait_for(self._enqueue(job, may_block=True))

    def _enqueue(self, job: Job, may_block: bool = False) -> Future[Result]:
        task = self._pipelines.task_for(job.model)
        enqueue = partial(self._pipelines.by_task[task].enqueue, job, may_block=may_block)
        return self._supervisors[self._pipelines.keys[task]].watch(enqueue)

    def warm_up(self) -> None:
        """See that the largest job fits, so that a device too small for it fails now and not under load."""
        for pipeline in self._pipelines.opened.values():
            pipeline.warm_up()

    def close(self) -> None:
        """Finish the jobs already submitted, then free the model, unless it has hung."""
        for key, pipeline in self._pipelines.opened.items():
            self._supervisors[key].close(pipeline.close)
