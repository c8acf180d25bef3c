"""The library's public face: a model, loaded once, that answers jobs."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.blocking import BlockingClassifier, submit_checked
from nimble_worker.core.job import Job
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Progress
from nimble_worker.core.settings import model_settings
from nimble_worker.worker.pipeline import Pipeline

PathLike = str | os.PathLike[str]


class Classifier(Pipeline, BlockingClassifier):
    """Answers typed questions about a text. Safe to share between threads.

        with Classifier() as classifier:
            result = classifier.classify("I was charged twice.", "triage")

    The first use of a model downloads and builds it. Each argument is the command's flag of that
    name; see docs/settings.md. Every error raised is a NimbleError.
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
        on_progress: Callable[[Progress], None] | None = None,
    ) -> None:
        settings = model_settings(
            model=model, revision=revision, layout=layout, adapter=adapter, calibration=calibration,
            device=device, precision=precision, threads=threads, lanes=lanes, gpu_tuning=gpu_tuning,
            cache_dir=cache_dir,
        )  # fmt: skip
        super().__init__(settings, on_progress or ignore_progress)

    def submit(self, job: Job | Mapping[str, Any], *, max_prompt_tokens: int | None = None) -> Future[Result]:
        """Queue a job without blocking. Cancelling the future drops the job, or stops its run."""
        return submit_checked(
            job, lambda job: self.enqueue(replace(job, max_prompt_tokens=max_prompt_tokens))
        )
