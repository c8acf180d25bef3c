"""A model on its device, and a job's way through it: tokenize, run, answer."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.answers import answer_job
from nimble_worker.core.errors import InvalidJobError, SettingsError
from nimble_worker.core.job import Job, Question
from nimble_worker.core.own_questions import NEEDS_TRAINING, named, with_own_questions
from nimble_worker.core.result import Fingerprint, Result, Usage
from nimble_worker.core.settings import ModelSettings
from nimble_worker.core.task_names import ANY_MODEL
from nimble_worker.prompts.plan import Embedder, Plan, Rows
from nimble_worker.store.built import LoadableModel
from nimble_worker.store.cards import find_card
from nimble_worker.worker.canary import CANARY
from nimble_worker.worker.run_queue import RunQueue
from nimble_worker.worker.startup import FoundModel, find_model, start_engine
from nimble_worker.worker.ticket import Ticket
from nimble_worker.worker.work import Finish

# A short text, by which the tokens that fill a run are counted in jobs.
_TYPICAL_TOKENS = 16


class Pipeline:
    """Safe to share between threads. A `LoadedModel` or a `Supervisor` watches its runs."""

    def __init__(
        self,
        settings: ModelSettings,
        on_progress: OnProgress,
        *,
        in_bulk: bool = False,
        found: FoundModel | None = None,
    ) -> None:
        """`in_bulk` favours rows a second over the time of a single job."""
        found = found or find_model(settings, on_progress)
        engine = start_engine(found, settings, in_bulk)
        self.lanes, self._is_strict = engine.lanes, settings.strict_model
        self._max_job_tokens = settings.max_job_tokens
        # A job whose questions are read has its text read for each option, and so fills a run by itself.
        is_packed = not found.model.reads_questions
        self.jobs_per_run = max(1, engine.packed_tokens // _TYPICAL_TOKENS) if is_packed else 1
        self._queue = RunQueue(engine)
        self._answer_as(found.model, found.fingerprint)

    def for_task(self, found: FoundModel) -> Self:
        """Another task on this very model, its weights and its lanes. Closing either closes both."""
        other, own = copy(self), self._model
        other._answer_as(replace(found.model, spec=own.spec, layout=own.layout), found.fingerprint)
        return other

    def _answer_as(self, model: LoadableModel, fingerprint: Fingerprint) -> None:
        self._model, self.name, self.fingerprint = model, model.name, fingerprint
        self.is_task = bool(model.task_questions)
        self._is_bare = isinstance(model.layout, Embedder) and not model.head
        # The job by which this model is checked.
        self.canary = model.layout.canary or (replace(CANARY, questions=()) if self.is_task else CANARY)
        if self._max_job_tokens:  # a low limit must not fail the model
            self.canary = replace(self.canary, max_job_tokens=sys.maxsize)

    @property
    def questions(self) -> tuple[Question, ...]:
        """The model's own, if it answers no others."""
        return self._model.questions

    def enqueue(self, job: Job, ticket: Ticket | None = None, *, may_block: bool = False) -> Ticket:
        return self._queue.submit(partial(self._prepare, job), ticket or Ticket(), may_block)

    def embed(
        self, job: Job, warnings: list[str] | None = None, ticket: Ticket | None = None
    ) -> Future[NDArray[np.float32]]:
        """The vector that a trained head reads. By the time it is done, `warnings` has gained the job's."""
        layout = self._model.layout
        if not isinstance(layout, Embedder):
            raise SettingsError(f"model: {self.name} is not an encoder, so no head can be trained on it")

        def prepare() -> tuple[Plan, Finish]:
            plan = layout.plan(self._limited(job))
            if warnings is not None:
                warnings.extend(plan.warnings)
            return plan, partial(layout.embedding, plan)

        return cast(Future[Any], self._queue.submit(prepare, ticket or Ticket()))

    def require_answers(self) -> None:
        if self._is_bare:
            raise SettingsError(f"model: {self.name} {NEEDS_TRAINING}")

    def warm_up(self) -> None:
        self._queue.warm_up()

    def close(self) -> None:
        self._queue.close()

    def _prepare(self, job: Job) -> tuple[Plan, Finish]:
        self.require_answers()
        model, warnings = self._model, self._other_model(job)
        job = whole = with_own_questions(job, self.questions, are_read=model.reads_questions)
        if self.is_task and model.reads_questions:
            # Whichever a job asks for, a task's questions are read as they were evaluated: all, in order.
            asked = {question.id: question for question in job.questions}
            whole = replace(job, questions=tuple(asked.get(each.id, each) for each in self.questions))
        plan = model.layout.plan(self._limited(whole), job.max_prompt_tokens)
        if not self.is_task:
            warnings += model.calibration.warnings(job.questions)
        return plan, partial(self._result, job, whole, plan, warnings)

    def _limited(self, job: Job) -> Job:
        if job.max_job_tokens or not self._max_job_tokens:
            return job
        return replace(job, max_job_tokens=self._max_job_tokens)

    def _result(self, job: Job, whole: Job, plan: Plan, warnings: list[str], rows: Sequence[Rows]) -> Result:
        model = self._model
        if model.head:
            scores = model.head.scores(cast(Embedder, model.layout).embedding(plan, rows))
            logits = [scores.logits[question.id] for question in job.questions]
            answers = answer_job(job, logits, model.calibration, scores.is_unfamiliar)
        else:
            answers = answer_job(whole, model.layout.option_logits(whole, rows), model.calibration)
        return Result(
            model=self.name,
            answers={question.id: answers[question.id] for question in job.questions},
            usage=Usage(input_tokens=plan.token_count),
            fingerprint=self.fingerprint,
            warnings=(*plan.warnings, *warnings),
        )

    def _other_model(self, job: Job) -> list[str]:
        if job.model in (None, ANY_MODEL, self.name):
            return []
        if (card := find_card(job.model or "")) and card.name == self.name:
            return []
        if self._is_strict:
            raise InvalidJobError(("model",), f"{named([job.model])} is not served here, only {self.name}")
        return [f"model: the job names another model than {self.name}, which answered it"]
