"""A model on its device, and the threads that take jobs through it: tokenize, run, answer."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from nimble_worker.checkpoints.files import OnProgress
from nimble_worker.core.answers import answer_job
from nimble_worker.core.errors import UnavailableError
from nimble_worker.core.job import Job
from nimble_worker.core.result import Fingerprint, Result, Usage
from nimble_worker.core.settings import ModelSettings
from nimble_worker.engine.session import Interrupt
from nimble_worker.store.cards import find_card
from nimble_worker.worker.canary import CANARY
from nimble_worker.worker.startup import start_engine
from nimble_worker.worker.ticket import Ticket

# The name that TypeSafe's clients send unless told otherwise: it asks for no model in particular.
_ANY_MODEL = "jev-latest"


class Pipeline:
    """Safe to share between threads. `Classifier` calls it as it is, and `LoadedModel` supervises it."""

    def __init__(self, settings: ModelSettings, on_progress: OnProgress) -> None:
        self._model, self._fingerprint, self._engine = start_engine(settings, on_progress)
        # The job by which this model is checked.
        self.canary = CANARY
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
        """How many jobs run on the device at once."""
        return self._engine.lanes

    def enqueue(self, job: Job) -> Ticket:
        interrupt = Interrupt()
        ticket = Ticket(interrupt.set)
        self._start(partial(self._answer, job, ticket, interrupt))
        return ticket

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

    def _start(self, work: Callable[[], None]) -> Future[None]:
        with self._closing:
            if self._is_closed:
                raise UnavailableError("this classifier has been closed")
            return self._threads.submit(work)

    def _answer(self, job: Job, ticket: Ticket, interrupt: Interrupt) -> None:
        layout = self._model.layout
        try:
            interrupt.check()
            started = time.monotonic()
            plan = layout.plan(job, job.max_prompt_tokens)
            ticket.tokenize_seconds = time.monotonic() - started
            ticket.tokens, ticket.tokens_saved = plan.tokens_computed, plan.tokens_saved
            with self._engine.lane() as lane:
                if not ticket.set_running_or_notify_cancel():
                    return
                ticket.run_started_at = time.monotonic()
                try:
                    rows = lane.run(plan, interrupt)
                finally:
                    ticket.run_ended_at = time.monotonic()
            result = Result(
                model=self.name,
                answers=answer_job(job, layout.option_logits(job, rows), self._model.calibration),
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


def open_warmed_up(settings: ModelSettings, on_progress: OnProgress) -> Pipeline:
    """For a server: a device that is too small fails now, before any job is accepted."""
    pipeline = Pipeline(settings, on_progress)
    try:
        pipeline.warm_up()
    except BaseException:
        pipeline.close()
        raise
    return pipeline
