"""A model on its device, and a job's way through it: tokenize, run, answer."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.answers import answer_job
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import Job, Question
from nimble_worker.core.own_questions import NEEDS_TRAINING, with_own_questions
from nimble_worker.core.result import Result, Usage
from nimble_worker.core.settings import ModelSettings
from nimble_worker.prompts.plan import Embedder, Plan, Rows
from nimble_worker.store.cards import find_card
from nimble_worker.worker.canary import CANARY
from nimble_worker.worker.run_queue import Finish, RunQueue
from nimble_worker.worker.startup import start_engine
from nimble_worker.worker.ticket import Ticket

# The name that TypeSafe's clients send unless told otherwise: it asks for no model in particular.
_ANY_MODEL = "jev-latest"
# A short text, by which the tokens that fill a run are counted in jobs.
_TYPICAL_TOKENS = 16


class Pipeline:
    """Safe to share between threads. `Classifier` calls it as it is, and `LoadedModel` supervises it."""

    def __init__(self, settings: ModelSettings, on_progress: OnProgress, *, in_bulk: bool = False) -> None:
        """`in_bulk` favours rows a second over the time of a single job."""
        self._model, self.fingerprint, engine = start_engine(settings, on_progress, in_bulk)
        self.name, self.lanes = self._model.name, engine.lanes
        # The job by which this model is checked.
        self.canary = self._model.layout.canary or CANARY
        self._is_bare = isinstance(self._model.layout, Embedder) and not self._model.head
        # A job that brings its questions reads its text for each option, and so fills a run by itself.
        self.jobs_per_run = max(1, engine.packed_tokens // _TYPICAL_TOKENS) if self.questions else 1
        self._queue = RunQueue(engine)

    @property
    def questions(self) -> tuple[Question, ...]:
        """The model's own, if it answers no others."""
        return self._model.questions

    def enqueue(self, job: Job, *, may_block: bool = False) -> Ticket:
        return self._queue.submit(partial(self._prepare, job), may_block)

    def embed(self, job: Job, warnings: list[str] | None = None) -> Future[NDArray[np.float32]]:
        """The vector that a trained head reads. By the time it is done, `warnings` has gained the job's."""
        layout = self._model.layout
        if not isinstance(layout, Embedder):
            raise SettingsError(f"model: {self.name} is not an encoder, so no head can be trained on it")

        def prepare() -> tuple[Plan, Finish]:
            plan = layout.plan(job)
            if warnings is not None:
                warnings.extend(plan.warnings)
            return plan, partial(layout.embedding, plan)

        return cast(Future[Any], self._queue.submit(prepare))

    def require_answers(self) -> None:
        if self._is_bare:
            raise SettingsError(f"model: {self.name} {NEEDS_TRAINING}")

    def warm_up(self) -> None:
        self._queue.warm_up()

    def close(self) -> None:
        self._queue.close()

    def _prepare(self, job: Job) -> tuple[Plan, Finish]:
        self.require_answers()
        job = with_own_questions(job, self.questions)
        plan = self._model.layout.plan(job, job.max_prompt_tokens)
        return plan, partial(self._result, job, plan)

    def _result(self, job: Job, plan: Plan, rows: Sequence[Rows]) -> Result:
        model = self._model
        if model.head:
            scores = model.head.scores(cast(Embedder, model.layout).embedding(plan, rows))
            logits = [scores.logits[question.id] for question in job.questions]
            answers = answer_job(job, logits, model.calibration, scores.is_unfamiliar)
        else:
            answers = answer_job(job, model.layout.option_logits(job, rows), model.calibration)
        return Result(
            model=self.name,
            answers=answers,
            usage=Usage(input_tokens=plan.token_count),
            fingerprint=self.fingerprint,
            warnings=(*plan.warnings, *self._other_model(job)),
        )

    def _other_model(self, job: Job) -> list[str]:
        card = find_card(job.model) if job.model else None
        if (card.name if card else job.model) in (None, _ANY_MODEL, self.name):
            return []
        return [f"model: the job names another model than {self.name}, which answered it"]


def open_warmed_up(settings: ModelSettings, on_progress: OnProgress) -> Pipeline:
    """For a server: a device that is too small fails now, before any job is accepted."""
    pipeline = Pipeline(settings, on_progress)
    try:
        pipeline.require_answers()
        pipeline.warm_up()
    except BaseException:
        pipeline.close()
        raise
    return pipeline
