"""The library's public face: a model, loaded once, that answers jobs."""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, Self

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.answers import answer_job
from nimble_worker.core.errors import UnavailableError
from nimble_worker.core.images import ImageFile, local_images
from nimble_worker.core.job import Content, Job, job_from
from nimble_worker.core.question_sets import questions_document
from nimble_worker.core.result import Fingerprint, Result, Usage
from nimble_worker.core.scorer import Progress, Trace
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.session import Interrupt
from nimble_worker.store.cards import find_card
from nimble_worker.worker.startup import start_engine

PathLike = str | os.PathLike[str]

# The name that TypeSafe's clients send unless told otherwise: it asks for no model in particular.
_ANY_MODEL = "jev-latest"


class _Ticket(Future[Result]):
    """Cancelling it also stops a job that is running; that job then fails with UnavailableError."""

    def __init__(self) -> None:
        super().__init__()
        self.interrupt = Interrupt()
        self.trace = Trace(time.monotonic())

    def cancel(self) -> bool:
        self.interrupt.set()
        return super().cancel()


class Classifier:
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
        self._model, self._fingerprint, self._engine = start_engine(settings, on_progress or ignore_progress)
        # For each lane, one job runs while the next is tokenized and the last is written up.
        self._workers = ThreadPoolExecutor(2 * lanes + 1, "nimble-job")
        self._closing = threading.Lock()
        self._closed = False

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def fingerprint(self) -> Fingerprint:
        return self._fingerprint

    @property
    def lanes(self) -> int:
        """How many jobs run on the device at once."""
        return self._engine.lanes

    def classify(
        self,
        state: Content,
        questions: Mapping[str, Any] | PathLike,
        *,
        images: Sequence[ImageFile] = (),
        logits: bool = False,
    ) -> Result:
        """`questions` maps ids to questions, or names a built-in set or a file that does."""
        document = {"state": state, "questions": questions_document(questions), "logits": logits}
        ticket = self.submit(job_from(document, local_images(images)))
        try:
            return ticket.result()
        finally:
            ticket.cancel()  # stops the run if the wait was interrupted

    def submit(self, job: Job | Mapping[str, Any], *, max_prompt_tokens: int | None = None) -> Future[Result]:
        """Queue a job without blocking. Cancelling the future drops the job, or stops its run."""
        ticket = _Ticket()
        try:
            checked = job if isinstance(job, Job) else job_from(job)
            self._queue(partial(self._settle, ticket, checked, max_prompt_tokens))
        except Exception as error:
            ticket.set_exception(error)
        return ticket

    def warm_up(self) -> None:
        """See that the largest job fits, so that a device too small for it fails now and not under load."""
        self._queue(self._engine.warm_up).result()

    def close(self) -> None:
        """Finish the jobs already submitted, then free the model."""
        with self._closing:
            was_closed, self._closed = self._closed, True
        if not was_closed:
            self._workers.shutdown()
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _queue(self, work: Callable[[], None]) -> Future[None]:
        with self._closing:
            if self._closed:
                raise UnavailableError("this classifier has been closed")
            return self._workers.submit(work)

    def _settle(self, ticket: _Ticket, job: Job, max_prompt_tokens: int | None) -> None:
        layout, trace = self._model.layout, ticket.trace
        try:
            ticket.interrupt.check()
            started = time.monotonic()
            plan = layout.plan(job, max_prompt_tokens)
            trace.tokenize_seconds = time.monotonic() - started
            trace.tokens, trace.tokens_saved = plan.tokens_computed, plan.tokens_saved
            with self._engine.lane() as lane:
                if not ticket.set_running_or_notify_cancel():
                    return
                trace.run_started_at = time.monotonic()
                try:
                    readings = lane.run(plan, ticket.interrupt)
                finally:
                    trace.run_ended_at = time.monotonic()
            result = Result(
                model=self.name,
                answers=answer_job(job, layout.option_logits(job, readings), self._model.calibration),
                usage=Usage(input_tokens=plan.token_count),
                fingerprint=self._fingerprint,
                warnings=(*plan.warnings, *self._other_model(job)),
            )
        except Exception as error:
            if ticket.running() or ticket.set_running_or_notify_cancel():
                ticket.set_exception(error)
        else:
            ticket.set_result(result)

    def _other_model(self, job: Job) -> list[str]:
        card = find_card(job.model or "")
        if (card.name if card else job.model) in (None, _ANY_MODEL, self.name):
            return []
        return [f"model: the job names another model than {self.name}, which answered it"]
