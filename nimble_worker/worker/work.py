"""A job's steps around its run. Whatever a step throws, the job's ticket is settled."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nimble_worker.core.errors import NimbleError, ScoringError, UnavailableError, drop_frames
from nimble_worker.core.logs import log
from nimble_worker.prompts.plan import Plan, Rows
from nimble_worker.worker.ticket import Ticket

Finish = Callable[[Sequence[Rows]], Any]
# Tokenizes a job, and says how its rows become its outcome.
Prepare = Callable[[], tuple[Plan, Finish]]

_UNPLANNED = Plan(())


@dataclass(eq=False, slots=True, weakref_slot=True)
class Work:
    prepare: Prepare
    ticket: Ticket
    plan: Plan = _UNPLANNED
    finish: Finish = list
    _is_tried: bool = False
    _planning: threading.Lock = field(default_factory=threading.Lock)

    def is_planned(self) -> bool:
        """Plans it, if that is still to do. A job that cannot be planned fails here."""
        with self._planning:
            if not self._is_tried:
                self._plan()
                self._is_tried = True
        return self.plan is not _UNPLANNED

    def succeed(self, rows: Sequence[Rows]) -> None:
        try:
            outcome = self.finish(rows)
        except BaseException as error:
            self.ticket.fail(job_error(error, "reading the answer"))
        else:
            self.ticket.succeed(outcome)

    def _plan(self) -> None:
        ticket, started = self.ticket, time.monotonic()
        try:
            if ticket.is_withdrawn:
                raise UnavailableError("the job was cancelled")
            self.plan, self.finish = self.prepare()
        except BaseException as error:
            failure = job_error(error, "preparing the job")
            drop_frames(failure)
            ticket.fail(failure)
        else:
            ticket.tokenize_seconds = time.monotonic() - started
            ticket.tokens, ticket.tokens_saved = self.plan.tokens_computed, self.plan.tokens_saved


def job_error(error: BaseException, step: str, *, may_pass: bool = False) -> NimbleError:
    """A library's panic is no Exception. Only on the main thread can a stop be the user's, and go on."""
    if isinstance(error, NimbleError):
        return error
    is_stop = isinstance(error, KeyboardInterrupt | SystemExit)
    if is_stop and threading.current_thread() is threading.main_thread():
        raise error
    # Not its message, which can quote the job's text.
    reason = f"{step} failed unexpectedly ({type(error).__name__})"
    log.error("a job failed", reason=reason, frames="".join(traceback.format_tb(error.__traceback__)))
    return ScoringError(reason, retryable=may_pass or isinstance(error, MemoryError))
