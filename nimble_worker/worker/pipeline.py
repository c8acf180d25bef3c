"""A model on its device, and the threads that take jobs through it: tokenize, run, answer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.answers import answer_job
from nimble_worker.core.errors import SettingsError, UnavailableError
from nimble_worker.core.job import Job, Question
from nimble_worker.core.own_questions import NEEDS_TRAINING, with_own_questions
from nimble_worker.core.result import Fingerprint, Result, Usage
from nimble_worker.core.settings import ModelSettings
from nimble_worker.engine.lanes import Lane
from nimble_worker.engine.session import Interrupt
from nimble_worker.prompts.plan import Embedder, Plan, Rows
from nimble_worker.store.cards import find_card
from nimble_worker.worker.canary import CANARY
from nimble_worker.worker.startup import start_engine
from nimble_worker.worker.ticket import Ticket

# The name that TypeSafe's clients send unless told otherwise: it asks for no model in particular.
_ANY_MODEL = "jev-latest"
# A short text, by which the tokens that fill a run are counted in jobs.
_TYPICAL_TOKENS = 16


class _Work:
    def __init__(self, job: Job, wants_embedding: bool) -> None:
        self.job, self.wants_embedding = job, wants_embedding
        self.plan = Plan(())
        # That of the run which holds it.
        self.interrupt: Interrupt | None = None
        self.is_cancelled = False
        self.ticket = Ticket(self._cancel)

    def _cancel(self) -> None:
        self.is_cancelled = True
        if self.interrupt:
            self.interrupt.set()

    def fail(self, error: Exception) -> None:
        if self.ticket.running() or self.ticket.set_running_or_notify_cancel():
            self.ticket.set_exception(error)


class Pipeline:
    """Safe to share between threads. `Classifier` calls it as it is, and `LoadedModel` supervises it."""

    def __init__(self, settings: ModelSettings, on_progress: OnProgress) -> None:
        self._model, self._fingerprint, self._engine = start_engine(settings, on_progress)
        # The job by which this model is checked.
        self.canary = self._model.layout.canary or CANARY
        self._is_bare = isinstance(self._model.layout, Embedder) and not self._model.head
        self.jobs_per_run = max(1, self._engine.packed_tokens // _TYPICAL_TOKENS)
        self._waiting: deque[_Work] = deque()
        # For each lane, one job runs while the next is tokenized and the last is written up.
        self._threads = ThreadPoolExecutor(2 * settings.lanes + 1, "nimble-job")
        self._closing = threading.Lock()
        self._is_closed = False

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def fingerprint(self) -> Fingerprint:
        return self._fingerprint

    @property
    def lanes(self) -> int:
        """How many runs are on the device at once."""
        return self._engine.lanes

    @property
    def questions(self) -> tuple[Question, ...]:
        """The model's own, if it answers no others."""
        return self._model.questions

    def enqueue(self, job: Job) -> Ticket:
        return self._queue(job, wants_embedding=False)

    def embed(self, job: Job) -> Future[NDArray[np.float32]]:
        """The vector that a trained head reads."""
        if not isinstance(self._model.layout, Embedder):
            raise SettingsError(f"model: {self.name} is not an encoder, so no head can be trained on it")
        return cast(Future[Any], self._queue(job, wants_embedding=True))

    def require_answers(self) -> None:
        if self._is_bare:
            raise SettingsError(f"model: {self.name} {NEEDS_TRAINING}")

    def warm_up(self) -> None:
        """See that the largest job fits, so that a device too small for it fails now and not under load."""
        self._start(self._engine.warm_up).result()

    def close(self) -> None:
        """Finish the jobs already submitted, then free the model."""
        with self._closing:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self._threads.shutdown()
            self._engine.close()

    def _queue(self, job: Job, wants_embedding: bool) -> Ticket:
        work = _Work(job, wants_embedding)
        self._start(self._run_packs if self._engine.packed_tokens else self._run_next, work)
        return work.ticket

    def _start(self, call: Callable[[], None], *work: _Work) -> Future[None]:
        with self._closing:
            if self._is_closed:
                raise UnavailableError("this classifier has been closed")
            self._waiting.extend(work)
            return self._threads.submit(call)

    def _run_next(self) -> None:
        if self._plan(work := self._waiting.popleft()):
            self._run(lambda: [work])

    def _run_packs(self) -> None:
        """No job waits for company: they gather while the lanes are busy."""
        while self._waiting:
            self._run(self._next_pack)

    def _next_pack(self) -> list[_Work]:
        pack: list[_Work] = []
        room = self._engine.packed_tokens
        with suppress(IndexError):  # none is waiting
            while room > 0:
                work = self._waiting.popleft()
                if not (work.plan.trees or self._plan(work)):
                    continue
                if pack and work.ticket.tokens > self._engine.packed_tokens:
                    # So that it holds no short job's answer back.
                    self._waiting.appendleft(work)
                    break
                pack.append(work)
                room -= work.ticket.tokens
        return pack

    def _plan(self, work: _Work) -> bool:
        ticket, started = work.ticket, time.monotonic()
        try:
            if work.is_cancelled:
                raise UnavailableError("the job was cancelled")
            if not work.wants_embedding:
                self.require_answers()
                work.job = with_own_questions(work.job, self.questions)
            work.plan = self._model.layout.plan(work.job, work.job.max_prompt_tokens)
        except Exception as error:
            work.fail(error)
            return False
        ticket.tokenize_seconds = time.monotonic() - started
        ticket.tokens, ticket.tokens_saved = work.plan.tokens_computed, work.plan.tokens_saved
        return True

    def _run(self, take: Callable[[], Sequence[_Work]]) -> None:
        """`take` gives the jobs, once a lane is free."""
        with self._engine.lane() as lane:
            pack = [w for w in take() if w.ticket.running() or w.ticket.set_running_or_notify_cancel()]
            outcome = _run_together(lane, pack) if pack else []
        if not isinstance(outcome, Exception):
            rows = iter(outcome)
            for work in pack:
                self._finish(work, [*islice(rows, len(work.plan.trees))])
        elif cancelled := [work for work in pack if work.is_cancelled]:
            for work in cancelled:
                work.fail(outcome)
            if others := [work for work in pack if work not in cancelled]:
                self._run(others.copy)
        elif len(pack) == 1:
            pack[0].fail(outcome)
        else:
            # So that only the job at fault fails.
            for work in pack:
                self._run([work].copy)

    def _finish(self, work: _Work, rows: Sequence[Rows]) -> None:
        try:
            outcome: Any = self._embedding(work, rows) if work.wants_embedding else self._result(work, rows)
        except Exception as error:
            work.fail(error)
        else:
            work.ticket.set_result(outcome)

    def _embedding(self, work: _Work, rows: Sequence[Rows]) -> NDArray[np.float32]:
        return cast(Embedder, self._model.layout).embedding(work.plan, rows)

    def _result(self, work: _Work, rows: Sequence[Rows]) -> Result:
        job, model = work.job, self._model
        if model.head:
            scores = model.head.scores(self._embedding(work, rows))
            logits = [scores.logits[question.id] for question in job.questions]
            answers = answer_job(job, logits, model.calibration, scores.is_unfamiliar)
        else:
            answers = answer_job(job, model.layout.option_logits(job, rows), model.calibration)
        return Result(
            model=self.name,
            answers=answers,
            usage=Usage(input_tokens=work.plan.token_count),
            fingerprint=self._fingerprint,
            warnings=(*work.plan.warnings, *self._other_model(job)),
        )

    def _other_model(self, job: Job) -> list[str]:
        card = find_card(job.model) if job.model else None
        if (card.name if card else job.model) in (None, _ANY_MODEL, self.name):
            return []
        return [f"model: the job names another model than {self.name}, which answered it"]


def _run_together(lane: Lane, pack: Sequence[_Work]) -> list[Rows] | Exception:
    interrupt, started = Interrupt(), time.monotonic()
    tokens = sum(work.ticket.tokens for work in pack)
    for work in pack:
        work.interrupt = interrupt
        work.ticket.start_run(started, work.ticket.tokens / tokens if tokens else 1.0)
        if work.is_cancelled:
            interrupt.set()
    try:
        return lane.run(Plan(tuple(tree for work in pack for tree in work.plan.trees)), interrupt)
    except Exception as error:
        return error
    finally:
        ended = time.monotonic()
        for work in pack:
            work.ticket.run_ended_at = ended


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
