"""A scorer under a `Watchdog`: its runs are timed, and its canary must keep its bits."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from nimble_worker.core.changes import Changes
from nimble_worker.core.errors import InvalidJobError, NimbleError, ScoringError, UnavailableError
from nimble_worker.core.job import Job
from nimble_worker.core.logs import log
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import Scorer, trace_of
from nimble_worker.core.timing import Timing
from nimble_worker.worker.canary import CANARY, digest_of
from nimble_worker.worker.observer import Observer
from nimble_worker.worker.watchdog import Run, Watchdog


@dataclass
class _Open:
    ticket: Future[Result]
    answer: asyncio.Future[Result]
    # What its caller is told, if it is ended from here.
    error: NimbleError | None = None

    def end(self, error: NimbleError) -> None:
        """Cancelling drops a job that waits, and interrupts one that runs."""
        self.error = self.error or error
        self.answer.cancel()


class WatchedModel:
    """`known_answer` is the canary's digest, if this fingerprint has given one before."""

    def __init__(
        self,
        scorer: Scorer,
        known_answer: str | None,
        timing: Timing,
        observer: Observer,
        on_fault: Callable[["WatchedModel", str], None],
    ) -> None:
        self.scorer = scorer
        self.known_answer = known_answer
        self.fault: str | None = None
        # While it does, the canary wants the device alone, and `score` must wait.
        self.holds_jobs = False
        self._observer = observer
        self._on_fault = on_fault
        self._clock = asyncio.get_running_loop().time
        self._watchdog = Watchdog(timing, self._clock())
        self._open: dict[Run, _Open] = {}
        self._is_hung = self._is_checking = False
        self._changes = Changes()

    @property
    def is_canary_due(self) -> bool:
        return self._watchdog.is_canary_due

    async def score(self, job: Job, max_prompt_tokens: int | None) -> Result:
        ticket = self.scorer.submit(job, max_prompt_tokens=max_prompt_tokens)
        self._observer.job_submitted(job, ticket, self.scorer.lanes)
        return await self._answer(ticket, self._watchdog.opened())

    async def check(self, *, at_least: int = 1) -> None:
        """Run the canary once for each lane, which take jobs in rotation. A failure sets `fault`."""
        runs: list[Run] = []
        self._is_checking = True
        try:
            for _ in range(max(at_least, self.scorer.lanes)):
                answer = digest_of(await self._canary(runs))
                self.known_answer = self.known_answer or answer
                if answer != self.known_answer:
                    raise ScoringError(f"its answer changed from {self.known_answer} to {answer}")
        except Exception as error:
            self._observer.happened("canary_failed")
            self._break(f"the canary failed: {error}")
        else:
            self._observer.happened("canary_passed")
            self._watchdog.canary_passed(sum(run.seconds for run in runs))
        finally:
            self._is_checking = False

    def tick(self) -> None:
        self._look()
        for run in self._watchdog.tick(self._clock()):
            log.warning("interrupting a run that is overdue", tokens=run.tokens, seconds=round(run.seconds))
            reason = f"the run was stopped after {run.seconds:.0f} s, far longer than such a job takes here"
            self._open[run].end(ScoringError(reason, retryable=True))
        if not self._is_hung and (hang := self._watchdog.hang):
            self._is_hung = True
            self._observer.happened("run_hung")
            self._break(hang)
        self._changes.announce()

    async def until_idle(self) -> None:
        """Or until it hangs, and never will be."""
        while (self._open or self._is_checking) and not self._is_hung:
            await self._changes.wait()

    def end_jobs(self, reason: str) -> None:
        for job in self._open.values():
            job.end(UnavailableError(reason))

    async def _canary(self, runs: list[Run]) -> Result:
        async def run_once() -> Result:
            if self.fault:
                raise UnavailableError(self.fault)
            ticket = self.scorer.submit(CANARY)
            runs.append(self._watchdog.opened())
            return await self._answer(ticket, runs[-1])

        try:
            return await run_once()
        except Exception:
            # A job on another lane may have taken the memory: only a failure alone counts.
            self.holds_jobs = True
            try:
                while self._open and not self.fault:
                    await self._changes.wait()
                return await run_once()
            finally:
                self.holds_jobs = False

    async def _answer(self, ticket: Future[Result], run: Run) -> Result:
        job = self._open[run] = _Open(ticket, asyncio.wrap_future(ticket))
        try:
            return await job.answer
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if job.error is None or (task and task.cancelling()):
                raise
            raise job.error from None
        finally:
            self._look()

    def _look(self) -> None:
        for run, job in list(self._open.items()):
            ticket, trace = job.ticket, trace_of(job.ticket)
            is_done, started, ended = ticket.done(), trace.run_started_at, trace.run_ended_at
            run.tokens = trace.tokens
            run.is_running = bool(started and not ended) if trace.submitted_at else ticket.running()
            if not is_done:
                continue
            del self._open[run]
            if not ticket.cancelled() and ticket.exception() is None:
                self._watchdog.answered(run, ended - started if started and ended else None)
            else:
                is_excused = job.answer.cancelled() or ticket.cancelled()
                is_excused = is_excused or isinstance(ticket.exception(), InvalidJobError)
                self._watchdog.failed(run, is_suspicious=not is_excused)

    def _break(self, reason: str) -> None:
        if self.fault is None:
            self.fault = reason
            self.end_jobs(reason)
            self._on_fault(self, reason)
