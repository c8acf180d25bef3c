"""A job's place in a pipeline."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import TypeVar

from nimble_worker.core.errors import NimbleError
from nimble_worker.core.result import Result

T = TypeVar("T")

_this_thread = threading.local()


class Ticket(Future[Result]):
    """A result to come, and the job's way to it, filled in as it goes. Times are `time.monotonic()`'s.

    Cancelling it also stops a job that is running; that job then fails with UnavailableError.
    """

    def __init__(self) -> None:
        super().__init__()
        # Stops its run. Jobs that shared it then run again, each alone.
        self.interrupt: Callable[[], None] = lambda: None
        self.is_alone_on_device: Callable[[], bool] = lambda: True
        self.is_withdrawn = self._is_claimed = False
        self._reason: NimbleError | None = None
        self.submitted_at = time.monotonic()
        self.tokenize_seconds = 0.0
        self.tokens = self.tokens_saved = 0
        # Its part of a run that holds several jobs.
        self.run_share = 1.0
        self.run_started_at: float | None = None
        self.run_ended_at: float | None = None
        self.resumed_at = self.paused_seconds = 0.0

    def cancel(self) -> bool:
        self.withdraw()
        # Claiming it wakes `concurrent.futures.wait`, which a hung lane would never do.
        return super().cancel() and not self.claim()

    def withdraw(self, reason: NimbleError | None = None) -> None:
        """Stop its run. It then fails with `reason`, if there is one."""
        self._reason, self.is_withdrawn = reason or self._reason, True
        self.interrupt()

    def abandon(self, error: NimbleError) -> None:
        """Fail it now. The thread that has it may still come back, and is then ignored."""
        self.withdraw(error)
        self.fail(error)

    def claim(self) -> bool:
        """Mark it as running. False if it is settled or cancelled."""
        with self._condition:
            if not self._is_claimed:
                self._is_claimed = True
                self.set_running_or_notify_cancel()
            return self.running()

    def succeed(self, result: Result) -> None:
        _settle(self.set_result, result)

    def fail(self, error: NimbleError) -> None:
        if self.claim():
            _settle(self.set_exception, self._reason or error)

    def start_run(self, now: float, share: float, interrupt: Callable[[], None]) -> None:
        self.run_started_at, self.run_ended_at, self.run_share = now, None, share
        self.interrupt, self.resumed_at, self.paused_seconds = interrupt, now, 0.0
        if self.is_withdrawn:
            interrupt()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While other jobs have its lane."""
        self.run_ended_at = paused_at = time.monotonic()
        try:
            yield
        finally:
            self.resumed_at = time.monotonic()
            self.paused_seconds += self.resumed_at - paused_at
            self.run_ended_at = None

    @property
    def is_on_device(self) -> bool:
        return self.run_started_at is not None and self.run_ended_at is None

    @property
    def is_answered(self) -> bool:
        return self.done() and not self.cancelled() and self.exception() is None

    def run_seconds(self, now: float) -> float:
        """Its time on the device so far."""
        started, ended = self.run_started_at, self.run_ended_at
        return 0.0 if started is None else max(0.0, (ended or now) - started - self.paused_seconds)


def is_in_callback() -> bool:
    """Whether this thread is running the callbacks of a ticket that it has settled."""
    return getattr(_this_thread, "is_settling", False)


def _settle(set_outcome: Callable[[T], None], outcome: T) -> None:
    was_settling = is_in_callback()
    try:
        _this_thread.is_settling = True
        with suppress(InvalidStateError):  # it was abandoned
            set_outcome(outcome)
    finally:
        _this_thread.is_settling = was_settling
