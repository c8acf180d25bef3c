"""The scorer in this process: a pipeline whose runs are timed, and whose canary must keep its bits."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Self, TypeVar

from nimble_worker.aio import Changes, Inbox, in_daemon_thread
from nimble_worker.core.errors import (
    FilesChangedError,
    FingerprintMismatchError,
    HungError,
    InvalidJobError,
    ModelError,
    NimbleError,
    ScoringError,
    SharedHangError,
    UnavailableError,
)
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.own_questions import with_own_questions
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Health, ModelInfo
from nimble_worker.worker.canary import digest_of
from nimble_worker.worker.observer import Observer
from nimble_worker.worker.ticket import Ticket
from nimble_worker.worker.watchdog import Run, Stopwatch, Watchdog, WatchdogTiming

if TYPE_CHECKING:
    from nimble_worker.worker.pipeline import Pipeline

T = TypeVar("T")


@dataclass
class _OpenJob:
    ticket: Ticket
    answer: asyncio.Future[Result]
    # What its caller is told, if it is ended from here.
    error: NimbleError | None = None

    def end(self, error: NimbleError) -> None:
        """Cancelling drops a job that waits, and interrupts one that runs."""
        self.error = self.error or error
        self.answer.cancel()

    def deliver(self) -> None:
        if self.answer.done():
            return
        if self.ticket.cancelled():
            self.answer.cancel()
        elif error := self.ticket.exception():
            self.answer.set_exception(error)
        else:
            self.answer.set_result(self.ticket.result())


class LoadedModel:
    """After a hang or a failed canary it refuses every job, and `health` says why. Call `start` first.

    `known_answer` is the canary's digest, if this fingerprint has given one before. While `may_check`
    is false, a canary that is due waits.
    """

    def __init__(
        self,
        pipeline: "Pipeline",
        timing: WatchdogTiming | None = None,
        observer: Observer | None = None,
        known_answer: str = "",
        may_check: Callable[[], bool] = lambda: True,
    ) -> None:
        # For each lane, one run's jobs are on the device while the next one's are tokenized.
        self.capacity = 2 * pipeline.lanes * pipeline.jobs_per_run
        self.known_answer = known_answer
        self.pipeline, self._may_check = pipeline, may_check
        self._timing, self._observer = timing or WatchdogTiming(), observer or Observer()
        self._watchdog = Watchdog(self._timing, monotonic())
        self._open: dict[Run, _OpenJob] = {}
        self.fault: str | None = None
        self._on_fault: Callable[[str], None] | None = None
        self._is_hung = self._is_closing = False
        # Held by a canary that wants the device alone.
        self._entry = asyncio.Lock()
        self._changes = Changes()

    async def start(self, on_fault: Callable[[str], None] | None = None) -> Self:
        """Begin to watch it. A model that fails its first canary is freed, and raises ModelError.

        `on_fault` is told the reason for a later fault.
        """
        self._inbox = Inbox()
        self._ticking = asyncio.create_task(self._keep_ticking())
        self._checking = asyncio.create_task(self._check(max(2, self.pipeline.lanes)))
        try:
            await self._checking
        except asyncio.CancelledError:
            # The process is ending, and must not wait for a first run that may take minutes.
            self._ticking.cancel()
            raise
        if self.fault:
            await self.close()
            raise ModelError(f"the model loaded, but {self.fault}")
        self._on_fault = on_fault
        return self

    async def score(self, job: Job, task: "Pipeline | None" = None) -> Result:
        """`task` is another pipeline on this model."""
        task = task or self.pipeline
        if job.pin is not None and job.pin != (own := task.fingerprint.id):
            raise FingerprintMismatchError.between(job.pin, own)
        asked = with_own_questions(job, task.questions)
        async with self._entry:
            run = self._submit(job, task)
        self._observer.job_submitted(asked, self._open[run].ticket, task.lanes)
        return await self._answer(run)

    async def canary_answer(self, task: "Pipeline") -> str:
        return (await self._run_canary(task))[1]

    async def health(self) -> Health:
        return Health([info_of(self.pipeline, self.known_answer)], self.fault)

    async def close(self) -> None:
        """Raises HungError if a thread stays stuck."""
        self._is_closing = True
        self._checking.cancel()
        # Behind the jobs that a canary has held back.
        async with self._entry:
            while self._open and not self._is_hung:
                await self._changes.wait()
        self._ticking.cancel()
        what = f"{self.fault}; freeing the model" if self.fault else "freeing the model"
        await unless_hung(in_daemon_thread(self.pipeline.close), what, self._timing.hung_after, self._timing)

    def _submit(self, job: Job, task: "Pipeline") -> Run:
        if self.fault:
            raise UnavailableError(self.fault)
        ticket, run = task.enqueue(job), self._watchdog.opened()
        self._open[run] = _OpenJob(ticket, asyncio.Future())
        # Not the job itself, whose cycle with its ticket would keep its images until a collection.
        ticket.add_done_callback(lambda _: self._inbox.post(partial(self._deliver, run)))
        return run

    def _deliver(self, run: Run) -> None:
        if job := self._open.get(run):
            job.deliver()

    async def _answer(self, run: Run) -> Result:
        job = self._open[run]
        try:
            return await job.answer
        except asyncio.CancelledError:
            job.ticket.cancel()
            task = asyncio.current_task()
            if job.error is None or (task and task.cancelling()):
                raise
            raise job.error from None
        finally:
            if run in self._open:
                self._update(run)
            self._check_if_due()

    def _update(self, run: Run) -> None:
        """Tell the watchdog how far a job has come. A cancelled one stays open until its run stops."""
        job = self._open[run]
        ticket, answer = job.ticket, job.answer
        is_done = ticket.done()
        self._watchdog.started(run, ticket.run_started_at)
        run.tokens, run.is_running, run.share = ticket.tokens, ticket.is_on_device, ticket.run_share
        if not is_done:
            return
        self._open.pop(run).deliver()
        if not self._open:
            self._changes.announce()
        if ticket.is_answered:
            self._watchdog.answered(run, ticket.run_seconds(monotonic()) * ticket.run_share)
        elif answer.cancelled() or ticket.cancelled():
            self._watchdog.failed(run, is_suspicious=False)
        else:
            self._watchdog.failed(run, is_suspicious=not isinstance(ticket.exception(), InvalidJobError))
        if not ticket.cancelled() and isinstance(error := ticket.exception(), FilesChangedError):
            self._fail(str(error))

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(self._timing.tick)
            # A batch keeps a thousand jobs waiting, of which there is nothing to tell.
            for run, job in list(self._open.items()):
                if job.ticket.run_started_at is not None or job.answer.done():
                    self._update(run)
            for run in self._watchdog.tick(monotonic()):
                log.warning(
                    "interrupting a run that is overdue", tokens=run.tokens, seconds=round(run.seconds)
                )
                if run.share < 1:
                    self._open[run].ticket.interrupt()
                else:
                    self._open[run].end(run.overdue_error())
            if not self._is_hung and (hang := self._watchdog.hang):
                self._is_hung = True
                self._observer.happened("run_hung")
                hung = {run: job for run, job in self._open.items() if run.is_hung}
                known = {run: job for run, job in hung.items() if job.ticket.is_alone_on_device()}
                for run, job in (known or hung).items():
                    job.end(run.overdue_error() if known else SharedHangError(hang))
                self._fail(hang)
            self._check_if_due()

    def _check_if_due(self) -> None:
        is_free = self._checking.done() and not (self.fault or self._is_closing)
        if is_free and self._watchdog.is_canary_due and self._may_check():
            self._checking = asyncio.create_task(self._check(self.pipeline.lanes))

    async def _check(self, times: int) -> None:
        """Lanes take jobs in rotation, so as many canaries as lanes try each."""
        seconds = 0.0
        try:
            for _ in range(times):
                run, answer = await self._run_canary(self.pipeline)
                seconds += run.seconds
                self.known_answer = self.known_answer or answer
                if answer != self.known_answer:
                    raise ScoringError(f"its answer changed from {self.known_answer} to {answer}")
        except Exception as error:
            self._observer.happened("canary_failed")
            self._fail(f"the canary failed: {error}")
        else:
            self._observer.happened("canary_passed")
            self._watchdog.canary_passed(seconds)

    async def _run_canary(self, task: "Pipeline") -> tuple[Run, str]:
        async def run_once() -> tuple[Run, str]:
            run = self._submit(task.canary, task)
            return run, digest_of(await self._answer(run))

        try:
            return await run_once()
        except Exception:
            # A job on another lane may have taken the memory: only a failure alone counts.
            async with self._entry:
                while self._open and not self.fault:
                    await self._changes.wait()
                return await run_once()

    def _fail(self, reason: str) -> None:
        if self.fault is None:
            log.error("the model takes no more jobs", model=self.pipeline.name, reason=reason)
            self.fault = reason
            for job in self._open.values():
                job.end(UnavailableError(reason))
            if self._on_fault:
                self._on_fault(reason)
        self._changes.announce()


def info_of(pipeline: "Pipeline", canary_answer: str) -> ModelInfo:
    return ModelInfo(pipeline.name, pipeline.fingerprint, canary_answer, pipeline.questions, pipeline.is_task)


async def unless_hung(
    outcome: Future[T],
    what: str,
    timeout: float,
    timing: WatchdogTiming,
    progress: Callable[[], object] = lambda: None,
) -> T:
    """Raises HungError after `timeout` seconds in which `progress` gave nothing new."""
    waiter = asyncio.wrap_future(outcome)
    stopwatch, shown = Stopwatch(timing.tick, monotonic()), progress()
    try:
        while not (await asyncio.wait([waiter], timeout=timing.tick))[0]:
            stopwatch.advance(monotonic())
            if shown != (shown := progress()):
                stopwatch.seconds = 0.0
            if stopwatch.seconds > timeout:
                raise HungError(f"{what} hung: it had not ended after {timeout:.0f} s")
        return waiter.result()
    finally:
        waiter.cancel()
